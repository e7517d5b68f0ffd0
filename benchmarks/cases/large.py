"""Posteriors of 61 to 391 dimensions on real data, scored like those in ``posteriors.py``.

The reference draws are NumPyro's NUTS on the same model. Radon and item response use data from
posteriordb; sonar is Gorman and Sejnowski's, from the UCI repository.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from .posteriors import Case, Program, read_data


def radon(data_dir: Path) -> Program:
    """Centred hierarchical regression: 386 counties, 12,573 homes."""

    def model(county: Tensor, uranium: Tensor, floor: Tensor, y: Tensor) -> None:
        sigma_alpha = pyro.sample("sigma_alpha", dist.HalfNormal(1.0))
        sigma_y = pyro.sample("sigma_y", dist.HalfNormal(1.0))
        mu_alpha = pyro.sample("mu_alpha", dist.Normal(0.0, 10.0))
        beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
        with pyro.plate("counties", 386):
            alpha = pyro.sample("alpha", dist.Normal(mu_alpha, sigma_alpha))
        with pyro.plate("homes", len(y)):
            mean = alpha[county] + uranium * beta[0] + floor * beta[1]
            pyro.sample("y", dist.Normal(mean, sigma_y), obs=y)

    data = read_data("radon_all", data_dir)
    county = data["county_idx"].long() - 1
    return model, (county, data["log_uppm"], data["floor_measure"], data["log_radon"])


def item_response(data_dir: Path) -> Program:
    """Two-parameter logistic item response, centred: three funnels and a multiplicative ridge."""

    def model(y: Tensor) -> None:
        sigma_theta = pyro.sample("sigma_theta", dist.HalfCauchy(2.0))
        sigma_a = pyro.sample("sigma_a", dist.HalfCauchy(2.0))
        mu_b = pyro.sample("mu_b", dist.Normal(0.0, 5.0))
        sigma_b = pyro.sample("sigma_b", dist.HalfCauchy(2.0))
        items = pyro.plate("items", y.shape[0], dim=-2)
        students = pyro.plate("students", y.shape[1], dim=-1)
        with students:
            theta = pyro.sample("theta", dist.Normal(0.0, sigma_theta))
        with items:
            a = pyro.sample("a", dist.LogNormal(0.0, sigma_a))
            b = pyro.sample("b", dist.Normal(mu_b, sigma_b))
        with items, students:
            pyro.sample("y", dist.Bernoulli(logits=a * (theta - b)), obs=y)

    return model, (read_data("irt_2pl", data_dir)["y"],)


def sonar(data_dir: Path) -> Program:
    """Logistic regression with a standard normal prior."""

    def model(x: Tensor, y: Tensor) -> None:
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)

    data = np.load(data_dir / "logistic/sonar.npz")
    return model, tuple(torch.tensor(data[k], dtype=torch.get_default_dtype()) for k in "Xy")


CASES: dict[str, Callable[[Path], Program]] = {
    "radon": radon,
    "item_response": item_response,
    "sonar": sonar,
}


def read_draws(path: Path) -> dict[str, np.ndarray]:
    return {site: draws.astype(float) for site, draws in np.load(path).items()}


def load(name: str, data_dir: Path) -> Case:
    """Build a case in torch's default dtype."""
    return Case(*CASES[name](data_dir), read_draws(data_dir / f"reference_draws/{name}.npz"))
