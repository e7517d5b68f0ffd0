"""Milliseconds for one optimiser step on eight schools, in SVI and in each mode of fit."""

import statistics
import time

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO

import pyro_ext
from pyro_ext.fitting.step import Step
from pyro_ext.guides.posterior import Target

EFFECTS = [28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0]
ERRORS = [15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0]


def eight_schools(y, sigma):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(y)):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def add_arguments(parser):
    parser.add_argument("--particles", type=int, nargs="+", default=[128])


def milliseconds(steps, repeats=7, calls=50):
    """The median time of each step. They take turns, so that all see the same machine."""
    times = {name: [] for name in steps}
    for _ in range(repeats):
        for name, step in steps.items():
            step()
            start = time.perf_counter()
            for _ in range(calls):
                step()
            times[name].append((time.perf_counter() - start) / calls * 1e3)
    return {name: statistics.median(values) for name, values in times.items()}


def in_svi(guide, loss, data):
    svi = SVI(eight_schools, guide(eight_schools), pyro.optim.Adam({"lr": 1e-3}), loss)
    return lambda: svi.step(*data)


def in_fit(guide, loss, data, compile):
    posterior = guide(eight_schools).prepare(*data)
    loss.bind(posterior)
    particles = loss.particles_for(posterior.joint)
    step, rate = (
        Step(Target(posterior, posterior.joint), loss.objective, particles),
        torch.tensor(1e-3),
    )
    step.accelerate(compile, steps=1)
    if step.obstacle:
        raise SystemExit(step.describe())
    return lambda: step(rate)


def run(options):
    data, guide = (torch.tensor(EFFECTS), torch.tensor(ERRORS)), pyro_ext.AutoFlow
    for particles in options.particles:
        pyro.set_rng_seed(options.seeds[0])
        stock = Trace_ELBO(particles, vectorize_particles=True)
        ours = pyro_ext.PathGradientELBO(particles)
        steps = {
            "SVI, Trace_ELBO": in_svi(guide, stock, data),
            "SVI, PathGradientELBO": in_svi(guide, ours, data),
            **{f"fit, compile={c!r}": in_fit(guide, ours, data, c) for c in (False, "trace", True)},
        }
        times = milliseconds(steps)
        print(f"{particles} particles")
        for name, value in times.items():
            print(
                f"  {name:24}{value:7.2f} ms {times['SVI, Trace_ELBO'] / value:6.1f}x", flush=True
            )
