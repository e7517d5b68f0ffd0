"""The radial flow of Rezende and Mohamed (2015), https://arxiv.org/abs/1505.05770."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .layer import Layer


class Radial(Layer):
    """``y = x + beta (x - c) / (alpha + |x - c|)``, with ``beta > -alpha`` to be invertible."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.centre = nn.Parameter(torch.randn(dim))
        self.log_reach = nn.Parameter(torch.zeros(()))
        self.log_zoom = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        offset = x - self.centre
        stretch, log_det = self._stretch(torch.linalg.vector_norm(offset, dim=-1))
        return self.centre + offset * stretch[..., None], log_det

    def inverse(self, y: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        offset = y - self.centre
        image_radius = torch.linalg.vector_norm(offset, dim=-1)
        alpha, beta = self._coefficients()
        # The positive root of r^2 + linear r - alpha R, in the form that does not cancel.
        linear = alpha + beta - image_radius
        larger = (linear.abs() + (linear * linear + 4 * alpha * image_radius).sqrt()) / 2
        stretch, log_det = self._stretch(
            torch.where(linear > 0, alpha * image_radius / larger, larger)
        )
        return self.centre + offset / stretch[..., None], -log_det

    def _coefficients(self) -> tuple[Tensor, Tensor]:
        alpha = self.log_reach.exp()
        return alpha, alpha * self.log_zoom.expm1()

    def _stretch(self, radius: Tensor) -> tuple[Tensor, Tensor]:
        alpha, beta = self._coefficients()
        falloff = beta / (alpha + radius)
        across, along = 1 + falloff, 1 + falloff * alpha / (alpha + radius)
        return across, (len(self.centre) - 1) * across.log() + along.log()
