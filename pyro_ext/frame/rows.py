"""What a frame needs beyond its own when the model runs batch by batch."""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import Tensor

from ..joint.batches import Table
from ..joint.quadrature import LEVELS, RowGaussian, nodes_of
from ..joint.row_joint import RowJoint
from .whitening import Whitening

PILOT_ROWS, PILOT_ROWS_WITH_LOCALS, PILOT_ROWS_PER_LATENT = 1024, 128, 20
MOST_KEPT_ELEMENTS, MOST_SWEPT_ELEMENTS = 2**26, 2**29
# In standard deviations of the global latents.
QUADRATURE_TOLERANCE = 0.04
CHECKED_ROWS, CHECKED_DRAWS, MOST_PROPOSALS = 256, 64, 64


def pilot_of(joint: RowJoint) -> RowJoint:
    """The posterior given a few of the rows, on which many starts can afford to climb."""
    rows = PILOT_ROWS_WITH_LOCALS if joint.row_layout.dim else PILOT_ROWS
    batch = joint.rows.some(max(rows, PILOT_ROWS_PER_LATENT * joint.layout.dim))
    return joint.replace(batch=dataclasses.replace(batch, weight=1.0, positions=None))


@torch.no_grad()
def fit_rows(joint: RowJoint, point: Tensor) -> None:
    """Keep each row's Gaussian at ``point``, as the start for points near it."""
    dim = joint.row_layout.dim
    if isinstance(joint.rows, Table) and 0 < joint.rows.count * dim * dim <= MOST_KEPT_ELEMENTS:
        parts = [joint.gaussians(batch, point[None]) for batch in joint.sweep(2 * dim)]
        joint.state.gaussians = RowGaussian(*(torch.cat(x, 1)[0] for x in zip(*parts, strict=True)))


@torch.no_grad()
def settle_rows(joint: RowJoint, whitening: Whitening) -> bool:
    """Fit the rows, and choose the cheapest quadrature that a finer one agrees with.

    Returns whether that is finer than the one that ``whitening`` was fitted with.
    """
    state, dim = joint.state, joint.row_layout.dim
    if not dim:
        return False
    fit_rows(joint, whitening.loc)
    aside = torch.ones_like(whitening.loc) * min(1.0, 2 / math.sqrt(len(whitening.loc)))
    points = whitening(torch.stack([aside, -aside]))

    def slopes(level: int) -> Tensor:
        state.level = level
        return whitening.pull_back(joint.value_and_gradient(points)[1])

    before, coarse = state.level, slopes(0)
    for level in range(1, LEVELS):
        fine = slopes(level)
        state.error = float((fine - coarse).abs().max().nan_to_num(math.inf))
        if state.error < QUADRATURE_TOLERANCE:
            state.level = level - 1
            break
        work = joint.rows.count * joint.row_layout.row_elements * len(nodes_of(dim, level)[0])
        if 3 * work > MOST_SWEPT_ELEMENTS:
            break
        coarse = fine
    state.proposals = _proposals(joint, whitening.loc[None])
    return state.level > before


def _proposals(joint: RowJoint, point: Tensor) -> int:
    """Resampling leaves a bias of about the variance of the weights, over their number."""
    batch = joint.rows.some(CHECKED_ROWS)
    gaussians = joint.gaussians(batch, point)
    noise = torch.randn(CHECKED_DRAWS, *gaussians.loc.shape).to(point)
    ratios = joint.row_density(batch, point)(gaussians(noise)) + noise.square().sum(-1) / 2
    variance = float(ratios.var(0).nan_to_num(1.0, 1.0).mean())
    return 1 if variance < 1e-3 else min(MOST_PROPOSALS, 16 + math.ceil(400 * variance))
