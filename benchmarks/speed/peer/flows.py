"""NumPyro's own flow guides, trained inside ``lax.scan``."""

import jax
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.distributions import constraints
from numpyro.infer import SVI, Trace_ELBO, autoguide
from numpyro.infer.util import constrain_fn, initialize_model, potential_energy

from .ports import flat
from .states import strongly_typed

STEPS, CHUNK, PARTICLES = 10_000, 100, 8
FIRST_RATE, DECAY = 1e-2, 1e-2


def _flattened(model):
    """The model over one free vector. The guides would freeze a support that can move."""
    shapes = jax.eval_shape(lambda: initialize_model(jax.random.PRNGKey(0), model).param_info.z)
    zeros, unravel = ravel_pytree({name: np.zeros(site.shape) for name, site in shapes.items()})

    def flattened():
        free = numpyro.sample("free", flat(constraints.real_vector, len(zeros)))
        with numpyro.handlers.block():
            energy = potential_energy(model, (), {}, unravel(free))
        numpyro.factor("density", -energy)

    return flattened, unravel


def sample(guide_name, model, seed, draws, steps=STEPS):
    """The steps go in chunks, so that a short run compiles all that a full one needs."""
    flattened, unravel = _flattened(model)
    guide = getattr(autoguide, guide_name)(flattened)
    optimiser = numpyro.optim.ClippedAdam(lambda step: FIRST_RATE * DECAY ** (step / STEPS))
    svi = SVI(flattened, guide, optimiser, Trace_ELBO(PARTICLES))
    training, drawing = jax.random.split(jax.random.PRNGKey(seed))

    @jax.jit
    def advance(state):
        return jax.lax.scan(lambda state, _: svi.stable_update(state), state, length=CHUNK)[0]

    @jax.jit
    def draw(state, key):
        latents = guide.get_posterior(svi.get_params(state)).sample(key, (draws,))
        free = jax.vmap(unravel)(latents)
        return constrain_fn(model, (), {}, free, return_deterministic=True, batch_ndims=1)

    state = jax.jit(lambda key: strongly_typed(svi.init(key)))(training)
    for _ in range(steps // CHUNK):
        state = advance(state)
    return jax.device_get(draw(state, drawing))
