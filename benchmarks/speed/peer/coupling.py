"""The layers of ``AutoFlow`` as a NumPyro guide, for steps at equal size."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoContinuous

CHUNK = 50


def _soft_clip(x):
    return 2 * jnp.tanh(x / 2)


def _couple(name, x, mask, hidden_dim):
    """An affine coupling whose network also feeds its inputs straight to its output."""
    kept, moved = x[mask], x[~mask]
    inputs = jnp.append(kept, 1.0)
    first = numpyro.param(
        f"{name}_hidden", lambda key: jax.random.normal(key, (len(inputs), hidden_dim))
    )
    features = jnp.concatenate([jax.nn.silu(inputs @ (first * len(inputs) ** -0.5)), inputs])
    last = numpyro.param(f"{name}_output", jnp.zeros((len(features), 2 * len(moved))))
    shift, log_scale = jnp.split(features @ (last * len(features) ** -0.5), 2)
    log_scale = _soft_clip(log_scale)
    restore = np.argsort(np.argsort(~mask, stable=True))
    return jnp.concatenate([kept, moved * jnp.exp(log_scale) + shift])[restore], log_scale.sum()


def _marginals(x):
    """A sinh-arcsinh map, a scale and a shift for each coordinate."""
    skew, log_tail, shift, log_scale = numpyro.param("marginals", jnp.zeros((4, len(x))))
    log_tail, root = _soft_clip(log_tail), jnp.sqrt(1 + (x / 2) ** 2)
    # With exp and log, which XLA evaluates faster than the hyperbolic functions.
    rising = jnp.exp(jnp.exp(log_tail) * jnp.log(x / 2 + root) + skew)
    log_slope = log_tail + jnp.log((rising + 1 / rising) / (2 * root))
    return (rising - 1 / rising) * jnp.exp(log_scale) + shift, (log_slope + log_scale).sum()


class AutoCoupling(AutoContinuous):
    def __init__(self, model, masks, hidden_dim):
        super().__init__(model)
        self.masks, self.hidden_dim = masks, hidden_dim

    def _get_posterior(self):
        dim = self.latent_dim
        base = dist.Normal(0.0, 1.0).expand([dim]).to_event(1)
        x, log_det = numpyro.sample("noise", base, infer={"is_auxiliary": True}), 0.0
        for index, mask in enumerate(self.masks(dim)):
            x, change = _couple(f"coupling_{index}", x, mask, self.hidden_dim)
            log_det += change
        x, change = _marginals(x)
        whitening = 0.1 * np.eye(dim)  # Fixed and dense, like ours.
        log_det += change + np.linalg.slogdet(whitening)[1]
        return dist.Delta(self._init_latent + whitening @ x, -log_det, event_dim=1)


def stepper(model, args, batch, masks, hidden_dim, particles, seed):
    """A call that takes ``CHUNK`` steps inside ``lax.scan``, and the guide's size."""

    def on_data(key):
        if batch is None:
            return model(*args)
        # One batch for all particles. A subsampled plate would draw one for each.
        rows = jax.random.randint(key, (batch,), 0, len(args[0]))
        return model(*(jnp.asarray(arg)[rows] for arg in args), weight=len(args[0]) / batch)

    guide = AutoCoupling(on_data, masks, hidden_dim)
    svi = SVI(on_data, guide, numpyro.optim.Adam(1e-3), Trace_ELBO(particles))
    key = jax.random.PRNGKey(seed)
    state = svi.init(key, key)

    @jax.jit
    def advance(state):
        return jax.lax.scan(lambda state, _: svi.update(state, state.rng_key), state, length=CHUNK)

    def call():
        nonlocal state
        state, losses = jax.block_until_ready(advance(state))
        return losses[-1]

    return call, sum(leaf.size for leaf in jax.tree.leaves(svi.get_params(state)))
