"""What ``fit`` returns."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..checks import require_count
from ..guides.posterior import FramedPosterior, Posterior, Refinement
from ..joint.program import seeded
from .summary import Summary


class FitResult:
    """A fitted posterior.

    Attributes:
        guide: The trained guide, for ``Predictive`` or for more steps of ``SVI``.
        losses: The loss at each step, NaN where one was skipped. If the frame needed no
            training, its own negative ELBO alone.
        converged: Whether the posterior passed the checks that ``fit`` stops by.
        stop_reason: Why fitting ended, and how good the posterior was by then.
        execution: Whether steps ran eagerly, traced or compiled, and why.
    """

    def __init__(
        self,
        guide: Any,
        posterior: Posterior,
        refine: Refinement | None,
        losses: list[float],
        converged: bool,
        stop_reason: str,
        execution: str,
        seed: int,
    ) -> None:
        self.guide, self.losses, self.converged = guide, losses, converged
        self.stop_reason, self.execution = stop_reason, execution
        # Held apart from the guide and the model, either of which may be fitted again.
        self._posterior, self._refine = posterior, refine
        self._learned = [leaf.detach().clone() for leaf in self._leaves()]
        self._seed, self._seeds = seed, torch.Generator().manual_seed(seed)

    def sample(self, n: int, *, seed: int | None = None) -> dict[str, Tensor]:
        """``n`` independent draws of each latent and deterministic site, as ``(n, *site_shape)``.

        Without a ``seed``, each call gives new draws, in a sequence that the fit's seed fixes.
        """
        require_count("n", n)
        if seed is None:
            seed = int(torch.randint(2**62, (), generator=self._seeds, device="cpu"))
        require_count("seed", seed, minimum=0)
        with seeded(seed), self._learned_parameters():
            return self._posterior.sample(n, self._refine)

    def summary(self, n: int = 4000) -> Summary:
        """The mean, standard deviation and quantiles of each element, from ``n`` draws."""
        require_count("n", n, minimum=2)
        return Summary(self.sample(n, seed=self._seed))

    def __repr__(self) -> str:
        return f"<FitResult of {type(self.guide).__name__}: {self.stop_reason}>"

    def _leaves(self) -> list[Tensor]:
        """Those that a later fit would overwrite. Our own guides get new ones for each fit."""
        posterior = self._posterior
        is_framed = isinstance(posterior, FramedPosterior)
        return posterior.joint.layout.leaves if is_framed else posterior.leaves()

    @contextmanager
    def _learned_parameters(self) -> Iterator[None]:
        leaves = self._leaves()
        current = [leaf.data for leaf in leaves]
        try:
            for leaf, learned in zip(leaves, self._learned, strict=True):
                leaf.data = learned
            yield
        finally:
            for leaf, data in zip(leaves, current, strict=True):
                leaf.data = data
