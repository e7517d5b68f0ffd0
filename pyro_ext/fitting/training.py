"""Rounds of optimisation, each twice as long as the last, until the posterior is good."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..guides.base import FramedGuide
from ..losses import PathGradientELBO
from .assessment import TOLERATED_FAILURES, assess
from .step import Compile, Step

ROUNDS = (100, 200, 400, 800, 1600, 3200)
PEAK_RATE = 0.08
COOLING = 0.7
WARM_UP = 10
WINDOW = 25
# A round is slow if it removes less than the first share of the KL, and idle below the second.
SLOW, IDLE = 0.6, 0.15
# The model's own parameters count as learned once a round gains fewer nats than this.
SETTLED_GAIN = 0.05


class Training:
    """Trains a guide that is set up, and leaves it in the best state that was seen."""

    def __init__(
        self,
        guide: FramedGuide,
        loss: PathGradientELBO,
        widths: Sequence[Tensor],
        compile: Compile,
        bar: tqdm,
    ) -> None:
        self.guide, self.posterior, self.compile, self.bar = guide, guide.posterior, compile, bar
        self.loss, self.growths = loss, 0
        self.widths = [0.5 * width.clamp(max=1) for width in widths]
        self.rate = PEAK_RATE * min(1.0, math.sqrt(loss.particles_for(self.posterior.joint) / 128))
        # Every coordinate adds its share of noise, and their sum is what spoils a large posterior.
        self.rate *= min(1.0, (16 / guide.latent_dim) ** 0.3)
        self.losses: list[float] = []
        self.best = assess(self.posterior)
        self.culprit: str | None = None
        """Where the trouble lay, if the last round was given up for its non-finite steps."""
        self.parameters_settled = True
        self._begin()

    def until_good(self) -> str:
        """Returns what ended training, for the case that the posterior is not good by then."""
        idle_rounds, progress = 0, 1.0
        for steps in ROUNDS:
            good_enough = self.best.is_excellent or (self.best.is_good and progress < SLOW)
            if good_enough and self.parameters_settled:
                break
            if idle_rounds >= 2 and steps > ROUNDS[2]:
                return "more training no longer helped"
            if progress < SLOW and ROUNDS[1] < steps < ROUNDS[-1] and self.guide.grow():
                self.growths += 1
                self._begin()
            failed_before = self.culprit is not None
            progress = self.round(steps)
            if failed_before and self.culprit is not None:
                break
            self.rate *= COOLING if steps > ROUNDS[0] else 1
            idle_rounds = idle_rounds + 1 if progress < IDLE else 0
        return "the limit on steps was reached"

    def round(self, steps: int) -> float:
        """Train, and keep the outcome if it is better. Returns the share of the KL removed."""
        if not steps or not self.step.leaves:
            return 0.0
        self._descend(steps)
        outcome = assess(self.posterior)
        gain = outcome.gain_over(self.best)
        self.parameters_settled = not self.widths or gain < SETTLED_GAIN
        if gain > 0 or (outcome.is_good and not self.best.is_good):
            self.best = outcome
            self._remember()
            return max(0.0, 1 - outcome.kl / (outcome.kl + max(gain, 1e-12)))
        with torch.no_grad():
            torch._foreach_copy_(self.step.leaves, self.saved)
        self.rate /= 3
        return 0.0

    def trouble(self) -> str | None:
        """What is not finite, if that stopped training or shows in the draws."""
        if self.best.is_good or not (self.culprit or self.best.failures > TOLERATED_FAILURES):
            return None
        return f"the density or gradient of {self.culprit or self._blame()} is often not finite"

    def _descend(self, steps: int) -> None:
        self.bar.total = len(self.losses) + steps
        self.bar.set_description("Preparing the step")
        self.step.accelerate(self.compile, steps)
        self.step.restart()
        self.bar.set_description("Training")
        position = torch.arange(steps).to(self.step.rates)
        ramps = torch.minimum((position + 1) / WARM_UP, (steps - position) / (0.6 * steps))
        self.culprit = None
        for rates in (self.rate * ramps.clamp(max=1)).split(WINDOW):
            losses = torch.stack([self.step(rate) for rate in rates])
            self.losses += losses.tolist()
            self.bar.set_postfix_str(f"loss {losses.nanmean():.6g}", refresh=False)
            self.bar.update(len(rates))
            if losses.isnan().sum() > 0.9 * WINDOW:
                self.culprit = self._blame()
                return

    def _blame(self) -> str:
        with torch.no_grad():
            x = self.posterior.family(self.posterior.family.base.sample(4096))[0]
            points = self.posterior.whitening(x)
        site = self.posterior.joint.blame(points) if points.isfinite().all() else None
        return "the guide" if site is None else f"site '{site}'"

    def _begin(self) -> None:
        particles = self.loss.particles_for(self.posterior.joint, effort=2**self.growths)
        self.step = Step(self.posterior, self.loss.objective, particles, self.widths)
        self._remember()

    def _remember(self) -> None:
        self.saved = [leaf.detach().clone() for leaf in self.step.leaves]
