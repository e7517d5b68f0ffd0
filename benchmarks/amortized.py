"""A variational auto-encoder on binarised MNIST, with each amortised family."""

import time
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import nn

import pyro_ext

LATENTS, HIDDEN, PIXELS = 10, 200, 784
RUNS = {
    "diagonal": ("diagonal", pyro_ext.PathGradientELBO),
    "gaussian": ("gaussian", pyro_ext.PathGradientELBO),
    "planar": ("planar", pyro_ext.PathGradientELBO),
    "radial": ("radial", pyro_ext.PathGradientELBO),
    "nice": ("nice", pyro_ext.PathGradientELBO),
    "realnvp": ("realnvp", pyro_ext.PathGradientELBO),
    "glow": ("glow", pyro_ext.PathGradientELBO),
    "sivi": ("semi_implicit", pyro_ext.SemiImplicitELBO),
    "uivi": ("semi_implicit", pyro_ext.UnbiasedImplicitELBO),
    "density_ratio": ("implicit", pyro_ext.DensityRatioELBO),
    "denoising": ("implicit", pyro_ext.DenoisingELBO),
    "vcd": ("diagonal", pyro_ext.VariationalContrastiveDivergence),
}


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Sequential(
            nn.Linear(LATENTS, HIDDEN),
            nn.ReLU(),
            nn.Linear(HIDDEN, HIDDEN),
            nn.ReLU(),
            nn.Linear(HIDDEN, PIXELS),
        )

    def forward(self, x):
        pyro.module("decoder", self.decoder)
        with pyro.plate("images", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(LATENTS), 1.0).to_event(1))
            pyro.sample("x", dist.Bernoulli(logits=self.decoder(z)).to_event(1), obs=x)


def binarised_mnist(folder, part):
    packed = np.load(folder / "images/binarized_mnist.npz")[part]
    return torch.from_numpy(np.unpackbits(packed, axis=1)).float()


def add_arguments(parser):
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--draws", type=int, default=500, help="for each held-out image")
    parser.add_argument("--split", choices=["valid", "test"], default="test")


def run(options):
    torch.set_default_dtype(torch.float32)
    train, held_out = (binarised_mnist(options.data, part) for part in ("train", options.split))
    for name in options.only:
        for seed in options.seeds:
            pyro.clear_param_store()
            pyro.set_rng_seed(seed)
            model, (family, loss) = VAE(), RUNS[name]
            start = time.perf_counter()
            result = pyro_ext.fit(
                model,
                train,
                guide=pyro_ext.AutoAmortized(model, family),
                loss=loss(),
                num_steps=options.steps,
                seed=seed,
                progress=False,
            )
            trained = time.perf_counter()
            rows = result.log_likelihood(held_out, num_draws=options.draws)
            print(
                f"{name:14} seed {seed}  log-likelihood {rows.mean():.2f}  "
                f"KL {result.diagnose().kl:.2f}  fit {trained - start:.0f} s  "
                f"evaluation {time.perf_counter() - trained:.0f} s  {result.execution}",
                flush=True,
            )
