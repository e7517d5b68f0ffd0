"""Marginal quantiles of draws."""

from collections.abc import Sequence

import torch
from torch import Tensor


def marginal_quantiles(draws: Tensor, quantiles: Sequence[float] | Tensor) -> Tensor:
    """Quantiles along the first dimension. ``torch.quantile`` refuses inputs this large."""
    levels = torch.as_tensor(quantiles, dtype=torch.float64, device=draws.device)
    if levels.dim() != 1 or not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError(f"quantiles must be a list of numbers from 0 to 1, not {quantiles!r}.")
    return draws.sort(0).values[(levels * (len(draws) - 1)).round().long()]
