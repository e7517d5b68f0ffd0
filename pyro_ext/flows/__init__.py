"""Invertible layers. Each starts as the identity and has an inverse and exact log-determinant."""

from .coupling import Coupling, coupling_mask
from .elementwise import ActNorm, Elementwise
from .layer import Chain, Layer, ZukoLayer
from .linear import InvertibleLinear
from .monotone import Affine, Monotone, Shift, SinhArcsinh, Spline
from .planar import Planar
from .radial import Radial

__all__ = [
    "ActNorm",
    "Affine",
    "Chain",
    "Coupling",
    "Elementwise",
    "InvertibleLinear",
    "Layer",
    "Monotone",
    "Planar",
    "Radial",
    "Shift",
    "SinhArcsinh",
    "Spline",
    "ZukoLayer",
    "coupling_mask",
]
