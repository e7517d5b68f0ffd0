"""Separate modes of a posterior: telling them apart, and giving each a Gaussian and a weight."""

import math

import torch
from torch import Tensor

from ..families.base import MixtureBase
from ..families.family import ValueAndScore, value_and_score
from ..joint.log_joint import LogJoint
from .gaussian import GaussianFit, fit_gaussian
from .lbfgs import Summits
from .whitening import DenseWhitening, lower_factor

SHALLOWEST_VALLEY = 0.2
# A mode with less than this share of the heaviest one's mass is dropped.
LIGHTEST_LOG_WEIGHT = math.log(1e-3)
SWEEPS = 3


def distinct_modes(joint: LogJoint, summits: Summits) -> list[int]:
    """The highest summit, and each settled one that a valley parts from all those above it."""
    points, values = summits.points, summits.values
    along = torch.linspace(0, 1, 7).to(points)[1:-1, None, None]
    # A lower mode can hold as much mass by being wider, the more so in many dimensions.
    open_ = summits.settled & (values > values[0] - 10 - points.shape[1])
    modes = [0]
    while True:
        open_[: modes[-1] + 1] = False
        (others,) = open_.nonzero(as_tuple=True)
        if not len(others):
            return modes
        between = torch.lerp(points[modes[-1]], points[others], along)
        floor = joint.value(between.flatten(0, 1)).reshape(len(along), -1).amin(0)
        open_[others] = ~(floor > values[others] - SHALLOWEST_VALLEY)
        if open_.any():
            modes.append(int(open_.nonzero()[0]))


def fit_mixture(target: ValueAndScore, fits: list[GaussianFit], noise: Tensor) -> list[GaussianFit]:
    """Refine each Gaussian on its own share of the target, whose mass its ELBO then bounds."""
    for _ in range(SWEEPS):
        fits = _heavy(fits)
        if len(fits) == 1:
            return [fit_gaussian(target, fits[0].whitening, noise)]
        mixture = _mixture(fits)
        fits = [
            fit_gaussian(_share(target, mixture, mode), fit.whitening, noise, iterations=15)
            for mode, fit in enumerate(fits)
        ]
    return _heavy(fits)


def cover(fits: list[GaussianFit]) -> tuple[DenseWhitening, MixtureBase]:
    """The whitening with the mixture's mean and covariance, and the mixture in its coordinates."""
    mixture = _mixture(fits)
    weights = mixture.log_weights.exp()
    mean = weights @ mixture.locs
    roots = torch.cat([mixture.scales, (mixture.locs - mean)[..., None]], -1)
    roots = roots * weights.sqrt()[:, None, None]
    whitening = DenseWhitening(mean, lower_factor(torch.cat(roots.unbind(), -1)))
    scales = torch.linalg.solve_triangular(whitening.scale, mixture.scales, upper=False)
    return whitening, MixtureBase(mixture.log_weights, whitening.inverse(mixture.locs), scales)


def _heavy(fits: list[GaussianFit]) -> list[GaussianFit]:
    best = max(fit.elbo for fit in fits)
    return [fit for fit in fits if fit.elbo - best > LIGHTEST_LOG_WEIGHT] or fits[:1]


def _mixture(fits: list[GaussianFit]) -> MixtureBase:
    locs = torch.stack([fit.whitening.loc for fit in fits])
    scales = torch.stack([lower_factor(fit.whitening.get_buffer("scale")) for fit in fits])
    return MixtureBase(locs.new_tensor([fit.elbo - fits[0].elbo for fit in fits]), locs, scales)


def _share(target: ValueAndScore, mixture: MixtureBase, mode: int) -> ValueAndScore:
    def share(points: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = target(points)
        log_share, slopes = value_and_score(lambda rows: mixture.log_shares(rows)[mode], points)
        return values + log_share, gradients + slopes

    return share
