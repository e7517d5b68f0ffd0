"""Whether a port has the density of its Pyro original."""

import jax
import numpy as np
import pyro
import torch
from numpyro import handlers
from numpyro.infer import init_to_uniform
from numpyro.infer.util import log_density

POINTS = 8


def mismatch(port, model, args):
    """How far the log densities at random points are from differing by a constant, relatively."""

    def at_random(seed):
        seeded = handlers.substitute(
            handlers.seed(port, seed), substitute_fn=init_to_uniform(radius=1)
        )
        value, trace = log_density(seeded, (), {}, {})
        latents = {
            name: site["value"]
            for name, site in trace.items()
            if site["type"] == "sample" and not site["is_observed"]
        }
        return value, latents

    values, points = jax.device_get(
        jax.jit(jax.vmap(at_random))(jax.random.split(jax.random.PRNGKey(0), POINTS))
    )
    gaps = []
    for index, value in enumerate(values):
        point = {name: torch.tensor(rows[index]) for name, rows in points.items()}
        trace = pyro.poutine.trace(pyro.condition(model, point)).get_trace(*args)
        gaps.append(trace.log_prob_sum().item() - value)
    return float(np.ptp(gaps) / np.abs(values).max())
