"""A small Bayesian U-Net on retinal vessels, and its uncertainty maps for brain lesions."""

import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.functional.classification import binary_auroc, binary_f1_score

import pyro_ext
from pyro_ext.models import plot_maps

TRAINING_IMAGES, CROP, BATCH, DRAWS = 20, 48, 8, 24


def block(inputs, outputs):
    return nn.Sequential(
        *(
            layer
            for width in (inputs, outputs)
            for layer in (
                nn.Conv2d(width, outputs, 3, padding=1),
                nn.BatchNorm2d(outputs),
                nn.ReLU(),
            )
        )
    )


class UNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.down = nn.ModuleList(
            [block(3, width), block(width, 2 * width), block(2 * width, 2 * width)]
        )
        self.up = nn.ModuleList([block(4 * width, width), block(2 * width, width)])
        self.logit = nn.Conv2d(width, 1, 1)

    def forward(self, x):
        skips = []
        for layer in self.down[:-1]:
            skips.append(layer(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for layer in self.up:
            x = layer(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.logit(x)


class Crops:
    """Batches of random squares, turned and flipped, with as many pixels in all as the images."""

    def __init__(self, images, masks):
        self.stacks = torch.cat([images, masks[:, None]], 1)

    def __iter__(self):
        for _ in range(self.stacks[:, 0].numel() // (BATCH * CROP**2)):
            batch = torch.stack([self.crop() for _ in range(BATCH)])
            yield batch[:, :-1], batch[:, -1]

    def crop(self):
        count, _, height, width = self.stacks.shape
        limits = count, height - CROP + 1, width - CROP + 1, 4, 2
        image, top, left, turns, flips = (int(torch.randint(limit, ())) for limit in limits)
        square = self.stacks[image, :, top : top + CROP, left : left + CROP].rot90(turns, (1, 2))
        return square.flip(1) if flips else square


def trained(images, masks, options, steps):
    start = time.perf_counter()
    network = pyro_ext.BayesianNetwork(UNet(), "bernoulli", posterior=options.posterior)
    network.fit(batches=Crops(images, masks), num_steps=steps, progress=False)
    print(f"{steps} steps in {time.perf_counter() - start:.0f} s", flush=True)
    return network


def vessels(options):
    data = np.load(options.data / "segmentation/chase_db1.npz")
    images = torch.from_numpy(data["x"]).permute(0, 3, 1, 2).contiguous()
    (known, first), second = (
        torch.from_numpy(data["mask1"]).split(TRAINING_IMAGES),
        torch.from_numpy(data["mask2"][TRAINING_IMAGES:]),
    )
    network = trained(images[:TRAINING_IMAGES], known, options, options.steps)
    held_out = images[TRAINING_IMAGES:]
    found = network.predict(held_out, num_draws=DRAWS)
    labels = found.probs.argmax(-1)
    print(
        f"Dice {binary_f1_score(labels, first):.3f}; observers {binary_f1_score(second, first):.3f}"
    )
    aleatoric, epistemic = found.aleatoric_diagonal[..., 1], found.epistemic_diagonal[..., 1]
    # The black corners are easy, and flatter any figure that counts them.
    retina, disputed = held_out.amax(1) > 20, first != second
    parts = {"aleatoric": aleatoric, "epistemic": epistemic, "total": aleatoric + epistemic}
    for name, part in parts.items():
        wrong, inside = labels != first, part[retina]
        print(
            f"{name:10} AUROC for wrong pixels {binary_auroc(part, wrong):.3f}, within the retina "
            f"{binary_auroc(inside, wrong[retina]):.3f}; for disputed pixels there "
            f"{binary_auroc(inside, disputed[retina]):.3f}, where its mean is "
            f"{part[disputed].mean() / part[retina & ~disputed].mean():.1f} times that elsewhere",
            flush=True,
        )
    plot_maps(held_out, found, first, rows=[0, 3, 6]).savefig(options.pictures / "vessels.png")


def lesions(options):
    """Three patients are too few to claim an accuracy. The last is held out, and only drawn."""
    data = np.load(options.data / "segmentation/ms_lesions.npz")
    images, masks = torch.from_numpy(data["x"]), torch.from_numpy(data["mask"])
    is_held_out = torch.from_numpy(data["patient"] == data["patient"].max())
    network = trained(images[~is_held_out], masks[~is_held_out], options, options.steps // 3)
    shown = masks[is_held_out].sum((1, 2)).argsort(descending=True)[[0, 8, 16]]
    images, masks = images[is_held_out][shown], masks[is_held_out][shown]
    found = network.predict(images, num_draws=DRAWS)
    plot_maps(images[:, :1], found, masks).savefig(options.pictures / "lesions.png")


CASES = {"vessels": vessels, "lesions": lesions}


def add_arguments(parser):
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--posterior", choices=["gaussian", "dropout"], default="gaussian")
    parser.add_argument("--pictures", type=Path, default=Path(), help="the folder for the maps")


def run(options):
    torch.set_default_dtype(torch.float32)
    for name in options.only:
        torch.manual_seed(options.seeds[0])
        CASES[name](options)
