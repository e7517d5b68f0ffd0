"""A Bayesian network with 50 hidden units on five UCI regressions, over the standard 20 splits."""

import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import pyro_ext

# The test log-likelihood of MC dropout, tuned for each split.
DROPOUT = {
    "concrete": -2.93,
    "energy": -1.21,
    "yacht": -1.25,
    "wine_quality_red": -0.93,
    "power_plant": -2.80,
}
SPLITS, HIDDEN = 20, 50


def splits(rows):
    generator = np.random.RandomState(1)
    for _ in range(SPLITS):
        yield np.split(generator.permutation(rows), [round(0.9 * rows)])


def data_set(folder, name):
    arrays = np.load(folder / f"uci/{name}.npz")
    return torch.from_numpy(arrays["X"]).float(), torch.from_numpy(arrays["y"]).float()


def score(x, y, train, test, seed, members):
    torch.manual_seed(seed)
    start = time.perf_counter()
    module = nn.Sequential(nn.Linear(x.shape[1], HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 2))
    network = pyro_ext.BayesianNetwork(module, "heteroscedastic", members=members)
    network.fit(x[train], y[train], progress=False)
    found = network.evaluate(x[test], y[test])
    return found.log_likelihood, found.rmse, found.coverage, time.perf_counter() - start


def add_arguments(parser):
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=DROPOUT, default=list(DROPOUT))
    parser.add_argument("--members", type=int, help="networks in the mixture; 6 by default")


def run(options):
    torch.set_default_dtype(torch.float32)
    for name in options.only:
        x, y = data_set(options.data, name)
        settings = options.seeds[0], options.members
        table = np.array([score(x, y, *split, *settings) for split in splits(len(x))])
        (likelihood, rmse, coverage, seconds), error = (
            table.mean(0),
            table[:, 0].std() / SPLITS**0.5,
        )
        print(
            f"{name:17} log-likelihood {likelihood:.3f} +- {error:.3f} (dropout {DROPOUT[name]})  "
            f"RMSE {rmse:.2f}  coverage {coverage:.1%}  {seconds:.0f} s a split, at most "
            f"{table[:, 3].max():.0f} s",
            flush=True,
        )
