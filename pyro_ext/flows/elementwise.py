"""Layers that treat each coordinate by itself."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .layer import Layer
from .monotone import Monotone, UnboundedAffine


class Elementwise(Layer):
    """One learned increasing map for each coordinate.

    >>> from pyro_ext.flows import Spline
    >>> y, log_det = Elementwise(3, Spline())(torch.ones(5, 3))
    >>> y.shape, log_det.shape
    (torch.Size([5, 3]), torch.Size([5]))
    """

    def __init__(self, dim: int, monotone: Monotone) -> None:
        super().__init__()
        self.monotone = monotone
        self.shape = nn.Parameter(torch.zeros(monotone.size * dim))

    def forward(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        y, log_slope = self.monotone.forward(x, self.shape)
        return y, log_slope.expand_as(x).sum(-1)

    def inverse(self, y: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        x, log_slope = self.monotone.inverse(y, self.shape)
        return x, log_slope.expand_as(y).sum(-1)

    def forward_with_score(
        self, x: Tensor, score: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        y, log_slope = self.monotone.forward(x, self.shape)
        return y, log_slope.expand_as(x).sum(-1), self.monotone.push_score(x, log_slope, score)


class ActNorm(Elementwise):
    """An unbounded scale and a shift for each coordinate: Glow's actnorm, NICE's rescaling."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim, UnboundedAffine())
