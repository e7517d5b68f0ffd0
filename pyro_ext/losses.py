"""Objectives as Pyro ELBOs, for ``pyro.infer.SVI`` and for ``fit``."""

from __future__ import annotations

from typing import Any

import pyro
import torch
from pyro.infer import Trace_ELBO
from torch import Tensor

from .checks import require_count
from .guides.base import FramedGuide
from .joint.log_joint import LogJoint
from .joint.program import Model, Program
from .objectives.base import Objective
from .objectives.path_gradient import PathGradient

USUAL_PARTICLES, FEWEST_PARTICLES, LOOPED_PARTICLES = 128, 16, 8


class PathGradientELBO(Trace_ELBO):
    """The negative ELBO, with a gradient whose noise vanishes as the guide becomes exact.

    Particles run under ``torch.vmap``, so the model need not broadcast. With any guide but one of
    this package's on the whole model, such as an ``AutoGuideList``, this is ``Trace_ELBO``.

    Args:
        num_particles: Draws for each step. By default up to 128, and fewer for a costly model.
        **options: Passed to ``Trace_ELBO``.
    """

    objective: Objective = PathGradient()

    def __init__(self, num_particles: int | None = None, **options: Any) -> None:
        if num_particles is not None:
            require_count("num_particles", num_particles)
        super().__init__(num_particles or 1, **options)
        self.chosen_particles = num_particles

    def particles_for(self, joint: LogJoint, effort: int = 1) -> int:
        """``effort`` raises the default for a cheap model, on which particles cost little."""
        if self.chosen_particles is not None:
            return self.chosen_particles
        if joint.loop_reason is not None:
            return LOOPED_PARTICLES
        fewest = min(FEWEST_PARTICLES, 4 * joint.chunk_size)
        return max(fewest, min(USUAL_PARTICLES * effort, joint.chunk_size // 4))

    def differentiable_loss(self, model: Model, guide: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not self._covers(guide, args, kwargs):
            return super().differentiable_loss(model, guide, *args, **kwargs)
        posterior = guide.posterior
        joint, whitening = posterior.joint, posterior.whitening
        program = Program(model, args, kwargs)

        def target(x: Tensor) -> Tensor:
            if joint.program.is_call(program) and not (
                joint.layout.batch_sizes or joint.layout.parameters
            ):
                return posterior.target(x)
            return joint.on(program, whitening(x)) + whitening.log_det

        noise = self.objective.noise(posterior.family, self.particles_for(joint))
        surrogate = self.objective(posterior.family, target, noise, ()).surrogate
        for name in joint.layout.parameters:
            pyro.param(
                name
            )  # SVI steps only the parameters that it sees, and the model ran hidden.
        return surrogate

    def loss(self, model: Model, guide: Any, *args: Any, **kwargs: Any) -> float:
        with torch.no_grad():
            return float(self.differentiable_loss(model, guide, *args, **kwargs))

    def loss_and_grads(self, model: Model, guide: Any, *args: Any, **kwargs: Any) -> float:
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        if isinstance(loss, Tensor) and loss.requires_grad:
            loss.backward(retain_graph=self.retain_graph)
        return float(pyro.infer.util.torch_item(loss))

    @staticmethod
    def _covers(guide: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not isinstance(guide, FramedGuide) or guide.create_plates is not None:
            return False
        return not guide.prepare(*args, **kwargs).joint.program.fixed
