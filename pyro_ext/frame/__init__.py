"""The change of coordinates that makes a posterior roughly standard normal before any training."""
