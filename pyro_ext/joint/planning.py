"""Choosing whether a model runs whole or batch by batch, and checking that it can."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import UnsupportedModelError
from .batches import Rows, Table
from .cuts import rows_fed, table_like, tables_of
from .densities import Message
from .layout import InitFn, Layout, check_data
from .log_joint import LogJoint
from .program import Program, Visitor, seeded
from .quadrature import MOST_LOCAL_DIM
from .row_joint import RowJoint, RowState
from .row_terms import RowLayout
from .supports import bijection_onto
from .survey import MISFITS, Survey

INSPECTED_ROWS = 48
# Below both, a model is quicker whole.
MANY_OBSERVATIONS, MANY_LOCALS = 20_000, 2000
FEW_PARAMETERS = 200


def large_joint(
    program: Program, init_loc_fn: InitFn | None, slices: bool = True
) -> RowJoint | None:
    """The joint by rows, if the model is large and can be cut up.

    With ``slices``, a plate with many local latents counts even if the model does not subsample it.
    """
    try:
        survey = Survey(program)
    except MISFITS:  # Inspecting the whole model says what is wrong.
        return None

    def elements(plate: str, *kinds: Any) -> float:
        sites = survey.within(plate, *kinds).values()
        return sum(
            site.elements * math.prod(survey.size(p) / max(1, survey.length(p)) for p in site.dims)
            for site in sites
        )

    def is_large(plate: str) -> bool:
        is_partial = survey.length(plate) < survey.size(plate)
        return ((is_partial or slices) and elements(plate, "continuous") > MANY_LOCALS) or (
            is_partial and elements(plate) > MANY_OBSERVATIONS
        )

    for table in tables_of(program, survey, filter(is_large, survey.plates)):
        if table.weight == 1 and table.cut.is_divisible:
            try:
                joint = row_joint(program, table, init_loc_fn)
            except NotByRowsError:
                continue
            if joint.row_layout.dim or table.cut.is_indexed:
                return joint
    return None


def local_joint(program: Program, init_loc_fn: InitFn | None, slices: bool) -> RowJoint:
    """The joint by the rows of a plate that holds local latents, whatever their number.

    Without ``slices`` each call is a batch of the caller's, who may well have other ones.
    """
    survey, refusals = Survey(program), []
    plates = [name for name in survey.plates if survey.within(name, "continuous")]
    for table in tables_of(program, survey, plates):
        if slices and table.weight != 1:
            refusals.append(
                NotByRowsError(
                    f"The model sees only some rows of plate '{table.cut.plates[0]}'. Pass all of "
                    "the data as batches, or size its tensors by the length of the plate's indices."
                )
            )
            continue
        try:
            return row_joint(program, table, init_loc_fn, is_fed=not slices)
        except NotByRowsError as refusal:
            refusals.append(refusal)
    raise refusals[0] if refusals else no_local_latent()


def fed_joint(program: Program, batches: Iterable[Any], init_loc_fn: InitFn | None) -> RowJoint:
    rows = rows_fed(program, batches)
    return row_joint(rows.program, rows, init_loc_fn, is_fed=True)


def on_other_rows(joint: RowJoint, program: Program) -> RowJoint:
    joint = joint.replace(program=program, rows=table_like(joint.rows, program), state=RowState())
    _check_every_row(joint)
    return joint


def can_integrate(joint: RowJoint) -> bool:
    """Whether a frame can be found by sweeps: a network's weights need stochastic steps."""
    parameters = sum(map(torch.numel, joint.layout.leaves))
    is_smooth = not (joint.is_random and joint.row_layout.dim)
    return parameters <= FEW_PARAMETERS and joint.row_layout.dim <= MOST_LOCAL_DIM and is_smooth


def no_local_latent() -> UnsupportedModelError:
    return UnsupportedModelError(
        "No continuous latent site is in a plate over the rows, so there is nothing to amortise. "
        "Sample each row's latents within pyro.plate, or use AutoFlow."
    )


class NotByRowsError(UnsupportedModelError):
    """The model's density is no sum over the rows of a plate."""


def row_joint(
    program: Program, rows: Rows, init_loc_fn: InitFn | None, is_fed: bool = False
) -> RowJoint:
    with seeded(0):  # The rows' Gaussians start from here, and must do so again when loaded.
        example = rows.some(INSPECTED_ROWS)
        small = LogJoint.of(example.program, init_loc_fn)
    shapes = RowLayout(small.layout, rows.cut.plates[0], Survey(example.program))
    _refuse_what_rows_cannot_do(small, shapes, rows)
    layout = shapes.shared
    if not isinstance(rows, Table):  # Deterministic sites can be found only from all rows at once.
        layout.order = [
            x for x in layout.order if x in small.layout.latents or x in layout.discrete
        ]
    joint = RowJoint(
        program,
        layout,
        loop_reason=small.loop_reason,
        is_random=small.is_random,
        rows=rows,
        row_layout=shapes,
        example=example,
        state=RowState(),
    )
    _require_independent_rows(joint, is_fed)
    _check_every_row(joint)
    return joint


@torch.no_grad()
def _check_every_row(joint: RowJoint) -> None:
    for batch in joint.sweep(1):
        batch.program.run(_Checker(joint.row_layout.resized(batch.count)))


def _refuse_what_rows_cannot_do(small: LogJoint, shapes: RowLayout, rows: Rows) -> None:
    layout, twins = small.layout, set(rows.cut.plates[1:])
    faults = dict.fromkeys(layout.unscored, "has no density")
    for name in layout.discrete:
        if layout.cases or name not in shapes.axes:
            faults[name] = "is discrete, and cannot be summed out row by row"
    for name in layout.latents:
        if twins & {frame.name for frame in layout.placings[name].plates}:
            faults[name] = "is in a second plate over the same rows"
        masked = layout.masked.get(name)
        is_local_masked = name in shapes.local and masked is not None
        if is_local_masked and (masked != layout.idle.get(name, False)).any():  # type: ignore[union-attr]
            faults[name] = "is masked where its value is still used"
    for name, fault in faults.items():
        raise NotByRowsError(
            f"Site '{name}' {fault}, so the model cannot be fitted in minibatches. Fit it on all "
            "of its data at once, with a guide such as AutoFlow."
        )


def _require_independent_rows(joint: RowJoint, is_fed: bool) -> None:
    """Half of the example's rows must have the same terms by themselves, and change no others."""
    batch, shapes, cut = joint.example, joint.row_layout, joint.rows.cut
    points = joint.layout.flatten(lambda latent: latent.initial)[None]
    points = points + 0.1 * torch.randn_like(points) * joint.layout.flatten(
        lambda x: x.spread
    ).clamp(max=1)
    spread = shapes.typical("spread").clamp(max=1)
    local = joint.typical_locals(batch, points)
    local = local + spread * torch.randn_like(local)
    fixed, half = joint.replace(noise_seed=0), max(1, batch.count // 2)
    with torch.no_grad():
        whole = fixed.terms(batch, points, local)
        moved = fixed.terms(
            batch, points, torch.cat([local[:, :half], local[:, half:] + spread], 1)
        )
        pairs = [(whole[0], moved[0]), (whole[2][:, :half], moved[2][:, :half])]
        if cut.is_divisible and not cut.is_indexed and not joint.is_random:
            table = Table(replace(batch.program, scales={}), cut, batch.count, half)
            part = fixed.terms(table.take(torch.arange(half)), points, local[:, :half])
            pairs += [(whole[0], part[0])] if len(cut.plates) == 1 else []
            pairs += [] if is_fed else [((whole[1] + whole[2])[:, :half], part[1] + part[2])]
    if is_fed or cut.is_indexed:
        del pairs[1]  # The user has chosen these batches, be it with batch normalisation.
    if not all(torch.allclose(a, b, rtol=1e-4, atol=1e-4, equal_nan=True) for a, b in pairs):
        raise NotByRowsError(
            f"The rows of plate '{shapes.plate}' are not independent: a site outside it uses them, "
            "or one row's density uses other rows. Move such sites into the plate, and compute "
            "statistics of the data beforehand. With batch normalisation, pass batches= to fit."
        )


class _Checker(Visitor):
    """The inspection saw the data of only a few rows."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.parameters)
        self.layout = layout

    def latent(self, site: Message) -> Tensor:
        if site["name"] in self.layout.discrete:
            return self.layout.discrete[site["name"]].initial.clone()
        return bijection_onto(site["fn"])(self.layout.latents[site["name"]].initial.clone())

    def observed(self, site: Message) -> None:
        check_data(site, self.layout.validated.get(site["name"], False))
