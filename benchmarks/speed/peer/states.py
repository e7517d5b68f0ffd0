"""The first state of a compiled loop."""

import jax
import jax.numpy as jnp


def strongly_typed(state):
    """A weakly typed first state would have the loop compiled again for the second."""
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf, leaf.dtype), jax.tree.map(jnp.asarray, state)
    )
