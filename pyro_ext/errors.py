"""The errors that refuse a model or a guide."""


class UnsupportedModelError(ValueError):
    """The model cannot be fitted as written. The message names the site and the way out."""


class NoDensityError(UnsupportedModelError, NotImplementedError):
    """A loss asked for a density that an implicit or semi-implicit site does not have."""
