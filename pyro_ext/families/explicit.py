"""A family with an exact density: a base distribution pushed through invertible layers."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..flows import Chain, Layer
from .base import Base


class FlowFamily(nn.Module):
    """``x = flow(noise)`` with ``noise ~ base``."""

    def __init__(self, base: Base, layers: Iterable[Layer]) -> None:
        super().__init__()
        self.base = base
        self.flow = Chain(layers).to(base.origin)

    def forward(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The draws and their log density."""
        x, log_det = self.flow(noise)
        return x, self.base.log_prob(noise) - log_det

    def with_score(self, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The draws, their log density, and the gradient of that density in the draws."""
        noise = noise.detach()
        with torch.enable_grad():
            x, log_det, score = self.flow.forward_with_score(
                noise.clone().requires_grad_(), self.base.score(noise)
            )
        return x, self.base.log_prob(noise) - log_det, score

    def log_prob(self, x: Tensor) -> Tensor:
        noise, log_det = self.flow.inverse(x)
        return self.base.log_prob(noise) + log_det

    def extend(self, layers: Iterable[Layer]) -> None:
        """Put new layers first, where their input is still close to a standard normal."""
        for position, layer in enumerate(Chain(layers).to(self.base.origin).layers):
            self.flow.layers.insert(position, layer)
