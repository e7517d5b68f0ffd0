"""Invertible layers with exact log-determinants, and distributions that are built from them."""

from .architectures import NICE, Glow, RealNVP, conv_coupling
from .batch_norm import BatchNorm
from .convolution import channel_mask, checkerboard_mask
from .coupling import Coupling, coupling_mask
from .density import Flow
from .elementwise import ActNorm, Elementwise
from .layer import Chain, Layer, ZukoLayer
from .linear import InvertibleLinear
from .monotone import Affine, Monotone, Shift, SinhArcsinh, Spline
from .pixels import Logit, dequantize
from .planar import Planar
from .radial import Radial
from .structure import Inverted, Part, PerPixel, Squeezed

__all__ = [
    "NICE",
    "ActNorm",
    "Affine",
    "BatchNorm",
    "Chain",
    "Coupling",
    "Elementwise",
    "Flow",
    "Glow",
    "Inverted",
    "InvertibleLinear",
    "Layer",
    "Logit",
    "Monotone",
    "Part",
    "PerPixel",
    "Planar",
    "Radial",
    "RealNVP",
    "Shift",
    "SinhArcsinh",
    "Spline",
    "Squeezed",
    "ZukoLayer",
    "channel_mask",
    "checkerboard_mask",
    "conv_coupling",
    "coupling_mask",
    "dequantize",
]
