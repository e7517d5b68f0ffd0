"""The error that refuses a model."""


class UnsupportedModelError(ValueError):
    """The model cannot be fitted as written. The message names the site and the way out."""
