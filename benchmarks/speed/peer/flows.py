"""NumPyro's own flow guides, trained inside ``lax.scan``."""

import jax
import numpyro
from numpyro.infer import SVI, Trace_ELBO, autoguide
from numpyro.infer.util import constrain_fn

STEPS, CHUNK, PARTICLES = 10_000, 100, 8
FIRST_RATE, DECAY = 1e-2, 1e-2


def sample(guide_name, model, seed, draws, steps=STEPS):
    """The steps go in chunks, so that a short run compiles all that a full one needs."""
    guide = getattr(autoguide, guide_name)(model)
    optimiser = numpyro.optim.ClippedAdam(lambda step: FIRST_RATE * DECAY ** (step / STEPS))
    svi = SVI(model, guide, optimiser, Trace_ELBO(PARTICLES))
    training, drawing = jax.random.split(jax.random.PRNGKey(seed))

    @jax.jit
    def advance(state):
        return jax.lax.scan(lambda state, _: svi.stable_update(state), state, length=CHUNK)[0]

    @jax.jit
    def draw(state, key):
        # Through the model, since sample_posterior misses a support that depends on a latent.
        latents = guide.get_posterior(svi.get_params(state)).sample(key, (draws,))
        free = guide._unpack_latent(latents)
        return constrain_fn(model, (), {}, free, return_deterministic=True, batch_ndims=1)

    state = svi.init(training)
    for _ in range(steps // CHUNK):
        state = advance(state)
    return jax.device_get(draw(state, drawing))
