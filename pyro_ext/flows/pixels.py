"""From grey levels to the real line: dequantisation, then the logit step."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import SigmoidTransform, biject_to, constraints, transform_to

from .layer import Layer

# The gap below 1 in single precision. It is the same in double, and so are the densities.
MARGIN = 2.0**-24


def dequantize(x: Tensor, levels: int, dtype: torch.dtype | None = None) -> Tensor:
    """Whole numbers from 0 to ``levels - 1``, each spread uniformly over its share of (0, 1)."""
    return (x + torch.rand(x.shape, dtype=dtype, device=x.device)) / levels


class Logit(Layer):
    """``y = sigmoid(x)``. Its image is only (0, 1), so it is the last layer of a flow."""

    def forward(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return x.sigmoid(), (F.logsigmoid(x) + F.logsigmoid(-x)).sum(-1)

    def inverse(self, y: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        y = y.clamp(MARGIN, 1 - MARGIN)
        low, high = y.log(), (-y).log1p()
        return low - high, -(low + high).sum(-1)


class Pixels(constraints.interval):
    """The unit interval, or for integers the grey levels that stand for its parts."""

    def __init__(self, levels: int) -> None:
        super().__init__(0.0, 1.0)
        self.levels = levels

    def check(self, value: Tensor) -> Tensor:
        if value.is_floating_point():
            return super().check(value)
        return (value >= 0) & (value.long() < self.levels)

    def __repr__(self) -> str:
        return f"Pixels(integers from 0 to {self.levels - 1}, or floats from 0 to 1)"


for registry in (biject_to, transform_to):
    registry.register(Pixels, lambda _: SigmoidTransform())
