"""The radial flow of Rezende and Mohamed (2015), https://arxiv.org/abs/1505.05770."""

import torch
from torch import Tensor, nn

from .conditioner import Steering
from .layer import Layer


class Radial(Layer):
    """``y = x + beta (x - c) / (alpha + |x - c|)``, with ``beta > -alpha`` to be invertible."""

    def __init__(self, dim: int, context_dim: int = 0) -> None:
        super().__init__()
        self.centre = nn.Parameter(torch.randn(dim))
        self.log_reach = nn.Parameter(torch.zeros(()))
        self.log_zoom = nn.Parameter(torch.zeros(()))
        self.steering = Steering(context_dim, self.centre, self.log_reach, self.log_zoom)

    def forward(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        centre, alpha, beta = self._coefficients(context)
        offset = x - centre
        stretch, log_det = self._stretch(torch.linalg.vector_norm(offset, dim=-1), alpha, beta)
        return centre + offset * stretch[..., None], log_det

    def inverse(self, y: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        centre, alpha, beta = self._coefficients(context)
        offset = y - centre
        image_radius = torch.linalg.vector_norm(offset, dim=-1)
        # The positive root of r^2 + linear r - alpha R, in the form that does not cancel.
        linear = alpha + beta - image_radius
        larger = (linear.abs() + (linear * linear + 4 * alpha * image_radius).sqrt()) / 2
        stretch, log_det = self._stretch(
            torch.where(linear > 0, alpha * image_radius / larger, larger), alpha, beta
        )
        return centre + offset / stretch[..., None], -log_det

    def _coefficients(self, context: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        centre, log_reach, log_zoom = self.steering(
            context, self.centre, self.log_reach, self.log_zoom
        )
        alpha = log_reach.exp()
        return centre, alpha, alpha * log_zoom.expm1()

    def _stretch(self, radius: Tensor, alpha: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        falloff = beta / (alpha + radius)
        across, along = 1 + falloff, 1 + falloff * alpha / (alpha + radius)
        return across, (len(self.centre) - 1) * across.log() + along.log()
