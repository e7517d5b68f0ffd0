"""Variational inference for Pyro models that needs no tuning."""

from . import flows
from .errors import UnsupportedModelError
from .fitting.fit import fit
from .fitting.result import FitResult
from .guides.flows import AutoFlow, AutoGlow, AutoNICE, AutoPlanarFlow, AutoRadialFlow, AutoRealNVP
from .losses import PathGradientELBO

__all__ = [
    "AutoFlow",
    "AutoGlow",
    "AutoNICE",
    "AutoPlanarFlow",
    "AutoRadialFlow",
    "AutoRealNVP",
    "FitResult",
    "PathGradientELBO",
    "UnsupportedModelError",
    "fit",
    "flows",
]
