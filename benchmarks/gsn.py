"""How near 1,000-step chains of a GSN stay to MNIST, with and without collaborative shaping."""

import copy
import time

import numpy as np
import torch
from torch import nn

from pyro_ext import VariationalGSN, VariationalTranscoder
from pyro_ext.models import BernoulliHead, NormalHead, plot_chains

from .files import add_data_argument
from .frechet import digit_classifier, frechet_distance

# The measure: every tenth state of 200 chains from test images, pooled, against all test images.
# It and the reported seeds were fixed before any comparison. Tune on seeds from 100 up.
CHAINS, CHAIN_STEPS, THIN = 200, 1000, 10
SEEDS = [0, 1, 2]

PIXELS, HIDDEN_DIM, LATENT_DIM = 784, 256, 20
VAE_STEPS, BATCH_SIZE = 5000, 50
SHAPING_WEIGHTS = {"unshaped": 0.0, "shaped": 25.0}


def add_arguments(parser):
    add_data_argument(parser, "images/mnist.npz")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--kl-weights", type=float, nargs="+", default=[8.0])
    parser.add_argument("--no-walkback", dest="walkback", action="store_false")
    parser.add_argument("--picture", help="a file for a picture of the last seed's chains")
    parser.set_defaults(seeds=SEEDS)


def read_digits(path, split):
    with np.load(path) as file:
        images, labels = (torch.from_numpy(file[f"{part}_{split}"]) for part in "xy")
    return images.reshape(-1, PIXELS) / 255, labels.long()


def trained_vae(images):
    vae = VariationalTranscoder(
        nn.Sequential(nn.Linear(PIXELS, HIDDEN_DIM), nn.ReLU(), NormalHead(HIDDEN_DIM, LATENT_DIM)),
        nn.Sequential(
            nn.Linear(LATENT_DIM, HIDDEN_DIM), nn.ReLU(), BernoulliHead(HIDDEN_DIM, PIXELS)
        ),
    )
    vae.fit(images, num_steps=VAE_STEPS, progress=False)
    return vae


def describe(chains, classifier, reference):
    """The measure; then the same on the last 100 steps, and how often the digit changes."""
    features = torch.stack([classifier[:-1](states) for states in chains])
    whole, late = (
        frechet_distance(part.flatten(0, 1), reference)
        for part in (features, features[-100 // THIN :])
    )
    changes = classifier[-1](features).argmax(-1).diff(dim=0).ne(0).float().mean()
    return f"Fréchet {whole:7.2f}  last 100 steps {late:7.2f}  new digit in 10 steps {changes:4.0%}"


def run(options):
    torch.set_default_dtype(torch.float32)
    (train, labels), (test, answers) = (read_digits(options.data, s) for s in ("train", "test"))
    classifier = digit_classifier(train, labels)
    reference = classifier[:-1](test)
    accuracy = (classifier[-1](reference).argmax(-1) == answers).float().mean()
    floor = frechet_distance(classifier[:-1](train[: CHAINS * CHAIN_STEPS // THIN]), reference)
    print(f"The classifier is right on {accuracy:.1%}. Training images score {floor:.2f}.")
    arms = {"VAE": {}} | {
        f"{name}, KL weight {kl_weight:g}": {"kl_weight": kl_weight, "shaping_weight": weight}
        for kl_weight in options.kl_weights
        for name, weight in SHAPING_WEIGHTS.items()
    }
    for seed in options.seeds:
        torch.manual_seed(seed)
        start = VariationalGSN(trained_vae(train), PIXELS)
        first_states, shown = test[torch.randperm(len(test))[:CHAINS]], {}
        for name, weights in arms.items():
            gsn, began = copy.deepcopy(start), time.perf_counter()
            if weights:
                gsn.fit(
                    train,
                    num_steps=options.steps,
                    batch_size=BATCH_SIZE,
                    walkback=options.walkback,
                    seed=seed,
                    progress=False,
                    **weights,
                )
            seconds = time.perf_counter() - began
            chains = gsn.sample_chain(first_states, CHAIN_STEPS, thin=THIN)
            scores = describe(chains, classifier, reference)
            print(f"seed {seed} {name:22} {scores}  {seconds:4.0f} s", flush=True)
            shown[f"{name}, every {4 * THIN} steps"] = chains[3::4, :5]
        if options.picture:
            plot_chains(shown, (28, 28)).savefig(options.picture, dpi=100)
