"""The one place that imports zuko, whose import turns off validation for the whole process."""

from torch.distributions import Distribution

_validating = Distribution._validate_args

from zuko.lazy import LazyTransform  # noqa: E402
from zuko.transforms import MonotonicRQSTransform  # noqa: E402

Distribution.set_default_validate_args(_validating)

__all__ = ["LazyTransform", "MonotonicRQSTransform"]
