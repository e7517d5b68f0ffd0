"""Linear layers that return a distribution, to end an encoder's or a decoder's ``Sequential``."""

import pyro.distributions as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Distribution

SMALLEST_SCALE = 1e-4


class NormalHead(nn.Linear):
    """A diagonal Gaussian over ``outputs`` numbers."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, 2 * outputs)

    def forward(self, features: Tensor) -> Distribution:  # type: ignore[override]
        loc, scale = super().forward(features).chunk(2, -1)
        return dist.Normal(loc, F.softplus(scale) + SMALLEST_SCALE)


class BernoulliHead(nn.Linear):
    """Independent bits. A grey level from 0 to 1 gets the mean log-probability of such a bit."""

    def forward(self, features: Tensor) -> Distribution:  # type: ignore[override]
        return _SoftBernoulli(logits=super().forward(features))


class CategoricalHead(nn.Linear):
    """One of ``out_features`` classes."""

    def forward(self, features: Tensor) -> Distribution:  # type: ignore[override]
        return dist.Categorical(logits=super().forward(features))


class _SoftBernoulli(dist.Bernoulli):
    def _validate_sample(self, value: Tensor) -> None:
        if not dist.constraints.unit_interval.check(value).all():
            raise ValueError("x must lie between 0 and 1 under a BernoulliHead.")
