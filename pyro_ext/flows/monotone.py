"""Increasing maps of one number, for use in elementwise and coupling layers.

A map reads its parameters from a tensor of shape ``(*, size * d)``. Zeros give the identity.
"""

import torch
from torch import Tensor

from ..checks import require_count
from ..tensors import pull_back
from ._zuko import MonotonicRQSTransform


def soft_clip(x: Tensor, bound: float) -> Tensor:
    return torch.tanh(x * (1 / bound)) * bound


class Monotone:
    """Both directions return the image and the elementwise log slope."""

    size: int
    """Parameters for each element."""
    curved: bool
    """Whether the slope depends on the point."""

    def forward(self, x: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def inverse(self, y: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def push_score(self, x: Tensor, log_slope: Tensor, score: Tensor) -> Tensor:
        """The score at the image of ``x``, with the parameters held fixed."""
        if self.curved:
            score = score - pull_back(log_slope, x)
        return score / log_slope.detach().exp()


class Shift(Monotone):
    """``y = x + m``."""

    size, curved = 1, False

    def forward(self, x: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        return x + parameters, torch.zeros_like(x)

    def inverse(self, y: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        return y - parameters, torch.zeros_like(y)


class Affine(Monotone):
    """``y = exp(s) x + m``, with ``|s|`` softly bounded so that stacked layers cannot overflow."""

    size, curved = 2, False
    bound = 2.0

    def forward(self, x: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        shift, log_scale = self._unpack(parameters)
        return x * log_scale.exp() + shift, log_scale

    def inverse(self, y: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        shift, log_scale = self._unpack(parameters)
        return (y - shift) / log_scale.exp(), -log_scale

    def _unpack(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        shift, log_scale = parameters.chunk(2, -1)
        return shift, soft_clip(log_scale, self.bound)


class UnboundedAffine(Affine):
    """``y = exp(s) x + m`` for any ``s``."""

    def _unpack(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        shift, log_scale = parameters.chunk(2, -1)
        return shift, log_scale


class SinhArcsinh(Monotone):
    """``y = w sinh(t asinh(x / w) + e)``: skew ``e``, tail weight ``t`` (Jones and Pewsey 2009)."""

    size, curved = 2, True
    width = 2.0

    def forward(self, x: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        skew, log_tail = self._unpack(parameters)
        return self._warp(x, skew, log_tail)

    def inverse(self, y: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        skew, log_tail = self._unpack(parameters)
        return self._warp(y, -skew / log_tail.exp(), -log_tail)

    def _unpack(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        skew, log_tail = parameters.chunk(2, -1)
        return skew, soft_clip(log_tail, 2.0)

    def _warp(self, x: Tensor, skew: Tensor, log_tail: Tensor) -> tuple[Tensor, Tensor]:
        # In terms of exp and log, which torch vectorises; its hyperbolic functions are far slower.
        x = x * (1 / self.width)
        cosh_in = (x * x + 1).sqrt()
        side = torch.ones_like(x).copysign(x.detach())
        rising = ((x * side + cosh_in).log() * side * log_tail.exp() + skew).exp()
        falling = rising.reciprocal()
        log_slope = ((rising + falling) * 0.5 / cosh_in).log() + log_tail
        return (rising - falling) * (self.width / 2), log_slope


class Spline(Monotone):
    """A rational-quadratic spline on ``[-bound, bound]``, and the identity outside it.

    Durkan et al. 2019, https://arxiv.org/abs/1906.04032.
    """

    curved = True

    def __init__(self, bins: int = 12, bound: float = 6.0) -> None:
        require_count("bins", bins, 2)
        self.bins, self.bound, self.size = bins, bound, 3 * bins - 1

    def forward(self, x: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        return self._transform(parameters).call_and_ladj(x)

    def inverse(self, y: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        transform = self._transform(parameters)
        x = transform.inv(y)
        return x, -transform.log_abs_det_jacobian(x, y)

    def _transform(self, parameters: Tensor) -> MonotonicRQSTransform:
        knots = parameters.unflatten(-1, (-1, self.size)).split(self.bins, -1)
        return MonotonicRQSTransform(*knots, bound=self.bound)
