"""Standardising inputs and targets, by feature or by channel."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..uncertainty import regression


class Resizable(nn.Module):
    """Its buffers take their shapes from data, and so from whatever state is loaded."""

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for name, own in list(self.named_buffers(recurse=False)):
            if prefix + name in state:
                setattr(self, name, torch.empty_like(state[prefix + name], device=own.device))
        super()._load_from_state_dict(state, prefix, *rest)


class Scaling(Resizable):
    """A location and a scale for each entry of the second dimension. Unset, it changes nothing."""

    loc: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("loc", torch.zeros(0))
        self.register_buffer("scale", torch.zeros(0))

    def set(self, chunks: Iterable[Tensor]) -> None:
        """In double precision, since a column such as a time can be far from zero."""

        def columns(chunk: Tensor) -> tuple[Tensor, Any]:
            table = chunk.movedim(1, -1).flatten(0, -2) if chunk.dim() > 1 else chunk[:, None]
            return table.double(), 0.0

        moments = regression(map(columns, chunks))
        scale = moments.epistemic.sqrt()
        self.loc = moments.mean
        self.scale = torch.where(scale > 1e-12 * moments.mean.abs(), scale, 1.0)

    def standardise(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if len(self.loc) not in (0, x.shape[1] if x.dim() > 1 else 1):
            raise ValueError(f"x must have {len(self.loc)} features or channels, as in training.")
        loc, scale = self.like(
            x.new_empty((1,) * x.dim(), dtype=torch.promote_types(x.dtype, dtype))
        )
        return ((x - loc) / scale).to(dtype)

    def like(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """Both, to broadcast with ``tensor``."""
        if not len(self.loc):
            return tensor.new_zeros(()), tensor.new_ones(())
        shape = (-1, *[1] * (tensor.dim() - 2))
        return self.loc.view(shape).to(tensor), self.scale.view(shape).to(tensor)
