"""From a Pyro model to a tensor function, and from a tensor function to a graph."""
