"""A VAE whose evidence, posterior and chain are known: z ~ N(0, 1), x ~ N(SLOPE z, NOISE^2)."""

import math

import pyro.distributions as dist
import torch
from torch import nn

from pyro_ext import VariationalTranscoder

SLOPE, NOISE = 2.0, 0.5
VARIANCE = SLOPE**2 + NOISE**2
EXACT_GAIN, EXACT_SCALE = SLOPE / VARIANCE, NOISE / math.sqrt(VARIANCE)


class Formula(nn.Module):
    """A function of the module's input and then of its scalar weights."""

    def __init__(self, function, *weights):
        super().__init__()
        self.function = function
        self.weights = nn.Parameter(torch.tensor(weights)) if weights else ()

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights)


def evidence():
    return dist.Normal(0.0, math.sqrt(VARIANCE))


def linear_vae(gain=EXACT_GAIN, scale=EXACT_SCALE):
    """Its encoder, N(gain x, scale^2), is the only part that learns."""
    return VariationalTranscoder(
        Formula(lambda x, a, log_sd: dist.Normal(a * x, log_sd.exp()), gain, math.log(scale)),
        Formula(lambda z: dist.Normal(SLOPE * z, NOISE)),
    )


def assert_mean(draws, expected):
    """Within 5.5 standard errors, which fails by chance once in 25 million."""
    error = draws.std(0) / math.sqrt(len(draws))
    rounding = 1e-5  # For draws that do not vary.
    assert ((draws.mean(0) - expected).abs() <= 5.5 * error + rounding).all()
