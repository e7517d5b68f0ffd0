"""One run of a model at one point, with no batch dimension."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Protocol

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..errors import UnsupportedModelError
from .densities import Message, site_log_density
from .layout import Layout
from .program import Finished, Visitor
from .supports import bijection_onto

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Placement(Protocol):
    """Turns a site's coordinates into its unconstrained value, given the prior on this run."""

    def place(self, name: str, prior: Distribution, piece: Tensor) -> tuple[Tensor, Tensor | None]:
        """The value, and the summed log-determinant if there is one."""

    def locate(self, name: str, prior: Distribution, value: Tensor) -> Tensor:
        """The coordinates that ``place`` turns into ``value``."""


class Evaluation(Visitor):
    """Gives each latent its value in ``given``, and gathers values and log densities.

    With ``last`` set, the run computes no density and ends after that site.
    """

    def __init__(
        self,
        layout: Layout,
        given: Mapping[str, Tensor],
        last: str | None = None,
        minibatched: Collection[str] = (),
    ) -> None:
        super().__init__(layout.parameters, {*layout.minibatched, *minibatched})
        self.layout, self.given, self.last = layout, given, last
        self.values: dict[str, Tensor] = {}
        self.log_densities: dict[str, Tensor] = {}

    def choose(self, site: Message) -> tuple[Tensor, Tensor]:
        """The value at which the prior is scored, and the one that the model receives."""
        return self.given[site["name"]], self.given[site["name"]]

    def latent(self, site: Message) -> Tensor:
        name, fn = site["name"], site["fn"]
        latent = self.layout.latents.get(name)
        if latent is None:
            raise changing_site(name)
        if fn.batch_shape + fn.event_shape != latent.shape:
            raise UnsupportedModelError(
                f"Site '{name}' had shape {tuple(latent.shape)} when the guide was set up, and now "
                f"has {tuple(fn.batch_shape + fn.event_shape)}. Build a new guide for these data."
            )
        scored, value = self.choose(site)
        self._score(site, scored, check_support=False)
        self._record(name, value)
        # A copy, so that a model which writes into a latent does not change the recorded draw.
        return value.clone()

    def observed(self, site: Message) -> None:
        self._score(site, site["value"], site["name"] in self.layout.bounded_by_latents)

    def deterministic(self, site: Message) -> None:
        if self.last is not None and site["name"] in self.layout.order:
            self._record(site["name"], site["value"].clone())

    def finish(self) -> None:
        """Refuse a run that skipped a latent."""
        for name in self.layout.latents.keys() - self.values.keys():
            raise changing_site(name)

    def _score(self, site: Message, value: Tensor, check_support: bool) -> None:
        if self.last is None and site["name"] not in self.layout.unscored:
            log_density = site_log_density(site, value, check_support)
            if log_density is not None:
                self.log_densities[site["name"]] = log_density

    def _record(self, name: str, value: Tensor) -> None:
        self.values[name] = value
        if name == self.last:
            raise Finished


class FlatEvaluation(Evaluation):
    """Reads the latents from a flat vector, through a placement and the supports of this run.

    ``nudge`` moves each unconstrained value after its own prior has been scored, so derivatives in
    it tell what the rest of the model says about that value.
    """

    def __init__(
        self,
        layout: Layout,
        placement: Placement | None,
        point: Tensor,
        nudge: Tensor | None = None,
        last: str | None = None,
    ) -> None:
        super().__init__(layout, layout.split(point), last)
        self.placement = placement
        self.nudges = None if nudge is None else layout.split(nudge)
        self.unconstrained: dict[str, Tensor] = {}
        self.priors: dict[str, Distribution] = {}
        self.log_dets: dict[str, Tensor] = {}

    def choose(self, site: Message) -> tuple[Tensor, Tensor]:
        name, fn = site["name"], site["fn"]
        dtype = self.layout.latents[name].initial.dtype
        free, log_det = self.given[name].to(dtype), None
        if self.placement is not None:
            free, log_det = self.placement.place(name, fn, free)
        idle = self.layout.idle.get(name)
        if idle is not None:
            # With no density of their own these would drift for ever: give them a standard normal.
            log_det = torch.where(idle, -0.5 * free**2 - LOG_SQRT_2PI, 0.0).sum()
            free = torch.where(idle, 0.0, free)
        transform = bijection_onto(fn)
        value = transform(free)
        if value is not free:
            support_log_det = transform.log_abs_det_jacobian(free, value).sum()
            log_det = support_log_det if log_det is None else log_det + support_log_det
        if log_det is not None:
            self.log_dets[name] = log_det
        self.unconstrained[name], self.priors[name] = free, fn
        if self.nudges is None:
            return value, value
        return value, transform(free + self.nudges[name].to(dtype))


def changing_site(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Latent site '{name}' exists on some runs of the model and not on others. Sample it on "
        "every run, and branch only on how its value is used."
    )


def total(terms: Collection[Tensor], like: Tensor) -> Tensor:
    """The sum of scalars, in the dtype of ``like``."""
    if not terms:
        return like.new_zeros(())
    first, *rest = terms
    return sum(rest, first).to(like.dtype)
