"""One optimiser step, run eagerly, as a traced graph, or compiled by Inductor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from ..guides.posterior import Posterior
from ..joint.log_joint import first_line
from ..joint.program import seeded
from ..joint.tracing import TensorFunction, compile_graph, trace, verify
from ..objectives.base import Objective
from .adam import AdamState, adam

Compile = bool | Literal["auto", "trace"]
Mode = Literal["eager", "traced", "compiled"]

# The choice of mode rests on these estimates and never on a clock, so that a seed fixes the result.
STEPS_THAT_REPAY_TRACING = 200
COMPILE_SECONDS, COMPILE_SECONDS_PER_NODE = 15.0, 0.03
SAVED_SECONDS_PER_NODE, SAVED_SECONDS_PER_ELEMENT = 2.5e-6, 5e-9


class Step:
    """Sampling noise aside, the step is one function from tensors to their next values."""

    def __init__(
        self, posterior: Posterior, objective: Objective, particles: int, widths: Sequence[Tensor]
    ) -> None:
        """``widths`` scale the step size of the model's own parameters."""
        self.posterior, self.objective, self.particles = posterior, objective, particles
        family, like = posterior.family, posterior.whitening.loc
        own = [parameter for parameter in family.parameters() if parameter.requires_grad]
        self.leaves = [*own, *posterior.joint.layout.leaves]
        self.sizes = [leaf.numel() for leaf in self.leaves]
        self.rates = torch.cat(
            [like.new_ones(sum(self.sizes[: len(own)])), *(w.reshape(-1).to(like) for w in widths)]
        )
        self.adam = AdamState.start(sum(self.sizes), like)
        self.state = [*self.leaves, *self.adam, *objective.initial_state(family)]
        # Passed in, not baked into the graph, because the weights of modes change between rounds.
        self.settings = list(family.base.buffers())
        self.function: TensorFunction = self._advance
        self.graph: torch.fx.GraphModule | None = None
        self.mode: Mode = "eager"
        self.obstacle = posterior.joint.loop_reason
        self.restraint = "the quickest way for so many steps"

    def __call__(self, rate: Tensor) -> Tensor:
        """Take a step. Returns its loss, or NaN if it was skipped."""
        try:
            with torch.no_grad():
                loss, *state = self.function(*self._inputs(rate))[: len(self.state) + 1]
                torch._foreach_copy_(self.state, state)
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
        nodes, elements = len(self.graph.graph.nodes), self.posterior.joint.layout.elements
        saved = (
            nodes * SAVED_SECONDS_PER_NODE + elements * self.particles * SAVED_SECONDS_PER_ELEMENT
        )
        return steps * saved > COMPILE_SECONDS + nodes * COMPILE_SECONDS_PER_NODE

    def _inputs(self, rate: Tensor) -> list[Tensor]:
        noise = self.objective.noise(self.posterior.family, self.particles)
        return [rate, *self.state, *self.settings, *noise]

    def _advance(self, *inputs: Tensor) -> list[Tensor]:
        """The loss, the next state, and the gradient, by which ``verify`` can tell two apart."""
        rate, state = inputs[0], inputs[1 : len(self.state) + 1]
        noise = inputs[len(self.state) + len(self.settings) + 1 :]
        first, last = len(self.leaves), len(self.leaves) + len(self.adam)
        with torch.enable_grad():
            estimate = self.objective(
                self.posterior.family, self.posterior.target, noise, state[last:]
            )
            slopes = torch.autograd.grad(estimate.surrogate, self.leaves, materialize_grads=True)
        with torch.no_grad():
            gradient = torch.cat([slope.reshape(-1) for slope in slopes]).to(rate)
            loss = estimate.losses.mean()
            moments, direction, sound = adam(AdamState(*state[first:last]), gradient, loss)
            moves = (direction * (rate * self.rates)).split(self.sizes)
            leaves = [
                leaf - move.view_as(leaf) for leaf, move in zip(self.leaves, moves, strict=True)
            ]
            return [
                torch.where(sound, loss, torch.nan),
                *leaves,
                *moments,
                *estimate.state,
                gradient,
            ]
