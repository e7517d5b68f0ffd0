"""Pictures of the two parts of uncertainty. They need matplotlib, from the ``plot`` extra."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..uncertainty import Classification, Regression

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_MAPS, INCHES_PER_MAP = 4, 2.6


def plot_bands(x: Tensor, found: Regression, data: tuple[Tensor, Tensor] | None = None) -> Figure:
    """The mean over one input, with two sds of the epistemic part and of the total."""
    import matplotlib.pyplot as plt

    if not isinstance(found, Regression) or not x.numel() == found.mean.numel() == len(x):
        raise ValueError(
            "plot_bands needs a regression with one input and one target for each row."
        )
    order = x.flatten().argsort()
    x, mean, epistemic, total = (
        part.detach().flatten()[order].cpu()
        for part in (x, found.mean, found.epistemic, found.total)
    )
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for variance, label, colour in (
        (total, "with aleatoric", "C1"),
        (epistemic, "epistemic", "C0"),
    ):
        reach = 2 * variance.sqrt()
        axes.fill_between(
            x, mean - reach, mean + reach, color=colour, alpha=0.35, lw=0, label=label
        )
    axes.plot(x, mean, color="C0", label="mean")
    if data is not None:
        axes.plot(*(part.detach().flatten().cpu() for part in data), "k.", ms=2, label="data")
    axes.legend(title="Bands of two sds")
    return figure


def plot_maps(
    images: Tensor,
    found: Regression | Classification,
    truth: Tensor | None = None,
    rows: Sequence[int] | None = None,
) -> Figure:
    """For each of ``rows``, by default the first four: the image, the prediction and both parts.

    For classes, a part is the trace of its matrix.
    """
    import matplotlib.pyplot as plt

    if isinstance(found, Regression):
        maps = [found.mean, found.aleatoric, found.epistemic]
    else:
        maps = [
            found.probs.argmax(-1),
            found.aleatoric_diagonal.sum(-1),
            found.epistemic_diagonal.sum(-1),
        ]
    if images.dim() != 4 or maps[0].dim() != 3 or len(images) != len(maps[0]):
        raise ValueError(
            "plot_maps needs images (rows, channels, height, width) and one target for each pixel, "
            f"not {tuple(images.shape)} and {tuple(maps[0].shape)}."
        )
    chosen = list(range(min(MOST_MAPS, len(images))) if rows is None else rows)
    shown = images[chosen].float()
    shown = (shown - shown.min()) / (shown.max() - shown.min()).clamp(min=torch.finfo().tiny)
    panels = {"image": shown.movedim(1, -1) if shown.shape[1] == 3 else shown[:, 0]}
    panels |= {} if truth is None else {"truth": truth.reshape(maps[0].shape)[chosen]}
    panels |= zip(("prediction", "aleatoric", "epistemic"), (m[chosen] for m in maps), strict=True)
    size = INCHES_PER_MAP * len(panels), INCHES_PER_MAP * len(chosen) + 0.7
    figure, grid = plt.subplots(
        len(chosen), len(panels), figsize=size, squeeze=False, layout="constrained"
    )
    for column, (title, panel) in zip(grid.T, panels.items(), strict=True):
        panel, is_part = panel.detach().float().cpu(), title in ("aleatoric", "epistemic")
        # A few pixels hold most of the epistemic part, and would leave the rest black.
        top = panel.flatten().topk(1 + is_part * panel.numel() // 500).values[-1]
        limits = {"vmin": float(panel.min()), "vmax": float(top)}
        for axes, picture in zip(column, panel, strict=True):
            drawn = axes.imshow(picture.numpy(), cmap="magma" if is_part else "gray", **limits)
            axes.set_axis_off()
        column[0].set_title(title)
        if is_part:
            figure.colorbar(
                drawn, ax=column, location="bottom", pad=0.01, extend="max", label="variance"
            )
    return figure
