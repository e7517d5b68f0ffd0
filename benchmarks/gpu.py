"""One card beside Pyro, NumPyro, plain torch and the CPU. Each row is printed once it is known."""

import math
import time
from functools import partial

import pyro
import torch

from . import image_flows, minibatch, vae_step
from .amortized import PIXELS
from .cases import large
from .cases.posteriors import SOLVED
from .posteriors import data_directory
from .speed import PEER_MODULES, solve, step_models, steps
from .speed.methods import OURS
from .speed.process import Launcher, OutOfTime, Unfinished
from .step import milliseconds

PEERS = ["numpyro_nuts", "numpyro_iaf", "numpyro_bnaf"]
# A peer is stopped at this multiple of our time, which leaves a lower bound on the ratio.
PATIENCE = 3
MOST_SECONDS_EACH = 90


def add_arguments(parser):
    add = parser.add_argument
    add("--data", type=data_directory, required=True, help="see docs/benchmarks.md")
    add("--only", nargs="+", choices=PARTS, default=list(PARTS))
    add("--device", default="cuda", help="cuda needs JAX for CUDA too")
    add("--seconds", type=float, default=470.0, help="what has not run by then is left out")


def _row(label, times, unit):
    """The first of the times is the one that the others are compared with."""
    first = next(iter(times.values()))
    cells = [f"{name} {value:.3g} {unit} ({first / value:.2f}x)" for name, value in times.items()]
    print(f"{label:24}" + "; ".join(cells), flush=True)


def _step_times(name, options):
    model, args = step_models.load(name, options.data)
    calls = {}
    for method in ("svi_stock", "svi_ours", "fit_traced"):
        pyro.set_rng_seed(options.seeds[0])
        calls[method] = steps.METHODS[method](name, model, args, steps.PARTICLES, 0).call
        for _ in range(steps.WARM_STEPS if method == "svi_ours" else 3):
            calls[method]()
    return milliseconds(calls, repeats=5, calls=15)


def time_steps(launch, options):
    for name in step_models.MODELS:
        _row(name, launch(_step_times, name, options), "ms")


def _vae_times():
    torch.set_default_dtype(torch.float32)
    images = torch.rand(100 * vae_step.BATCH, PIXELS).round()
    calls = {"torch": vae_step.in_torch(images), "fit": vae_step.in_fit(images, "trace")}
    torch.set_default_device(None)  # A default device slows each of plain torch's calls.
    return milliseconds(calls, repeats=7)


def _glow_times():
    torch.set_default_dtype(torch.float32)
    calls = image_flows.glow_steps(*image_flows.SIZES[0])[0]
    torch.set_default_device(None)
    return milliseconds(calls, repeats=5, calls=5)


def time_networks(launch, options):
    _row("VAE", launch(_vae_times), "ms")
    _row("Glow", launch(_glow_times), "ms")


def _million_rows(device, seed):
    torch.set_default_device(None)
    pyro.set_rng_seed(seed)
    x, y = minibatch.logistic_data(1_000_000)
    data = x.to(device), y.to(device)
    result, seconds = minibatch.timed_fit(seed, minibatch.logistic, *data)
    (mean, sd), draws = minibatch.laplace(x, y), result.sample(minibatch.DRAWS)["w"].cpu()
    return seconds, float(((draws.mean(0) - mean) / sd).abs().max())


def time_rows(launch, options):
    times = {}
    for device in ("cpu", options.device):
        seconds, error = launch(_million_rows, device, options.seeds[0])
        times[f"{device}, means within {error:.2f} sd,"] = seconds
    _row("a million rows", times, "s")


def time_posteriors(launch, options):
    for name in large.CASES:
        limit = MOST_SECONDS_EACH
        for method in [OURS, *PEERS]:
            try:
                found = launch(solve.measure, name, method, options.seeds[0], limit, options)
            except OutOfTime:
                print(f"{name:24}{method} stopped at {limit:.3g} s", flush=True)
                continue
            seconds, error = found["seconds"], found.get("error", math.inf)
            verdict = "solved" if error <= SOLVED else "not solved"
            print(f"{name:24}{method} {seconds:.3g} s, error {error:.3f}, {verdict}", flush=True)
            if error <= SOLVED:
                limit = min(limit, (PATIENCE if method == OURS else 1) * seconds)


PARTS = {
    "steps": time_steps,
    "networks": time_networks,
    "rows": time_rows,
    "posteriors": time_posteriors,
}


def run(options):
    preload = [__name__, *(f"{solve.__package__}.peer.{name}" for name in PEER_MODULES)]
    launcher = Launcher(options.threads, preload, device=options.device)
    launch = partial(launcher, deadline=time.monotonic() + options.seconds)
    for part in options.only:
        print(f"\n{part}", flush=True)
        try:
            PARTS[part](launch, options)
        except Unfinished as failure:
            print(f"unfinished: {failure}", flush=True)
