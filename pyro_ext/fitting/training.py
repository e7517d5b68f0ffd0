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
WARM_UP = 10
WINDOW = 25
# A round is slow if it removes less than this share of the KL, and idle below the second.
SLOW, IDLE = 0.6, 0.15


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
        self.loss, self.particles = loss, loss.particles_for(guide.posterior.joint)
        self.widths = [0.5 * width.clamp(max=1) for width in widths]
        self.rate = PEAK_RATE * min(1.0, math.sqrt(self.particles / 256))
        self.losses: list[float] = []
        self.best = assess(self.posterior)
        self.culprit: str | None = None
        """Set when non-finite steps persist, to the site at fault."""
        self._begin()

    def until_good(self, parameters_settled: bool) -> str:
        """Returns why training ended, in case the posterior is not good by then."""
        if self.best.is_excellent and parameters_settled:
            return "there was nothing left to learn"
        idle_rounds = 0
        for steps in ROUNDS:
            progress, gain = self.round(steps)
            if self.culprit is not None:
                break
            still_learning = bool(self.widths) and gain > 0.05
            if not still_learning and (self.best.is_excellent or (self.best.is_good and progress < SLOW)):
                break
            idle_rounds = idle_rounds + 1 if progress < IDLE else 0
            if idle_rounds == 3:
                return "more steps and layers no longer helped"
            if 0 < progress < SLOW and steps > ROUNDS[0] and steps < ROUNDS[-1] and self.guide.grow():
                self._begin()
        return "the limit on steps was reached"

    def round(self, steps: int) -> tuple[float, float]:
        """Train, and keep the outcome if it is better. Returns the share of the KL and nats won."""
        if not self.step.leaves:
            return 0.0, 0.0
        self.step.accelerate(self.compile, steps)
        self.step.restart()
        self.bar.total = len(self.losses) + steps
        self.bar.set_description("Training")
        position = torch.arange(steps).to(self.step.rates)
        ramps = torch.minimum((position + 1) / WARM_UP, (steps - position) / (0.6 * steps))
        culprit = None
        for rates in (self.rate * ramps.clamp(max=1)).split(WINDOW):
            losses = torch.stack([self.step(rate) for rate in rates])
            self.losses += losses.tolist()
            self.bar.set_postfix_str(f"loss {losses.nanmean():.6g}", refresh=False)
            self.bar.update(len(rates))
            if losses.isnan().sum() > 0.9 * WINDOW:
                culprit = self.blame()
                break
        outcome = assess(self.posterior)
        gain = outcome.gain_over(self.best)
        if gain > 0 or (outcome.is_good and not self.best.is_good):
            self.best, self.saved = outcome, [leaf.detach().clone() for leaf in self.step.leaves]
        else:
            with torch.no_grad():
                torch._foreach_copy_(self.step.leaves, self.saved)
            self.rate /= 3
        self.failed_rounds = self.failed_rounds + 1 if culprit else 0
        if self.failed_rounds == 2 or (culprit and len(ROUNDS) and steps not in ROUNDS):
            self.culprit = culprit
        return (max(0.0, 1 - outcome.kl / (outcome.kl + gain)) if gain > 0 else 0.0), gain

    def blame(self) -> str:
        with torch.no_grad():
            x = self.posterior.family(self.posterior.family.base.sample(4 * self.particles))[0]
            site = self.posterior.joint.blame(self.posterior.whitening(x))
        return "the guide" if site is None else f"site '{site}'"

    def _begin(self) -> None:
        self.failed_rounds = 0
        self.step = Step(self.posterior, self.loss.objective, self.particles, self.widths)
        self.saved = [leaf.detach().clone() for leaf in self.step.leaves]
