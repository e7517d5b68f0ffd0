"""The planar flow of Rezende and Mohamed (2015), https://arxiv.org/abs/1505.05770."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layer import Layer

SOFTPLUS_OF_ONE = math.log(math.e - 1)
BISECTIONS = 50


class Planar(Layer):
    """``y = x + u tanh(w.x + b)``, with ``w.u > -1`` so that the map is invertible.

    The constraint is shifted from the paper's, so that ``u = 0`` is the identity.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.gain = dim**-0.5
        self.normal = nn.Parameter(F.normalize(torch.randn(dim), dim=0) / self.gain)
        self.push = nn.Parameter(torch.zeros(dim))
        self.bias = nn.Parameter(torch.randn(()))

    def forward(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        w, u, overlap = self._vectors()
        bend = torch.tanh(x @ w + self.bias)
        return x + bend[..., None] * u, torch.log1p(overlap * (1 - bend * bend))

    def inverse(self, y: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        w, u, overlap = self._vectors()
        target = y @ w + self.bias
        with torch.no_grad():
            root, step = target, overlap.abs()
            for _ in range(BISECTIONS):
                step = step / 2
                root = root - step * torch.sign(root + overlap * root.tanh() - target)
        # A Newton step from the root gives it the gradient of the implicit function.
        bend = root.tanh()
        bend = torch.tanh(root - (root + overlap * bend - target) / (1 + overlap * (1 - bend**2)))
        return y - bend[..., None] * u, -torch.log1p(overlap * (1 - bend * bend))

    def forward_with_score(
        self, x: Tensor, score: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        y, log_det = self(x)
        with torch.no_grad():
            w, u, overlap = self._vectors()
            bend = torch.tanh(x @ w + self.bias)
            slope = (1 - bend * bend) / log_det.exp()
            score = score + (2 * overlap * bend * slope)[..., None] * w
            # The Jacobian is a rank-one update, so Sherman and Morrison's formula inverts it.
            return y, log_det, score - (slope * (score @ u))[..., None] * w

    def _vectors(self) -> tuple[Tensor, Tensor, Tensor]:
        w, u = self.normal * self.gain, self.push * self.gain
        free_overlap = w @ u
        overlap = F.softplus(free_overlap + SOFTPLUS_OF_ONE) - 1
        return w, u + (overlap - free_overlap) / (w @ w) * w, overlap
