"""How good a posterior is, judged by importance weights on fresh draws."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..guides.posterior import Posterior

DRAWS, FEWEST_DRAWS = 4096, 512
MOST_MOMENT_ELEMENTS = 2**23
MOST_PAIRED = 200
MOMENT_TOLERANCE = 0.04
MOST_EXCUSED_NOISE = 0.025
TOLERATED_FAILURES = 1e-3


@dataclass(frozen=True)
class Assessment:
    dim: int
    elbo: float
    elbo_error: float
    kl: float
    """``KL(q || p)``, as the gap between the importance-sampled evidence and the ELBO."""
    moment_error: float
    """The most that reweighting moves a mean, sd or correlation beyond noise, in sds."""
    failures: float
    """The share of draws at which the model's density is not finite."""

    @property
    def is_excellent(self) -> bool:
        """Whether more training could not show in the draws."""
        return self.is_good and self.kl <= min(0.05, max(0.003, 0.004 * (self.dim - 1)))

    @property
    def is_good(self) -> bool:
        """The KL allows 0.001 for each mean and covariance; past 1 the weights say too little."""
        tolerance = min(1.0, max(0.003, 0.001 * self.dim * (self.dim + 3) / 2))
        return (
            self.kl <= max(tolerance, min(0.05, 0.004 * (self.dim - 1)))
            and self.moment_error <= MOMENT_TOLERANCE
            and self.failures <= TOLERATED_FAILURES
        )

    def gain_over(self, earlier: Assessment) -> float:
        """The fall in KL. The ELBOs show a large one, and the KL estimates a small one."""
        if self.failures > max(2 * earlier.failures, TOLERATED_FAILURES) or math.isinf(self.kl):
            return -math.inf
        rise = self.elbo - earlier.elbo
        if abs(rise) > 3 * min(self.elbo_error, earlier.elbo_error) * math.sqrt(2):
            return rise
        return earlier.kl - self.kl

    def __str__(self) -> str:
        return f"estimated KL {self.kl:.2g}, worst moment off by {self.moment_error:.2f} sd"


@torch.no_grad()
def assess(posterior: Posterior) -> Assessment:
    """Judge the posterior on fresh draws, which then also correct the weights of its modes."""
    joint, family, whitening = posterior.joint, posterior.family, posterior.whitening
    count = (
        FEWEST_DRAWS if joint.loop_reason else min(DRAWS, max(FEWEST_DRAWS, 16 * joint.chunk_size))
    )
    noises, ratios, values = [], [], []
    for noise in posterior.noise_chunks(count):
        x, log_prob = family(noise)
        points = whitening(x)
        ratio = joint.value(points).double() + (whitening.log_det - log_prob).double()
        finite = ratio.isfinite()
        if finite.any():
            noises.append(noise[finite])
            ratios.append(ratio[finite])
            values.append(_columns(joint.sites(points[finite]), MOST_MOMENT_ELEMENTS // count))
    kept = sum(map(len, ratios))
    if kept < 2:
        return Assessment(joint.layout.dim, -math.inf, 0.0, math.inf, math.inf, 1.0)
    ratio = torch.cat(ratios)
    family.base.reweight(torch.cat(noises), (ratio - ratio.max()).to(noises[0]))
    return Assessment(
        dim=joint.layout.dim,
        elbo=float(ratio.mean()),
        elbo_error=float(ratio.std()) / math.sqrt(kept),
        kl=max(0.0, float(ratio.logsumexp(0) - ratio.mean()) - math.log(kept)),
        moment_error=moment_error(torch.cat(values), ratio.softmax(0)),
        failures=1 - kept / count,
    )


def moment_error(values: Tensor, weights: Tensor) -> float:
    """The largest change that ``weights`` make to a moment of the columns, less its noise."""
    spread = values.std(0)
    z = ((values - values.mean(0)) / spread)[:, spread.isfinite() & (spread > 0)].double()
    if not z.numel():
        return 0.0
    # Clipped, so that a marginal with no finite variance can be judged too.
    z = z.clamp(-4, 4)
    excess = weights - 1 / len(weights)
    widening = excess @ z**2 / 2
    shifts = [excess @ z, widening]
    if z.shape[1] <= MOST_PAIRED:
        correlation = z.mT @ z / len(z)
        shifts.append(
            ((z.mT * excess) @ z - correlation * (widening[:, None] + widening)).flatten()
        )
    shift = torch.cat(shifts).abs()
    # Wild weights are a symptom of a missed tail, so they excuse only so much.
    noise = min(float(excess.norm()), MOST_EXCUSED_NOISE) * math.sqrt(1.5 * math.log(len(shift)))
    return max(0.0, float(shift.max()) - noise)


def _columns(sites: dict[str, Tensor], most: int) -> Tensor:
    """Each site's elements side by side; of a very large site, an even selection."""
    tables = [
        value.reshape(len(value), -1) for value in sites.values() if value.is_floating_point()
    ]
    return torch.cat([table[:, :: table.shape[1] * len(tables) // most + 1] for table in tables], 1)
