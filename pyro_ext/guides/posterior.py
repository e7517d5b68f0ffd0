"""A family in its frame, tied to a model: all that is needed to train it or to draw from it."""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from pyro import poutine
from pyro.distributions import TorchDistribution, constraints
from pyro.distributions.score_parts import ScoreParts
from torch import Tensor, nn

from .. import ranks
from ..errors import NoDensityError
from ..families.explicit import ExplicitFamily
from ..families.family import Family, ValueAndScore, value_and_score
from ..families.semi_implicit import SemiImplicitFamily
from ..frame.whitening import Whitening
from ..joint.batches import Batch
from ..joint.log_joint import LogJoint, collect
from ..joint.marks import IMPLICIT_ADVICE, SEMI_IMPLICIT_ADVICE
from ..joint.program import Program, seeded
from ..joint.row_joint import RowJoint
from ..joint.smoothness import has_jumps
from ..objectives.base import Estimate, Objective, path_log_prob
from ..tensors import broadcast_shapes

DRAW_CHUNK_ELEMENTS, JUMP_DRAWS, FEW_DRAWS = 2**20, 512, 256
ANCHOR_DRAWS, FEWEST_ROWS, ROWS_PER_LATENT, MOST_RAISED_ROWS = 256, 1024, 32, 4096

Refinement = Callable[[Tensor], Tensor]


class Posterior(nn.Module):
    """noise -> ``family`` -> x -> ``points`` -> ``joint`` -> the model's sites."""

    growths: Tensor
    """How often capacity was added."""
    missed_modes: Tensor
    has_jumps: Tensor
    """Whether the model's density is known to be discontinuous."""
    has_own_layers = False
    """Whether the family holds modules of the user's."""

    def __init__(self, joint: LogJoint, family: Family) -> None:
        super().__init__()
        self.joint, self.family, self.learns_model = joint, family, True
        self.refine: Callable[[ValueAndScore, Tensor], Tensor] | None = None
        """The steps of HMC that its loss puts after the family, if any."""
        for name in ("growths", "missed_modes", "has_jumps"):
            self.register_buffer(name, torch.tensor(0, device=family.base.origin.device))

    def points(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The log joint's points, and the log-determinant of the map to them."""
        return x, x.new_zeros(())

    def target(self, joint: LogJoint) -> Target:
        return Target(self, joint)

    def weights(self) -> dict[str, nn.Parameter]:
        return dict(self.named_parameters())

    def own_leaves(self) -> list[Tensor]:
        return self.family.leaves()

    def leaves(self) -> list[Tensor]:
        """The tensors that are learned: the guide's, then the model's."""
        shared = set(map(id, self.joint.layout.leaves))
        own = [leaf for leaf in self.own_leaves() if id(leaf) not in shared]
        return [*own, *(self.joint.layout.leaves if self.learns_model else ())]

    def every_leaf(self) -> list[Tensor]:
        """Also those of a model that ``fit`` leaves alone."""
        return list({id(x): x for x in (*self.own_leaves(), *self.joint.layout.leaves)}.values())

    def code_of_the_user(self) -> list[Any]:
        """The parts of the guide that may read any Python state."""
        return [self.family] if self.has_own_layers else []

    @property
    def moves_target(self) -> bool:
        """Whether training changes the density that the family is fitted to."""
        return self.learns_model and bool(self.joint.layout.leaves)

    @torch.no_grad()
    def settle(self) -> None:
        """Anchor the estimates from batches at the middle of each mode."""
        if isinstance(self.joint, RowJoint) and not self.moves_target:
            family = self.family
            with seeded(0):
                noise = family.noise(ANCHOR_DRAWS)
                points = self.points(family.draw(noise))[0]
            shares = family.base.log_shares(family.untrained(noise)).exp() + 1e-9
            self.joint.anchor(shares @ points / shares.sum(1, keepdim=True))

    def on_some_rows(self) -> Target:
        """A cheap stand-in for the exact target."""
        target = self.target(self.joint)
        return target.on(next(target.batches()))

    def trial(self, count: int) -> tuple[Tensor, ValueAndScore]:
        """Some draws and their target, on which to tune HMC."""
        return self.family.draw(self.family.noise(count)), self.on_some_rows().value_and_score

    def noise_chunks(self, count: int) -> Iterator[Tensor]:
        size = max(16, DRAW_CHUNK_ELEMENTS // (self.family.dim + 64))
        for start in range(0, count, size):
            yield self.family.noise(min(size, count - start))

    def sites(self, x: Tensor, names: Collection[str] | None = None) -> dict[str, Tensor]:
        return self.joint.sites(self.points(x)[0], names)

    @torch.no_grad()
    def look_for_jumps(self) -> bool:
        """Returns whether it found the first."""
        joint = self.joint
        has_locals = len(joint.latent_names) > len(joint.layout.latents)
        if self.has_jumps or joint.is_random or joint.layout.unscored or has_locals:
            return False
        draws = self.family.draw(
            self.family.noise(JUMP_DRAWS // (8 if self.joint.loop_reason else 1))
        )
        return bool(self.has_jumps.fill_(has_jumps(self.on_some_rows().value_and_score, draws)))

    def draws(self, count: int) -> Iterator[Tensor]:
        """Chunks of ``x``, ``count`` rows in all. Any that a jump rules out are drawn again."""
        skips = count > FEW_DRAWS and self.family.is_identity()
        while count:
            before = count
            for noise in self.noise_chunks(max(count, 64) if self.has_jumps else count):
                x = noise if skips else self.family.draw(noise)
                if self.has_jumps:
                    x = x[Target(self, self.joint).value(x) != -torch.inf][:count]
                count -= len(x)
                if len(x):
                    yield x
            if count == before:
                raise RuntimeError("The model gives every draw of this guide a density of zero.")

    @torch.no_grad()
    def sample(self, count: int, names: Collection[str] | None = None) -> dict[str, Tensor]:
        """Draws of the latent and deterministic sites, along a new first dimension."""
        return collect((self.sites(x, names) for x in self.draws(count)), count)


class FramedPosterior(Posterior):
    """The family draws whitened coordinates, and the joint's placement does the centring."""

    def __init__(self, joint: LogJoint, whitening: Whitening, family: Family) -> None:
        super().__init__(joint, family)
        self.centring, self.whitening = joint.placement, whitening
        if isinstance(joint, RowJoint):  # Marks a state as that of the global latents alone.
            self.register_buffer("by_rows", self.growths + 1)
        self.listed: tuple[int, dict[str, nn.Parameter]] = -1, {}

    def weights(self) -> dict[str, nn.Parameter]:
        """Kept until layers are added or replaced, as each step of ``SVI`` asks for them."""
        layers, (count, weights) = len(self.family.head.layers), self.listed
        first = next(iter(weights), None)
        if count != layers or first is None or self.get_parameter(first) is not weights[first]:
            self.listed = layers, super().weights()
        return self.listed[1]

    def own_leaves(self) -> list[Tensor]:
        return [weight for weight in self.weights().values() if weight.requires_grad]

    def points(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.whitening(x), self.whitening.log_det


@dataclass(frozen=True)
class Target:
    """A log joint in the coordinates of a posterior's family, on other data if given a program."""

    posterior: Posterior
    joint: LogJoint
    program: Program | None = None

    def __call__(self, x: Tensor) -> Tensor:
        points, log_det = self.posterior.points(x)
        joint = self.joint
        if self.program is not None:
            return joint.on(self.program, points) + log_det
        if joint.is_random or joint.is_swept:
            return joint(points) + log_det
        return ranks.log_density_by_rows(joint, points, joint.layout.leaves) + log_det

    def batches(self) -> Iterator[Batch | None]:
        """One for each step. Their size suits the latents, and so is the same for any data."""
        joint = self.joint
        if not isinstance(joint, RowJoint):
            return itertools.repeat(None)
        affordable = joint.budget * joint.rows.count // (4 * joint.sweep_elements)
        wanted = max(FEWEST_ROWS, min(ROWS_PER_LATENT * joint.layout.dim, MOST_RAISED_ROWS))
        return joint.rows.stream(max(joint.rows.batch_size, min(wanted, affordable)))

    def on(self, batch: Batch | None, is_traced: bool = True) -> Target:
        if batch is None or not isinstance(self.joint, RowJoint):
            return self
        return replace(self, joint=self.joint.on_batch(batch, is_traced))

    def state(self, objective: Objective) -> list[Tensor]:
        """The tensors whose next values ``estimate`` gives."""
        return objective.state()

    def review(self, objective: Objective) -> None:
        objective.review(self.posterior.family)

    def estimate(self, objective: Objective, particles: int) -> Estimate:
        family = self.posterior.family
        return objective(family, self, objective.noise(family, particles))

    @torch.no_grad()
    def value(self, x: Tensor) -> Tensor:
        """For any number of rows; NaN where the model's linear algebra fails."""
        return self.joint.guarded(lambda rows: [self(rows)], x, [x[:, 0]])[0]

    def value_and_score(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """As ``value``, with the gradient."""
        value, score = self.joint.guarded(
            lambda rows: [*value_and_score(self, rows)], x, [x[:, 0], x]
        )
        return value, score


class FlatPosterior(TorchDistribution):
    """The posterior over points: flat, unconstrained and centred vectors."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, posterior: FramedPosterior, batch_shape: tuple[int, ...] = ()) -> None:
        self.posterior = posterior
        event_shape = posterior.whitening.loc.shape
        super().__init__(torch.Size(batch_shape), event_shape, validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> FlatPosterior:
        return type(self)(self.posterior, batch_shape)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.posterior.whitening(
            self.posterior.family.draw(self._noise(sample_shape))
        ).reshape(self.shape(torch.Size(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        family, whitening = self.posterior.family, self.posterior.whitening
        if not isinstance(family, ExplicitFamily):
            is_mixture = isinstance(family, SemiImplicitFamily)
            raise NoDensityError(SEMI_IMPLICIT_ADVICE if is_mixture else IMPLICIT_ADVICE)
        log_prob = family.log_prob(whitening.inverse(value)) - whitening.log_det
        return log_prob.expand(broadcast_shapes(log_prob.shape, self.batch_shape))

    def _noise(self, sample_shape: tuple[int, ...]) -> Tensor:
        return self.posterior.family.noise(self.shape(torch.Size(sample_shape))[:-1].numel())


class GuideSite(FlatPosterior):
    """``FlatPosterior`` for one run of a guide, which scores its own draw without inverting it.

    ``log_prob`` has the full gradient, as importance-weighted losses need. The entropy term, which
    Pyro's ELBOs differentiate in its place, has the path gradient.
    """

    draw: Tensor | None = None

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        """A path gradient is blind to jumps, so Pyro must then use the score function."""
        return not self.posterior.has_jumps

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        family = self.posterior.family
        assert isinstance(family, ExplicitFamily)
        noise = self._noise(sample_shape).reshape(self.shape(torch.Size(sample_shape)))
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
            if not self.posterior.has_jumps or poutine.get_mask() is not False:
                return super().rsample(sample_shape)
            # No density is wanted, so draws that the model rules out can be drawn again.
            shape = self.shape(torch.Size(sample_shape))
            x = torch.cat(list(self.posterior.draws(shape[:-1].numel())))
            return self.posterior.whitening(x).reshape(shape)
