"""Accuracy and speed, measured. Run ``python -m benchmarks --help``."""
