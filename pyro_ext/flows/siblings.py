"""The network of a coupling in which each element follows its own few features."""

import torch
from torch import Tensor, nn


class SiblingConditioner(nn.Module):
    """A shift and a log-scale for each of ``n`` elements, from fixed linear features of the input.

    ``own`` has shape ``(inputs, k, n)`` and gives each element ``k`` features of its own, and
    ``shared`` has shape ``(inputs, g)``. With so few weights for each element, it learns at once
    what a dense network needs thousands of steps for.
    """

    own: Tensor
    shared: Tensor

    def __init__(self, own: Tensor, shared: Tensor) -> None:
        super().__init__()
        _, features, elements = own.shape
        self.register_buffer("own", own.contiguous())
        self.register_buffer("shared", shared.contiguous())
        self.gain = (2 * features + 2 * shared.shape[1]) ** -0.5
        self.own_weights = nn.Parameter(torch.zeros(2, 2 * features, elements))
        self.shared_weights = nn.Parameter(torch.zeros(2 * shared.shape[1], 2 * elements))
        self.bias = nn.Parameter(torch.zeros(2 * elements))

    def forward(self, x: Tensor) -> Tensor:
        own = _with_bends((x @ self.own.flatten(1)).unflatten(-1, self.own.shape[1:]), -2)
        outputs = (own[..., None, :, :] * self.own_weights).sum(-2).flatten(-2)
        shared = _with_bends(x @ self.shared, -1) @ self.shared_weights
        return (outputs + shared + self.bias) * self.gain


def _with_bends(x: Tensor, dim: int) -> Tensor:
    """Beside each feature, a hyperbola of it, whose mean is about zero for a standard normal."""
    return torch.cat([x, 2 * (x * x + 2).sqrt() - 3.4], dim)
