"""Maximum likelihood, for a model that observes a flow and has no latent."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..errors import UnsupportedModelError
from ..guides.base import FramedGuide
from ..joint.batches import Batch, Feed, Rows, Table
from ..joint.cuts import rows_fed, tables_of
from ..joint.densities import Message, site_log_density
from ..joint.evaluation import changing_site
from ..joint.layout import check_data
from ..joint.program import Parameter, Program, Visitor, distinct_leaves, seeded
from ..joint.supports import innermost
from ..joint.survey import MISFITS, Survey
from ..objectives.base import Estimate, assign
from .networks import NetworkStep, ended_on_skipped_steps, rates_for
from .result import FitResult
from .step import Compile

ROUNDS = (100, 200, 400, 800, 1600, 3200, 6400)
HELD_OUT_SHARE, MOST_HELD_OUT, FEWEST_ROWS = 0.1, 2000, 20
# In nats for each observed number.
SETTLED_GAIN = 0.01
CHECKED_ROWS = 2048


def rows_of_a_flow(program: Program, feed: Feed | None) -> Rows | None:
    """The model's rows, if it is such a model."""
    try:
        survey = Survey(program if feed is None else feed.program, until_latent=True)
    except MISFITS:  # Inspecting the model says what is wrong.
        return None
    flows = [name for name, site in survey.sites.items() if site.is_flow]
    if survey.has_latent or not flows:
        return None
    if feed is not None:
        return rows_fed(program, feed)
    for table in tables_of(program, survey, survey.sites[flows[0]].dims):
        return table
    raise UnsupportedModelError(
        f"Site '{flows[0]}' is in no plate, so its rows cannot be taken in batches. Observe it "
        "within pyro.plate."
    )


def maximise_likelihood(
    rows: Rows, guide: Any, num_steps: int | None, compile: Compile, bar: tqdm
) -> FitResult:
    """With no ``num_steps``, some rows are held out, and training ends once they gain no more."""
    if isinstance(guide, FramedGuide):
        raise UnsupportedModelError("The model has no latent site, so fit it with no guide.")
    for batch in rows.sweep(CHECKED_ROWS):
        check = _Check(batch.program)
    leaves = distinct_leaves(check.found.values())
    if not leaves:
        raise UnsupportedModelError(
            "The model has no latent site and no parameter. Register the flow within the model, "
            'with pyro.module("flow", flow).'
        )

    def estimate(batch: Batch) -> Estimate:
        scales = {**batch.program.scales, rows.cut.plates[0]: batch.weight}
        return Estimate(-sum(_Score(replace(batch.program, scales=scales)).terms))  # type: ignore[arg-type]

    training, held_out = (rows.stream, []) if num_steps is not None else _hold_out(rows)
    if num_steps != 0:
        estimate(next(training()))  # This initialises a new flow, which a trace must not repeat.
    step = NetworkStep(estimate, leaves, (), rates_for(leaves, *check.flows), training)
    losses: list[float] = []
    tensors = [*leaves, *(x for flow in check.flows for x in flow.buffers())]

    @torch.no_grad()
    def held_out_loss() -> float:
        with seeded(0):
            total = sum(float(estimate(batch).loss) * batch.count for batch in held_out)
        return (
            total / sum(batch.count for batch in held_out) / rows.weight / rows.count / check.size
        )

    fault: str | None = f"num_steps={num_steps} was reached"
    try:
        if num_steps is not None:
            step.descend(num_steps, compile, bar, losses)
        else:
            fault = _until_settled(step, tensors, held_out_loss, compile, bar, losses)
    except KeyboardInterrupt:
        fault = "it was interrupted"
    if ended_on_skipped_steps(losses):
        fault = "the loss or its gradient is often not finite"
    bar.set_description("Not converged" if fault else "Converged")
    return LikelihoodResult(losses, fault, step.describe())


def _until_settled(
    step: NetworkStep, tensors: list[Tensor], judge: Any, compile: Compile, bar: tqdm, losses: Any
) -> str | None:
    best, saved = judge(), [tensor.detach().clone() for tensor in tensors]
    for steps in ROUNDS:
        step.descend(steps, compile, bar, losses)
        outcome = judge()
        if outcome < best:
            assign(saved, tensors)
        else:
            assign(tensors, saved)
        if not best - outcome > SETTLED_GAIN and steps > ROUNDS[0]:
            return None if math.isfinite(best) else "the held-out rows have no finite density"
        best = min(best, outcome)
    return "the limit on steps was reached"


def _hold_out(rows: Rows) -> tuple[Any, list[Batch]]:
    """Batches to train on, and others to judge by. Data too large to keep are judged on some."""
    if not isinstance(rows, Table):
        return rows.stream, list(
            itertools.islice(rows.stream(), MOST_HELD_OUT // rows.batch_size + 1)
        )
    if rows.is_whole or rows.count < FEWEST_ROWS:
        raise ValueError(
            f"fit stops by holding rows out, and needs {FEWEST_ROWS} or more along the first "
            "dimension of the model's arguments to do so. Otherwise pass num_steps."
        )
    count = min(MOST_HELD_OUT, math.ceil(HELD_OUT_SHARE * rows.count))
    held_out, kept = torch.randperm(rows.count, device=rows.device).tensor_split([count])
    return lambda: rows.stream_of(kept, rows.batch_size), [rows.take(held_out)]


class _Score(Visitor):
    def __init__(self, program: Program) -> None:
        super().__init__({})
        self.terms: list[Tensor] = []
        program.run(self)

    def latent(self, site: Message) -> Tensor:
        raise changing_site(site["name"])

    def observed(self, site: Message) -> None:
        term = site_log_density(site, site["value"])
        self.terms += [] if term is None else [term]


class _Check(_Score):
    """Checks the data, and finds the parameters, the flows and the numbers in a row."""

    def __init__(self, program: Program) -> None:
        self.found: dict[str, Parameter] = {}
        self.flows: list[torch.nn.Module] = []
        self.size = 0
        super().__init__(program)

    def observed(self, site: Message) -> None:
        check_data(site, checks_support=True)
        fn = innermost(site["fn"])
        self.flows += [fn.flow] if hasattr(fn, "flow") else []
        self.size += site["fn"].event_shape.numel()

    def _pyro_post_param(self, site: Message) -> None:
        Parameter.at(site).file_in(self.found, site["name"])


class LikelihoodResult(FitResult):
    """The record of training. What was learned is in the model's own modules."""

    def __init__(self, losses: list[float], fault: str | None, execution: str) -> None:
        self.guide, self._losses, self._fault, self._execution = None, losses, fault, execution

    @property
    def converged(self) -> bool:
        return self._fault is None

    @property
    def stop_reason(self) -> str:
        if self.converged:
            return f"converged after {len(self._losses)} steps (held-out rows gain no more)"
        return f"not converged: {self._fault}"

    @property
    def losses(self) -> list[float]:
        return self._losses

    @property
    def execution(self) -> str:
        return self._execution

    def __getattr__(self, name: str) -> Any:
        if name not in ("_posterior", "_seed", "_calls"):
            raise AttributeError(name)
        raise TypeError(
            "The model has no latent site, so this result holds no posterior. The flow itself is "
            "trained: draw with flow().sample, save flow.state_dict(), or call fit again."
        )

    def _repr_html_(self) -> str:
        return f"<p>{self!r}</p>"

    def _lines(self) -> list[str]:
        return [f"FitResult: {self.stop_reason}", f"  steps    {self.execution}"]
