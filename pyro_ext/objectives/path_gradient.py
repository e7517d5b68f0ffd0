"""The ELBO with the path gradient (Roeder et al. 2017, https://arxiv.org/abs/1703.09194)."""

from __future__ import annotations

from torch import Tensor

from ..families.explicit import FlowFamily
from .base import Estimate, LogDensity


def path_log_prob(x: Tensor, log_prob: Tensor, score: Tensor) -> Tensor:
    """``log q(x)`` in value, with a gradient that passes through ``x`` alone."""
    return log_prob.detach() + (score * (x - x.detach())).sum(-1)


class PathGradient:
    """Differentiates ``log q(x) - log p(x)`` through the draw ``x`` only.

    The term left out has mean zero, and what remains is zero for every draw once ``q = p``.
    """

    def initial_state(self, family: FlowFamily) -> tuple[Tensor, ...]:
        return ()

    def noise(self, family: FlowFamily, particles: int) -> tuple[Tensor, ...]:
        return (family.base.sample(particles),)

    def __call__(
        self,
        family: FlowFamily,
        target: LogDensity,
        noise: tuple[Tensor, ...],
        state: tuple[Tensor, ...],
    ) -> Estimate:
        x, log_prob, score = family.with_score(*noise)
        losses = path_log_prob(x, log_prob, score) - target(x)
        return Estimate(losses.mean(), losses.detach(), state)
