"""Distributions over whitened coordinates. They know nothing of Pyro."""
