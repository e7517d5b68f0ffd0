"""Checks of public arguments."""

import math
from numbers import Integral, Real

# Any count of draws, steps or units; and the numbers that one call holds, 16 GiB in float32.
LARGEST_COUNT, MOST_NUMBERS = 10**8, 2**32
LARGEST = {"seed": 2**64 - 1}


def require_count(name: str, value: object, minimum: int = 1, numbers_each: int = 1) -> None:
    """Raise unless the argument called ``name`` is a whole number from ``minimum`` to the limit.

    ``numbers_each`` is how many numbers must be held in memory for each one that is asked for.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    count, limit = int(value), LARGEST.get(name, LARGEST_COUNT)
    if count > limit:
        raise ValueError(f"{name} is {count:,}, and the limit is {limit:,}.")
    if numbers_each > 1 and count * numbers_each > MOST_NUMBERS:
        raise ValueError(
            f"{name} is {count:,}, with {numbers_each:,} numbers for each, and the limit is "
            f"{MOST_NUMBERS:,} numbers in one call. Ask for at most "
            f"{MOST_NUMBERS // numbers_each:,} at a time, or for fewer sites or rows."
        )


def require_number(name: str, value: object, most: float = math.inf) -> None:
    if not (isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= most):
        limits = "of at least 0" if most == math.inf else f"from 0 to {most}"
        raise ValueError(f"{name} must be a finite number {limits}, not {value!r}.")
