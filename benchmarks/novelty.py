"""Whether a classifier of MNIST knows Fashion-MNIST to be new, by its epistemic uncertainty."""

import gzip
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torchmetrics.functional.classification import binary_auroc

import pyro_ext

from .files import add_data_argument

DRAWS = 32


def classifier():
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def images(array):
    return torch.tensor(array).view(-1, 1, 28, 28)


def add_arguments(parser):
    add_data_argument(parser, "images/mnist.npz")
    parser.add_argument(
        "--fashion", type=Path, required=True, help="Fashion-MNIST's t10k-images-idx3-ubyte.gz"
    )
    parser.add_argument("--posterior", choices=["gaussian", "dropout"], default="gaussian")


def run(options):
    torch.set_default_dtype(torch.float32)
    mnist = np.load(options.data)
    clothes = images(
        np.frombuffer(gzip.decompress(options.fashion.read_bytes()), np.uint8, offset=16)
    )
    digits, labels = images(mnist["x_test"]), torch.tensor(mnist["y_test"])
    is_new = torch.arange(len(digits) + len(clothes)) >= len(digits)
    for seed in options.seeds:
        torch.manual_seed(seed)
        start = time.perf_counter()
        network = pyro_ext.BayesianNetwork(classifier(), "categorical", posterior=options.posterior)
        network.fit(images(mnist["x_train"]), torch.tensor(mnist["y_train"]), progress=False)
        seconds = time.perf_counter() - start
        found = network.predict(torch.cat([digits, clothes]), num_draws=DRAWS)
        scores = {
            "mutual information": found.mutual_information,
            "epistemic variance": found.epistemic_diagonal.sum(1),
            "aleatoric variance": found.aleatoric_diagonal.sum(1),
        }
        accuracy = (found.probs[~is_new].argmax(1) == labels).float().mean()
        # Divided, because torchmetrics takes scores above one for logits.
        areas = [f"{name} {binary_auroc(x / x.max(), is_new):.3f}" for name, x in scores.items()]
        print(f"seed {seed}  accuracy {accuracy:.1%}  fit {seconds:.0f} s  AUROC", *areas, sep="  ")
