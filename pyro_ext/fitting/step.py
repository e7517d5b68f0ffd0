"""One optimiser step, run eagerly, as a traced graph, or compiled by Inductor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from ..checks import require_count
from ..errors import first_line
from ..guides.posterior import Target
from ..joint.program import seeded
from ..joint.tracing import TensorFunction, compile_graph, trace, verify
from ..objectives.adam import AdamState, descend
from ..objectives.base import Objective, assign

Compile = bool | Literal["auto", "trace"]
Paces = Mapping[int, Tensor | float]
Mode = Literal["eager", "traced", "compiled"]

# The choice of mode rests on these estimates and never on a clock, so that a seed fixes the result.
STEPS_THAT_REPAY_TRACING = 200
COMPILE_SECONDS, COMPILE_SECONDS_PER_NODE = 15.0, 0.03
SAVED_SECONDS_PER_NODE, SAVED_SECONDS_PER_ELEMENT = 2.5e-6, 5e-9


def check_schedule(num_steps: int | None, compile: Compile) -> None:
    if num_steps is not None:
        require_count("num_steps", num_steps, minimum=0)
    if not isinstance(compile, bool) and compile not in ("auto", "trace"):
        raise ValueError(f"compile must be 'auto', 'trace', True or False, not {compile!r}.")


class Step:
    """Sampling noise aside, the step is one function from tensors to their next values."""

    def __init__(
        self, target: Target, objective: Objective, particles: int, paces: Paces | None = None
    ) -> None:
        """``paces`` scale the step size of the leaves whose ids they hold."""
        self.target, self.objective, self.particles = target, objective, particles
        self.family, self.leaves = target.posterior.family, target.posterior.leaves()
        like, paces = self.family.base.origin, paces or {}
        rates = [torch.ones_like(leaf) * paces.get(id(leaf), 1.0) for leaf in self.leaves]
        self.rates = torch.cat([like[:0], *(rate.reshape(-1).to(like) for rate in rates)])
        self.adam = AdamState.start(len(self.rates), like)
        self.learned = [*self.leaves, *objective.state()]
        self.state = [*self.learned, *self.adam]
        # Passed in, not baked into the graph, because the weights of modes change between rounds.
        self.settings = list(self.family.base.buffers())
        self.function: TensorFunction = self._advance
        self.graph: torch.fx.GraphModule | None = None
        self.mode: Mode = "eager"
        self.obstacle = objective.obstacle or target.joint.loop_reason
        self.restraint = "the quickest way for so many steps"

    def __call__(self, rate: Tensor) -> Tensor:
        """Take a step. Returns its loss, or NaN if it was skipped."""
        try:
            with torch.no_grad():
                loss, *state = self.function(*self._inputs(rate))[: len(self.state) + 1]
                assign(self.state, state)
        except torch.linalg.LinAlgError:
            return torch.full_like(rate, torch.nan)
        return loss

    def restart(self) -> None:
        """Forget the optimiser's history."""
        torch._foreach_zero_(list(self.adam))

    def accelerate(self, compile: Compile, steps: int) -> None:
        """Trace and compile, as far as ``compile`` asks or ``steps`` more steps would repay."""
        if compile != "auto":
            self.restraint = f"compile={compile!r}"
        if compile is False or self.obstacle is not None:
            return
        if self.mode == "eager" and (compile != "auto" or steps >= STEPS_THAT_REPAY_TRACING):
            self._switch("traced")
        if self.mode == "traced" and (
            compile is True or (compile == "auto" and self._compiling_pays(steps))
        ):
            self._switch("compiled")

    def describe(self) -> str:
        """The mode, and what kept the step from a faster one."""
        return f"{self.mode}: {self.obstacle or self.restraint}"

    def _switch(self, mode: Mode) -> None:
        rate = self.rates.new_zeros(())
        try:
            with seeded(0):  # The fit's own random numbers are then the same in every mode.
                if self.graph is None:
                    candidate: TensorFunction = trace(self._advance, self._inputs(rate))
                else:
                    candidate = compile_graph(self.graph, self._inputs(rate))
                verify(candidate, self._advance, self._inputs(rate))
        except Exception as failure:  # Tracing and compiling can fail in any way; eager is right.
            verb = "tracing" if mode == "traced" else "Inductor"
            self.obstacle = f"{verb} failed: {first_line(failure)}"
            return
        self.function, self.mode = candidate, mode
        self.graph = candidate if isinstance(candidate, torch.fx.GraphModule) else None

    def _compiling_pays(self, steps: int) -> bool:
        assert self.graph is not None
        nodes, elements = len(self.graph.graph.nodes), self.target.joint.layout.elements
        saved = (
            nodes * SAVED_SECONDS_PER_NODE + elements * self.particles * SAVED_SECONDS_PER_ELEMENT
        )
        return steps * saved > COMPILE_SECONDS + nodes * COMPILE_SECONDS_PER_NODE

    def _inputs(self, rate: Tensor) -> list[Tensor]:
        noise = self.objective.noise(self.family, self.particles)
        return [rate, *self.state, *self.settings, *noise]

    def _advance(self, *inputs: Tensor) -> list[Tensor]:
        """The loss, the next state, and the gradient, by which ``verify`` can tell two apart."""
        # The state and the settings are read where they live, which a trace sees through.
        rate, noise = inputs[0], inputs[len(self.state) + len(self.settings) + 1 :]
        with torch.enable_grad():
            estimate = self.objective(self.family, self.target, noise)
            descent = descend(self.leaves, self.adam, estimate.loss, rate * self.rates)
        loss = torch.where(descent.sound, estimate.loss.detach(), torch.nan)
        return [loss, *descent.leaves, *estimate.state, *descent.state, descent.gradient]
