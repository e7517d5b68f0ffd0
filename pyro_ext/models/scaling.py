"""Standardising inputs and targets, by feature or by channel."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..uncertainty import regression


class Scaling(nn.Module):
    """A location and a scale for each entry of the second dimension. It starts unset."""

    loc: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("loc", torch.zeros(0))
        self.register_buffer("scale", torch.zeros(0))

    @property
    def is_set(self) -> bool:
        return bool(self.loc.numel())

    def set(self, chunks: Iterable[Tensor], like: Tensor, is_wanted: bool = True) -> None:
        def columns(chunk: Tensor) -> tuple[Tensor, Any]:
            table = chunk.movedim(1, -1).flatten(0, -2) if chunk.dim() > 1 else chunk[:, None]
            return table.double(), 0.0

        moments = regression(map(columns, chunks))
        scale = moments.epistemic.sqrt()
        # A column that varies by no more than rounding is a constant.
        is_constant = scale <= 1e-6 * moments.mean.abs()
        self.loc, self.scale = moments.mean.to(like), torch.where(is_constant, 1.0, scale).to(like)
        if not is_wanted:
            self.loc, self.scale = torch.zeros_like(self.loc), torch.ones_like(self.scale)

    def like(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """Both, shaped to broadcast with ``tensor``."""
        shape = (-1, *[1] * (tensor.dim() - 2))
        return self.loc.view(shape), self.scale.view(shape)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for name in ("loc", "scale"):  # Their length is known only once there are data.
            if prefix + name in state:
                setattr(self, name, torch.empty_like(state[prefix + name], device=self.loc.device))
        super()._load_from_state_dict(state, prefix, *rest)
