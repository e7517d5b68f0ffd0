"""The ``Auto*`` guides."""
