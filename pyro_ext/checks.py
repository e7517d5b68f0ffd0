"""Checks of public arguments."""

import math
from numbers import Integral, Real


def require_count(name: str, value: object, minimum: int = 1) -> None:
    """Raise unless the argument called ``name`` is a whole number of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def require_number(name: str, value: object, most: float = math.inf) -> None:
    if not (isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= most):
        limits = "of at least 0" if most == math.inf else f"from 0 to {most}"
        raise ValueError(f"{name} must be a finite number {limits}, not {value!r}.")
