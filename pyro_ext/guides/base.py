"""What makes a family in a frame a Pyro autoguide."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from torch import Tensor

from ..families.base import Base
from ..families.family import Family
from ..frame.search import Frame, find_frame
from ..frame.stand_in import SimulatedDensity
from ..joint.layout import InitFn
from ..joint.log_joint import LogJoint
from ..joint.program import Model, Program, seeded
from .partial import joint_of_part, unblocked
from .posterior import FlatPosterior, FramedPosterior
from .quantiles import marginal_quantiles

FRAME_SIMULATIONS = 5000
QUANTILE_DRAWS = 20_000
QUANTILE_ELEMENTS = 2**25


class FramedGuide(AutoGuide):
    """An autoguide that fits a frame on its first call, and trains a family within it.

    Args:
        model: A Pyro model.
        init_loc_fn: Where the search for modes starts, such as Pyro's ``init_to_value``.
        init_scale: How widely the other starts scatter about it, in unconstrained space. By
            default they cover the prior.
        create_plates: As for Pyro's autoguides.
    """

    def __init__(
        self,
        model: Model,
        *,
        init_loc_fn: InitFn | None = None,
        init_scale: float | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"model must be a callable Pyro model, not {type(model).__name__}.")
        if init_scale is not None and not 0 < init_scale < math.inf:
            raise ValueError(f"init_scale must be a positive number, not {init_scale!r}.")
        super().__init__(model, create_plates=create_plates)
        self.init_loc_fn, self.init_scale = init_loc_fn, init_scale

    def build_family(self, base: Base) -> Family:
        """A family that starts out as ``base``."""
        raise NotImplementedError

    def sample_points(self, posterior: FramedPosterior) -> tuple[Tensor, Tensor | float]:
        """Points from auxiliary sites, and the log-determinant of the map from those."""
        return self.sample_auxiliary("latent", FlatPosterior(posterior)), 0.0

    def sample_auxiliary(self, name: str, fn: dist.TorchDistribution) -> Tensor:
        return pyro.sample(f"_{self._pyro_name}_{name}", fn, infer={"is_auxiliary": True})

    def grow(self) -> bool:
        """Add capacity without changing the distribution. Returns whether any was added."""
        return False

    @property
    def posterior(self) -> FramedPosterior:
        # Not an ordinary attribute: PyroModule would register it under a name that guides share.
        if "fitted" not in self._modules:
            raise RuntimeError(
                f"This {type(self).__name__} has not seen data yet. Call it with the model's "
                "arguments, or pass it to fit or SVI."
            )
        return self._modules["fitted"]

    @property
    def latent_dim(self) -> int:
        return self.posterior.joint.layout.dim

    def set_up(self, joint: LogJoint, learn_parameters: bool = False) -> Frame:
        """Start afresh on ``joint``, leaving the previous posterior to whoever holds it."""
        layout = joint.layout
        if layout.unscored:
            covers_data = not set(layout.unscored) <= layout.latents.keys()
            joint = joint.replace(stand_in=SimulatedDensity(joint, covers_data, FRAME_SIMULATIONS))
        frame = find_frame(joint, self.init_scale, learn_parameters)
        self._modules["fitted"] = FramedPosterior(
            joint.replace(placement=frame.centring), frame.whitening, self.build_family(frame.base)
        )
        self._prototype_frames = {
            plate.name: plate._replace(size=layout.batch_sizes.get(plate.name, plate.size))
            for latent in layout.latents.values()
            for plate in latent.plates
        }
        return frame

    def prepare(self, *args: Any, **kwargs: Any) -> FramedPosterior:
        """Set up if this is the first call, and show the parameters to Pyro's handlers."""
        if "fitted" not in self._modules:
            self._setup_prototype(*args, **kwargs)
        store, parameters = pyro.get_param_store(), dict(self.posterior.named_parameters())
        first = next(iter(parameters), "")
        for number in itertools.count(1):
            # The first name that no other guide holds, so that guides never share parameters.
            prefix = self._pyro_name if number == 1 else f"{self._pyro_name}_{number}"
            holder = store._params.get(f"{prefix}.{first}")
            if holder is None or holder is parameters[first]:
                break
        for name, parameter in parameters.items():
            pyro.param(f"{prefix}.{name}", parameter)
        return self.posterior

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        program = Program(self.model, args, kwargs)
        whole = unblocked(self.model if self.master is None else self.master().model)
        with torch.inference_mode(False):
            if whole is self.model:
                self.set_up(LogJoint.of(program, self.init_loc_fn))
            else:
                self.set_up(joint_of_part(program, whole, self.init_loc_fn))

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Sample every latent site. Takes the model's arguments."""
        posterior = self.prepare(*args, **kwargs)
        points, points_log_det = self.sample_points(posterior)
        particles = points.shape[:-1]
        values, log_det = posterior.joint.latents(points.reshape(-1, points.shape[-1]))
        if poutine.get_mask() is not False:
            # In a site of its own, out of reach of the masks and scales of the model's plates.
            log_density = -log_det.reshape(particles) - points_log_det
            self.sample_auxiliary(
                "jacobian", dist.Delta(torch.zeros_like(log_density), log_density)
            )
        plates = self._create_plates(*args, **kwargs)
        for name, latent in posterior.joint.layout.latents.items():
            shape = torch.broadcast_shapes(latent.shape, particles + (1,) * latent.event_dim)
            with ExitStack() as stack:
                for plate in latent.plates:
                    stack.enter_context(plates[plate.name])
                value = pyro.subsample(values[name].reshape(shape), event_dim=latent.event_dim)
                values[name] = pyro.sample(name, dist.Delta(value, event_dim=latent.event_dim))
        return values

    def get_posterior(self, *args: Any, **kwargs: Any) -> FlatPosterior:
        """The distribution of the flat vector that the sites are computed from."""
        return FlatPosterior(self._ready(args, kwargs))

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The median of each element of each latent site."""
        return {name: value[0] for name, value in self.quantiles([0.5], *args, **kwargs).items()}

    def quantiles(
        self, quantiles: Sequence[float] | Tensor, *args: Any, **kwargs: Any
    ) -> dict[str, Tensor]:
        """Marginal quantiles along a new first dimension, from a fixed set of draws."""
        posterior = self._ready(args, kwargs)
        count = max(1000, min(QUANTILE_DRAWS, QUANTILE_ELEMENTS // self.latent_dim))
        with seeded(0):
            draws = posterior.sample(count)
        latents = posterior.joint.layout.latents
        return {name: marginal_quantiles(draws[name], quantiles) for name in latents}

    def _ready(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FramedPosterior:
        if "fitted" not in self._modules and _accepts(self.model, args, kwargs):
            self._setup_prototype(*args, **kwargs)
        return self.posterior

    def __getstate__(self) -> dict[str, Any]:
        # AutoGuide's version takes the model away from the live guide.
        if "fitted" in self._modules:
            for leaf in (*self.parameters(), *self.posterior.joint.layout.leaves):
                leaf.__dict__.pop("unconstrained", None)
        return {**self.__dict__, "master": None, "plates": {}}


def _accepts(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(model).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
