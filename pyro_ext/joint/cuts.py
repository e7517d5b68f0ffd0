"""Finding a model's rows, and a way to run it on only some of them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from ..errors import UnsupportedModelError, first_line
from .batches import BATCH_SIZE, Batch, Batches, Cut, Feed, Rows, Subsampled, Table
from .limits import require_few_rows
from .program import Program
from .survey import MISFITS, Survey


def tables_of(program: Program, survey: Survey, plates: Iterable[str]) -> Iterator[Table]:
    """The rows of each plate in turn: first those that the model subsamples, then the largest."""

    def priority(plate: str) -> tuple[bool, bool, int]:
        has_latents = bool(survey.within(plate, "continuous"))
        reach = len(survey.within(plate)) * survey.size(plate)
        return survey.length(plate) == survey.size(plate), not has_latents, -reach

    for plate in sorted(plates, key=priority):
        require_few_rows(plate, survey.size(plate))
        yield _table(program.in_order(), survey, plate)


def _table(program: Program, survey: Survey, plate: str) -> Table:
    size, length, leaves = survey.size(plate), survey.length(plate), program.leaves()[0]

    def columns(count: int) -> tuple[int, ...]:
        return tuple(
            position
            for position, leaf in enumerate(leaves)
            if torch.is_tensor(leaf) and leaf.dim() and len(leaf) == count
        )

    others, declared = _others(survey, plate), survey.plates[plate]
    if declared.subsamples or (length < size and _draws_its_rows(program, survey, plate)):
        table = Table(program, Cut((plate,), columns(size), True, (), others), size, length)
        if _follows(survey, table, length + 1):
            return table
    told = (plate,) if declared.batch_size and declared.indices is None else ()
    cut = _with_index_column(Cut((plate,), columns(length), False, told, others), program, survey)
    table = Table(program, cut, length, BATCH_SIZE, size / length)
    if length > 2 and cut.columns and _follows(survey, table, min(length - 1, 7)):
        return table
    return Table(program, replace(cut, is_divisible=False), length, length, size / length)


def _draws_its_rows(program: Program, survey: Survey, plate: str) -> bool:
    """Whether the model makes up a new ``subsample`` on each run."""
    torch.rand(1)  # A survey puts the generator back.
    first, second = survey.plates[plate].indices, Survey(program, plate).plates[plate].indices
    return torch.is_tensor(first) and torch.is_tensor(second) and not torch.equal(first, second)


def _others(survey: Survey, main: str) -> dict[str, Subsampled]:
    plates = {name: plate for name, plate in survey.plates.items() if plate.subsamples}
    return {
        name: Subsampled(
            survey.size(name),
            survey.length(name),
            all(site.dims.keys() & {main, *plates} == {name} for site in sites.values()),
        )
        for name in plates
        if name != main
        and (sites := survey.within(name))
        and not survey.within(name, "continuous", "discrete")
    }


def _follows(survey: Survey, table: Table, count: int) -> bool:
    """Whether on ``count`` rows the sites of the table's plate, and no others, have that many."""
    try:
        other = Survey(table.take(torch.arange(count, device=table.device)).program)
    except MISFITS:
        return False
    (plate,) = table.cut.plates
    return other.length(plate) == count and _stray_site(survey, other, (plate,)) is None


def _stray_site(survey: Survey, other: Survey, plates: tuple[str, ...]) -> str | None:
    """A site outside ``plates`` that changes with the number of rows."""
    for name, site in survey.sites.items():
        is_outside = site.kind != "deterministic" and site.dims.keys().isdisjoint(plates)
        if name not in other.sites or (is_outside and other.sites[name].elements != site.elements):
            return name
    return None


def rows_fed(program: Program, batches: Batches) -> Rows:
    """The user's batches, with the plates that run over their rows."""
    feed = batches if isinstance(batches, Feed) else Feed(program, batches)
    survey, count = Survey(feed.program), feed.rows_in(feed.program)
    told = tuple(
        name
        for name, plate in survey.plates.items()
        if plate.batch_size and plate.indices is None and plate.batch_size <= count
    )
    fewer = count - 1 if count > 2 else count + 1
    cut = replace(feed.cut, told=told)
    try:
        if any(survey.length(name) != count for name in told):
            survey = Survey(cut.batch(feed.program, count, 1.0).program)
        other = Survey(
            Table(feed.program, cut, count, count).take(torch.arange(fewer) % count).program
        )
    except MISFITS as failure:
        raise UnsupportedModelError(
            f"The model cannot run on a batch of another length ({first_line(failure)}). Size its "
            "plate and tensors by the batch, whose rows go along the first dimension."
        ) from failure
    plates = [
        name
        for name in survey.plates
        if (survey.length(name), other.length(name)) == (count, fewer)
    ]
    plates.sort(key=lambda name: not survey.within(name, "continuous", "discrete"))
    stray = _stray_site(survey, other, tuple(plates))
    if stray is not None or not plates:
        raise UnsupportedModelError(
            f"Site '{stray or next(reversed(survey.sites), '')}' is in no plate over the batch's "
            "rows, so it cannot be scaled to all of the data. Put it in a pyro.plate."
        )
    _refuse_scaling_by_hand(survey, other, plates, feed)
    main = survey.plates[plates[0]]
    if main.size is not None and main.size == other.size(plates[0]):
        feed.weight = main.size / feed.count
    feed.cut = _with_index_column(replace(cut, plates=tuple(plates)), feed.program, survey)
    return feed.joined()


def _with_index_column(cut: Cut, program: Program, survey: Survey) -> Cut:
    leaves, indices = program.leaves()[0], survey.plates[cut.plates[0]].indices
    return replace(cut, index_column=next((c for c in cut.columns if leaves[c] is indices), None))


def _refuse_scaling_by_hand(survey: Survey, other: Survey, plates: list[str], feed: Feed) -> None:
    share = feed.count / feed.batch_size
    for plate in plates:
        for name, site in survey.within(plate).items():
            follows_the_batch = abs(site.own_scale / other.sites[name].own_scale - 1) > 1e-6
            if follows_the_batch or (share > 1.2 and 0.95 < site.own_scale / share < 1.05):
                raise UnsupportedModelError(
                    f"Site '{name}' is scaled for its batch by hand, which fit does itself. "
                    "Drop poutine.scale, or give the plate the full size and a subsample_size."
                )


def table_like(rows: Rows, program: Program) -> Table:
    """Other data for the same model, cut in the same way."""
    program, leaves = program.in_order(), program.in_order().leaves()[0]
    present = tuple(column for column in rows.cut.columns if leaves[column] is not None)
    cut, columns = replace(rows.cut, others={}, columns=present), [leaves[c] for c in present]
    if not all(torch.is_tensor(column) and column.dim() for column in columns):
        raise TypeError("Pass a tensor for each argument that held rows when the guide was set up.")
    if len({len(column) for column in columns}) > 1 or (columns and not len(columns[0])):
        raise ValueError(
            f"The arguments must have the same number of rows, not {[len(x) for x in columns]}."
        )
    count = len(columns[0]) if columns else Survey(program, cut.plates[0]).size(cut.plates[0])
    return Table(program, cut, count, rows.batch_size)


def batch_in(rows: Rows, program: Program, positions: torch.Tensor | None = None) -> Batch:
    """The rows of one call, scaled as the model asks. If it subsamples, ``positions`` or random."""
    program, cut = program.in_order(), rows.cut
    is_own = isinstance(rows, Table) and program.is_call(rows.program)
    size, count = rows.count, rows.batch_size
    if not (is_own and cut.is_indexed):
        survey = Survey(program, cut.plates[0])
        size, count = survey.size(cut.plates[0]), survey.length(cut.plates[0])
    if isinstance(rows, Table) and is_own:
        program = replace(program, rows=rows.other_rows())
    if positions is None or not cut.is_indexed:
        # With replacement, which costs nothing for the rows that are not drawn.
        is_drawn = cut.is_indexed and count < size
        with program.on_its_device():
            positions = torch.randint(size, (count,)) if is_drawn else torch.arange(count)
    batch = cut.batch(program, count, size / count, positions)
    return batch if is_own else replace(batch, positions=None)
