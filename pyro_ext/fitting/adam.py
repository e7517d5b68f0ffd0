"""Adam as a pure function of one flat gradient, so that it traces into a few operators."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

MOMENTUM, MEMORY = 0.9, 0.99
LARGEST_SURPRISE = 2.0


class AdamState(NamedTuple):
    mean: Tensor
    square: Tensor
    steps: Tensor
    usual_norm: Tensor

    @staticmethod
    def start(size: int, like: Tensor) -> AdamState:
        return AdamState(*(like.new_zeros(shape) for shape in (size, size, (), ())))


def adam(state: AdamState, gradient: Tensor, loss: Tensor) -> tuple[AdamState, Tensor, Tensor]:
    """The new state, the direction to descend, and whether the step counts.

    A step whose loss or gradient is not finite changes nothing. A gradient far larger than the
    recent ones, as one particle in a tail can give, is cut down.
    """
    norm = torch.linalg.vector_norm(gradient)
    sound = (norm + loss * 0).isfinite()
    usual = torch.where(state.usual_norm > 0, state.usual_norm, norm)
    clipped = torch.minimum(norm, LARGEST_SURPRISE * usual)
    gradient = gradient * (clipped / (norm + 1e-30))
    proposed = AdamState(
        state.mean.lerp(gradient, 1 - MOMENTUM),
        state.square.lerp(gradient * gradient, 1 - MEMORY),
        state.steps + 1,
        usual.lerp(clipped, 0.1),
    )
    correction = (1 - MEMORY**proposed.steps).sqrt() / (1 - MOMENTUM**proposed.steps)
    direction = proposed.mean * correction / (proposed.square.sqrt() + 1e-8)
    kept = (torch.where(sound, new, old) for new, old in zip(proposed, state, strict=True))
    return AdamState(*kept), torch.where(sound, direction, 0.0), sound
