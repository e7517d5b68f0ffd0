"""Replaying a loss's step within ``SVI``, for as long as nothing that it read has changed."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..joint.recording import TensorFunction
from ..joint.surroundings import Surroundings
from ..joint.tracing import Repeated

EAGER_STEPS, STEPS_BETWEEN_CHECKS = 10, 100


class StepReplay:
    """The caller owns the loop, and may change anything between steps. A change starts it afresh.

    One that neither the surroundings nor a tensor's version shows is found at the next check.
    """

    def __init__(self) -> None:
        self.repeated = Repeated(EAGER_STEPS, STEPS_BETWEEN_CHECKS)
        self.surroundings, self.versions = Surroundings(), list[int]()

    def __call__(
        self,
        step: TensorFunction,
        inputs: Sequence[Tensor],
        surroundings: Surroundings,
        compiles: bool,
    ) -> Sequence[Tensor] | None:
        """The step's results, or None if it is to run eagerly."""
        repeated = self.repeated
        if surroundings != self.surroundings or self._versions() != self.versions:
            # Each wasted trace doubles the wait for the next.
            patience = repeated.patience * (2 if repeated.traces else 1)
            self.repeated, self.surroundings = (
                Repeated(patience, STEPS_BETWEEN_CHECKS),
                surroundings,
            )
            self.repeated.obstacle, self.versions = repeated.obstacle, []
        known, self.repeated.compiles = len(self.repeated.traces), compiles
        traced = self.repeated.ready(step, inputs)
        if len(self.repeated.traces) != known:
            self.versions = self._versions()
            if any(source.requires_grad for source in self._sources()):
                self.repeated.give_up("it reads a tensor that needs a gradient and is no parameter")
                return None
        return None if traced is None else traced(*inputs)

    @property
    def is_traced(self) -> bool:
        return bool(self.repeated.traces)

    def describe(self) -> str:
        if self.is_traced:
            return "compiled" if self.repeated.compiles else "traced"
        return f"eager: {self.repeated.obstacle or 'too few steps in a row have been alike'}"

    def _sources(self) -> list[Tensor]:
        return [source for traced in self.repeated.traces.values() for source in traced.sources]

    def _versions(self) -> list[int]:
        return [source._version for source in self._sources() if not source.is_inference()]

    def __reduce__(self) -> Any:
        return StepReplay, ()  # A trace cannot be copied or pickled.
