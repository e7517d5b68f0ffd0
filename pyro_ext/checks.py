"""Checks of public arguments."""

from numbers import Integral


def require_count(name: str, value: object, minimum: int = 1) -> None:
    """Raise unless the argument called ``name`` is a whole number of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
