"""What ``fit`` and the Pyro losses need from an objective."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

LogDensity = Callable[[Tensor], Tensor]
"""From points ``(n, dim)`` to unnormalised log densities ``(n,)``."""


class Estimate(NamedTuple):
    surrogate: Tensor
    """A scalar whose gradient estimates that of the loss."""
    losses: Tensor
    """The loss at each particle, to report."""
    state: tuple[Tensor, ...]


class Objective(Protocol):
    """A pure function of its noise and state, so that a whole step can be traced."""

    def initial_state(self, family: Any) -> tuple[Tensor, ...]: ...

    def noise(self, family: Any, particles: int) -> tuple[Tensor, ...]: ...

    def __call__(
        self, family: Any, target: LogDensity, noise: tuple[Tensor, ...], state: tuple[Tensor, ...]
    ) -> Estimate: ...
