"""``fit``: the optimiser step, the stopping rule and the result."""
