"""A picture of chains of images. It needs matplotlib, which the ``plot`` extra installs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INCHES_PER_IMAGE = 0.4


def plot_chains(chains: Tensor | Mapping[str, Tensor], image_shape: tuple[int, int]) -> Figure:
    """One line of images for each chain that ``sample_chain`` gave, with time running rightwards.

    A mapping gives one panel for each title.
    """
    import matplotlib.pyplot as plt

    panels = chains if isinstance(chains, Mapping) else {"": chains}
    if not panels:
        raise ValueError("chains is empty.")
    sheets = {title: _sheet(states, image_shape) for title, states in panels.items()}
    lines = [states.shape[1] + 1 for states in panels.values()]
    size = INCHES_PER_IMAGE * max(8, *map(len, panels.values())), INCHES_PER_IMAGE * sum(lines)
    figure, grid = plt.subplots(
        len(panels), figsize=size, height_ratios=lines, squeeze=False, layout="constrained"
    )
    for axes, (title, sheet) in zip(grid.flat, sheets.items(), strict=True):
        axes.imshow(sheet.numpy(), cmap="gray")
        axes.set_title(title)
        axes.set_axis_off()
    return figure


def _sheet(states: Tensor, image_shape: tuple[int, int]) -> Tensor:
    height, width = image_shape
    if states.dim() < 3 or states.shape[2:].numel() != height * width:
        raise ValueError(
            f"chains must have shape (steps, chains, ...) with states that fit image_shape="
            f"{image_shape}, not {tuple(states.shape)}."
        )
    images = states.detach().cpu().float().reshape(*states.shape[:2], height, width)
    framed = F.pad(images, (0, 1, 0, 1), value=float("nan"))  # NaN is drawn as a gap.
    return framed.permute(1, 2, 0, 3).flatten(2).flatten(0, 1)
