"""Building the frame: climb from several starts, learn the centring, and fit a Gaussian."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..errors import UnsupportedModelError
from ..families.base import Base
from ..joint.log_joint import LogJoint
from .centring import PROBES, Centring, learn_centring, moving_coordinates, non_centred_start
from .gaussian import GaussianFit, add_low_rank, balanced_noise, fit_gaussian, is_runaway
from .lbfgs import Summits, maximise
from .modes import cover, distinct_modes, fit_mixture
from .parameters import polish
from .whitening import DenseWhitening, LowRankWhitening, Whitening

CLIMB_ITERATIONS = 200
CENTRING_ROUNDS = 2
PARAMETER_ROUNDS = 40


@dataclass
class Frame:
    """Coordinates in which the posterior is roughly ``base``."""

    centring: Centring | None
    whitening: Whitening
    base: Base
    elbo: float
    parameter_widths: list[Tensor] = field(default_factory=list)
    """How far each of the model's parameters can move before the ELBO notices."""
    parameters_settled: bool = True
    missed_modes: int = 0


def find_frame(joint: LogJoint, scatter: float | None = None, learn_parameters: bool = False) -> Frame:
    """Fit a frame. With ``learn_parameters``, the model's parameters move to suit it."""
    if joint.is_random:
        joint = joint.replace(noise_seed=int(torch.randint(2**31, ())))
    with torch.no_grad():
        search = _Search(joint, scatter)
        frame = search.frame()
        if learn_parameters and joint.layout.leaves:
            # The modes and the centring that suited the initial parameters may not suit the new.
            search.learn_parameters(frame.whitening)
            frame = search.frame()
            widths, settled = search.learn_parameters(frame.whitening)
            frame = search.frame()
            frame.parameter_widths, frame.parameters_settled = widths, settled
    return frame


class _Search:
    def __init__(self, joint: LogJoint, scatter: float | None) -> None:
        layout = joint.layout
        self.moving = moving_coordinates(layout)
        self.joint = joint.replace(placement=Centring(layout) if self.moving.any() else None)
        self.centre = layout.flatten(non_centred_start)
        spread = layout.flatten(lambda latent: latent.spread)
        self.near = torch.where(self.moving, spread.reciprocal(), spread).clamp(max=1)
        self.wide = torch.where(self.moving, 1.0, spread)
        if scatter is not None:
            self.near = self.wide = torch.full_like(spread, scatter)
        budget = 0 if joint.loop_reason else joint.chunk_size
        self.starts = min(16, max(4, budget // 2))
        self.noise = balanced_noise(self.centre, min(128, max(32, budget // 4)))

    def frame(self) -> Frame:
        summits = self.climb(CLIMB_ITERATIONS // 4 if self.moving.any() else CLIMB_ITERATIONS)
        for round_ in range(CENTRING_ROUNDS if self.moving.any() else 0):
            self.recentre(summits.points[0].expand(PROBES, -1), summits.scales[0])
            summits = self.climb(CLIMB_ITERATIONS, alone=round_ < CENTRING_ROUNDS - 1)
        modes = distinct_modes(self.joint, summits)
        starts = [Whitening.diagonal(summits.points[i], 0.3 * summits.scales[i]) for i in modes]
        target, missed = self.joint.value_and_gradient, 0
        if len(modes) > 1 and isinstance(starts[0], DenseWhitening):
            fits = [fit_gaussian(target, start, self.noise, iterations=3) for start in starts]
            fits = fit_mixture(target, fits, self.noise)
        else:
            fits = [self.gaussian(starts[0])]
            missed = int((summits.values[modes[1:]] > summits.values[0] - 3).sum())
        for fit in fits:
            self.check(fit)
        whitening, base = cover(fits) if len(fits) > 1 else (fits[0].whitening, Base(self.centre))
        if isinstance(whitening, DenseWhitening):
            whitening = whitening.triangular()
        self.centre = fits[0].whitening.loc
        elbo = float(torch.tensor([fit.elbo for fit in fits], dtype=torch.float64).logsumexp(0))
        centring = self.joint.placement
        assert centring is None or isinstance(centring, Centring)
        return Frame(centring, whitening, base, elbo, missed_modes=missed)

    def climb(self, iterations: int, alone: bool = False) -> Summits:
        """Half of the other starts lie near the first, and half as widely as the prior."""
        spreads = torch.stack([self.near, self.wide]).repeat(self.starts // 2, 1)
        offsets = spreads * (4 * torch.rand_like(spreads) - 2)
        # Mirrored starts find both modes of a posterior that is symmetric in some coordinate.
        offsets[2::4], offsets[3::4] = -offsets[:-2:4], -offsets[1:-2:4]
        starts = self.centre + torch.cat([0 * offsets[:1], offsets[: 0 if alone else None]])
        summits = maximise(self.joint.value_and_gradient, starts, self.near, iterations)
        if not summits.values[0].isfinite():
            if alone:
                return self.climb(iterations)
            raise UnsupportedModelError(
                f"The density or its gradient at site '{self.joint.blame(starts)}' is not finite "
                "at any starting point. Check that site's arguments and data, or give the guide "
                "an init_loc_fn, such as init_to_value, that starts where they are valid."
            )
        return summits

    def recentre(self, points: Tensor, widths: Tensor) -> None:
        self.joint = self.joint.replace(placement=learn_centring(self.joint, points, widths))
        self.centre = torch.where(self.moving, 0.0, points.mean(0))
        self.near = torch.where(self.moving, 1.0, self.near)

    def gaussian(self, start: Whitening) -> GaussianFit:
        target = self.joint.value_and_gradient
        if not isinstance(start, LowRankWhitening):
            return fit_gaussian(target, start, self.noise)
        diagonal = Whitening.diagonal(start.loc, start.scale)
        fit = fit_gaussian(target, diagonal, self.noise, iterations=20)
        self.check(fit)
        fit = add_low_rank(target, fit, self.noise)
        return fit._replace(whitening=polish(self.joint, fit.whitening, self.noise, [])[0])

    def learn_parameters(self, whitening: Whitening) -> tuple[list[Tensor], bool]:
        """Variational EM. Returns the parameters' widths, and whether the ELBO stopped rising."""
        elbo, settled = -math.inf, False
        for _ in range(PARAMETER_ROUNDS):
            whitening, widths = polish(self.joint, whitening, self.noise, self.joint.layout.leaves)
            fit = self.gaussian(whitening)
            settled, whitening, elbo = fit.elbo < elbo + 1e-4, fit.whitening, fit.elbo
            if settled:
                break
        self.centre = whitening.loc
        return widths, settled

    def check(self, fit: GaussianFit) -> None:
        runaway = self.joint.layout.split(is_runaway(fit.whitening))
        for name in (name for name, elements in runaway.items() if elements.any()):
            raise UnsupportedModelError(
                f"The posterior of site '{name}' spreads without limit, so it seems improper. "
                "Give that site a proper prior."
            )
