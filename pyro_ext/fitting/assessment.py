"""How good a posterior is, judged by importance weights on fresh draws."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..families.semi_implicit import SemiImplicitFamily
from ..guides.posterior import Target
from ..joint.log_joint import LogJoint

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
    """NaN for a posterior with no density."""
    elbo_error: float
    kl: float
    """An estimate of ``KL(q || p)``."""
    moment_error: float
    """The largest error of a mean, sd or correlation beyond noise, in sds."""
    failures: float
    """The share of draws at which the model's density is not finite."""
    kl_noise: float = 0.0
    """The standard error that ``kl`` would have even for an exact posterior."""

    @staticmethod
    def hopeless(dim: int) -> Assessment:
        return Assessment(dim, -math.inf, 0.0, math.inf, math.inf, 1.0)

    @property
    def is_excellent(self) -> bool:
        """Whether more training could not show in the draws."""
        return self.is_good and self.kl + self.kl_noise <= min(
            0.05, max(0.003, 0.004 * (self.dim - 1))
        )

    @property
    def is_good(self) -> bool:
        """The KL allows 0.001 for each mean and covariance; past 1 the weights say too little."""
        tolerance = min(1.0, max(0.003, 0.001 * self.dim * (self.dim + 3) / 2))
        return (
            self.kl - 2 * self.kl_noise <= max(tolerance, min(0.05, 0.004 * (self.dim - 1)))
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
def weigh(target: Target, untrained: bool = False) -> Assessment:
    """Judge a posterior by importance weights, which then also correct the weights of its modes.

    An ``untrained`` family is its base, so it has a density whatever its kind. For a semi-implicit
    one the weights are valid but noisy, which errs on the side of a larger KL.
    """
    posterior, joint = target.posterior, target.joint
    family, count = posterior.family, draws_for(joint)
    origins, ratios, values = [], [], []
    for noise in posterior.noise_chunks(count):
        origin = family.untrained(noise)
        if untrained:
            x, log_prob = origin, family.base.log_prob(origin)
        elif isinstance(family, SemiImplicitFamily):
            x, log_prob, _ = family.sandwich(noise)
        else:
            x, log_prob = family(noise)
        ratio = target.value(x).double() - log_prob.double()
        finite = ratio.isfinite()
        if finite.any():
            origins.append(origin[finite])
            ratios.append(ratio[finite])
            values.append(columns(posterior.sites(x[finite]), count))
    kept = sum(map(len, ratios))
    if kept < 2:
        return Assessment.hopeless(family.dim)
    ratio = torch.cat(ratios)
    family.base.reweight(torch.cat(origins), (ratio - ratio.max()).to(origins[0]))
    excess = ratio.softmax(0) - 1 / kept
    return Assessment(
        dim=family.dim,
        elbo=float(ratio.mean()),
        elbo_error=float(ratio.std()) / math.sqrt(kept),
        kl=max(0.0, float(ratio.logsumexp(0) - ratio.mean()) - math.log(kept)),
        moment_error=moment_error(torch.cat(values), excess, float(excess.norm())),
        failures=1 - kept / count,
    )


def draws_for(joint: LogJoint) -> int:
    return (
        FEWEST_DRAWS if joint.loop_reason else min(DRAWS, max(FEWEST_DRAWS, 16 * joint.chunk_size))
    )


def moment_error(values: Tensor, excess: Tensor, noise: float) -> float:
    """The largest change in a moment of the columns when the rows gain ``excess`` weight.

    ``noise`` is the standard error of each change, and is forgiven.
    """
    spread = values.std(0)
    z = ((values - values.mean(0)) / spread)[:, spread.isfinite() & (spread > 0)].double()
    if not z.numel():
        return 0.0
    # Clipped, so that a marginal with no finite variance can be judged too.
    z = z.clamp(-4, 4)
    widening = excess @ z**2 / 2
    shifts = [excess @ z, widening]
    if z.shape[1] <= MOST_PAIRED:
        correlation = z.mT @ z / len(z)
        shifts.append(
            ((z.mT * excess) @ z - correlation * (widening[:, None] + widening)).flatten()
        )
    shift = torch.cat(shifts).abs()
    # Wild weights are a symptom of a missed tail, so they excuse only so much.
    excused = min(noise, MOST_EXCUSED_NOISE) * math.sqrt(1.5 * math.log(len(shift)))
    return max(0.0, float(shift.max()) - excused)


def columns(sites: dict[str, Tensor], rows: int) -> Tensor:
    """Each site's elements side by side; of a very large site, an even selection."""
    most = MOST_MOMENT_ELEMENTS // rows
    tables = [
        value.reshape(len(value), -1) for value in sites.values() if value.is_floating_point()
    ]
    return torch.cat([table[:, :: table.shape[1] * len(tables) // most + 1] for table in tables], 1)
