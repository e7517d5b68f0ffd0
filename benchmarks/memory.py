"""Peak memory as steps and fits add up. It should stay flat."""

import resource

import torch

import pyro_ext

from .step import EFFECTS, ERRORS, eight_schools


def add_arguments(parser):
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--fits", type=int, default=200)


def peak():
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"


def run(options):
    """The figures are in megabytes on Linux, which counts ru_maxrss in kilobytes."""
    data = torch.tensor(EFFECTS), torch.tensor(ERRORS)

    def fit(steps):
        guide = pyro_ext.AutoFlow(eight_schools, num_layers=1)
        loss = pyro_ext.PathGradientELBO(16)
        return pyro_ext.fit(
            eight_schools,
            *data,
            guide=guide,
            loss=loss,
            num_steps=steps,
            compile="trace",
            progress=False,
        )

    for count in range(1, options.fits + 1):
        fit(10).sample(1000)
        if count % max(1, options.fits // 4) == 0 or count == 10:
            print(f"{count:7} traced fits   {peak()}", flush=True)
    for steps in (options.steps // 100, options.steps):
        fit(steps)
        print(f"{steps:7} steps in one  {peak()}", flush=True)
