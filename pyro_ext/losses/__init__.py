"""Objectives as Pyro ELBOs, for ``pyro.infer.SVI`` and for ``fit``."""
