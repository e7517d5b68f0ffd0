"""A family in its frame, tied to a model: all that is needed to train it or to draw from it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from pyro.distributions.score_parts import ScoreParts
from torch import Tensor, nn

from ..families.explicit import FlowFamily
from ..frame.search import Frame
from ..joint.log_joint import LogJoint
from ..objectives.path_gradient import path_log_prob

DRAW_CHUNK_ELEMENTS = 2**20


class Posterior(nn.Module):
    """noise -> ``family`` -> x -> ``whitening`` -> point -> ``joint`` -> the model's sites."""

    def __init__(self, joint: LogJoint, frame: Frame, family: FlowFamily) -> None:
        super().__init__()
        self.joint = joint.replace(placement=frame.centring)
        self.centring, self.whitening, self.family = frame.centring, frame.whitening, family

    def target(self, x: Tensor) -> Tensor:
        """The model's log density in whitened coordinates."""
        return self.joint(self.whitening(x)) + self.whitening.log_det

    def noise_chunks(
        self, count: int, generator: torch.Generator | None = None
    ) -> Iterator[Tensor]:
        size = max(16, DRAW_CHUNK_ELEMENTS // (self.joint.layout.dim + 64))
        for start in range(0, count, size):
            yield self.family.base.sample(min(size, count - start), generator)

    @torch.no_grad()
    def sample(self, count: int) -> dict[str, Tensor]:
        """Draws of the latent and deterministic sites, along a new first dimension."""
        draws: dict[str, Tensor] = {}
        start = 0
        for noise in self.noise_chunks(count):
            for name, values in self.joint.sites(self.whitening(self.family(noise)[0])).items():
                if name not in draws:
                    draws[name] = values.new_empty((count, *values.shape[1:]))
                draws[name][start : start + len(noise)] = values
            start += len(noise)
        return draws


class FlatPosterior(TorchDistribution):
    """The posterior over points: flat, unconstrained and centred vectors."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, posterior: Posterior, batch_shape: tuple[int, ...] = ()) -> None:
        self.posterior = posterior
        event_shape = posterior.whitening.loc.shape
        super().__init__(torch.Size(batch_shape), event_shape, validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> FlatPosterior:
        return type(self)(self.posterior, batch_shape)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.posterior.whitening(self.posterior.family(self._noise(sample_shape))[0])

    def log_prob(self, value: Tensor) -> Tensor:
        whitening = self.posterior.whitening
        log_prob = self.posterior.family.log_prob(whitening.inverse(value)) - whitening.log_det
        return log_prob.expand(torch.broadcast_shapes(log_prob.shape, self.batch_shape))

    def _noise(self, sample_shape: tuple[int, ...]) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        return self.posterior.family.base.sample(shape[:-1].numel()).reshape(shape)


class GuideSite(FlatPosterior):
    """``FlatPosterior`` for one run of a guide, which scores its own draw without inverting it.

    ``log_prob`` has the full gradient, as importance-weighted losses need. The entropy term, which
    Pyro's ELBOs differentiate in its place, has the path gradient.
    """

    draw: Tensor | None = None

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        family, noise = self.posterior.family, self._noise(sample_shape)
        if torch.is_grad_enabled():
            x, log_prob, score = family.with_score(noise)
            entropy_term = path_log_prob(x, log_prob, score)
        else:
            x, log_prob = family(noise)
            entropy_term = log_prob
        whitening = self.posterior.whitening
        self.parts = ScoreParts(log_prob - whitening.log_det, 0, entropy_term - whitening.log_det)
        self.draw = whitening(x)
        return self.draw

    def log_prob(self, value: Tensor) -> Tensor:
        return self.parts.log_prob if value is self.draw else super().log_prob(value)

    def score_parts(self, value: Tensor) -> ScoreParts:
        return self.parts if value is self.draw else super().score_parts(value)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        with torch.no_grad():
            return super().rsample(sample_shape)
