"""The log evidence from diagnose(), beside the references."""

import time

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyro_ext

from .cases.densities import TARGETS
from .posteriors import data_directory


def add_arguments(parser):
    parser.add_argument("--data", type=data_directory, required=True, help="see docs/benchmarks.md")


def logistic(x, y, has_prior):
    prior = dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1).mask(has_prior)
    w = pyro.sample("w", prior)
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)


def run(options):
    def read(name):
        data = np.load(options.data / f"logistic/{name}.npz")
        return [torch.tensor(data[key], dtype=torch.float64) for key in "Xy"]

    cases = {
        "sonar": (logistic, (*read("sonar"), True), -108.40),
        "german_credit": (logistic, (*read("german_credit"), False), -504.487),
        "red_mites": (TARGETS["red_mites"][0], (), TARGETS["red_mites"][1]),
    }
    for name, (model, args, reference) in cases.items():
        for seed in options.seeds:
            result = pyro_ext.fit(model, *args, seed=seed, progress=False)
            start, found = time.perf_counter(), result.diagnose()
            print(
                f"{name:14} seed {seed}  {found.log_evidence:9.3f}"
                f" +- {found.log_evidence_error:.3f}  reference {reference:9.3f}"
                f"  k {found.pareto_k:5.2f}"
                f"  {time.perf_counter() - start:4.1f} s"
            )
