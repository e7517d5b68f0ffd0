"""NumPyro's NUTS, with all of its work under ``jax.jit``.

That saves the seconds which ``MCMC.run`` spends compiling its set-up one operator at a time.
"""

import jax
import numpy as np
from numpyro.infer import NUTS
from numpyro.infer.util import constrain_fn

from .states import strongly_typed

CHUNK = 50


class Sampler:
    """Chains advance a chunk at a time, so a timed chain is the very one that was tuned."""

    def __init__(self, model, warmup, dense_mass, target_accept):
        kernel = NUTS(model, dense_mass=dense_mass, target_accept_prob=target_accept)

        def transition(state, _):
            state = kernel.sample(state, (), {})
            # The kernel's own postprocess_fn misses a support that depends on another latent.
            sites = constrain_fn(model, (), {}, state.z, return_deterministic=True)
            return state, (sites, state.diverging)

        def start(seed):
            return strongly_typed(kernel.init(jax.random.PRNGKey(seed), warmup, None, (), {}))

        self.warmup, self.start = warmup, jax.jit(start)
        self.advance = jax.jit(lambda state: jax.lax.scan(transition, state, length=CHUNK))


class Chain:
    def __init__(self, sampler, seed):
        self.sampler, self.state, self.chunks = sampler, sampler.start(seed), []

    def __len__(self):
        """The draws so far, after the warm-up."""
        return max(0, len(self.chunks) * CHUNK - self.sampler.warmup)

    def advance(self):
        self.state, chunk = self.sampler.advance(self.state)
        self.chunks.append(jax.device_get(chunk))

    def take(self, count):
        """The first draws by site, and which of them diverged."""
        while len(self) < count:
            self.advance()
        kept = slice(self.sampler.warmup, self.sampler.warmup + count)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[kept], *self.chunks)


def sample(model, seed, draws, **settings):
    return Chain(Sampler(model, **settings), seed).take(draws)[0]
