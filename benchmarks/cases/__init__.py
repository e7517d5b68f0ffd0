"""Models whose posteriors or normalisers are known."""
