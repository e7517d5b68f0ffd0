"""Semi-implicit variational inference (Yin and Zhou 2018, https://arxiv.org/abs/1805.11183)."""

import math
from collections.abc import Sequence

from torch import Tensor

from ..families.family import LogDensity, value_and_score
from ..families.semi_implicit import SemiImplicitFamily
from .base import Estimate, Objective, negative_elbo


class SemiImplicitBound(Objective):
    """The ELBO with ``q(y)`` replaced by the mean of ``K + 1`` conditionals, its own among them.

    Given the ``K + 1`` mixing draws in no order, ``y`` is a draw from that very mixture. The score
    term therefore has mean zero, and the path gradient is an unbiased gradient of the bound.
    """

    def __init__(self, mixing_samples: int) -> None:
        super().__init__()
        self.mixing_samples = mixing_samples

    def noise(self, family: SemiImplicitFamily, particles: int) -> tuple[Tensor, ...]:
        return family.noise(particles), family.base.normal(self.mixing_samples, family.mixing_dim)

    def forward(
        self, family: SemiImplicitFamily, target: LogDensity, noise: Sequence[Tensor]
    ) -> Estimate:
        rows, others = noise
        y = family.core(rows)
        log_prob, score = value_and_score(
            lambda y: log_mean(family.log_components(y, family.mixing_of(rows), others)), y
        )
        return Estimate(negative_elbo(family, target, y, log_prob, score))


def log_mean(log_terms: Tensor) -> Tensor:
    return log_terms.logsumexp(-1) - math.log(log_terms.shape[-1])
