"""Everyday models on simulated data, which show whether speed carries over to unseen models.

Nothing in the library should be tuned to them. ``benchmarks.speed`` makes their reference draws.
"""

from collections.abc import Callable

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.special import expit
from torch import Tensor

from .posteriors import Program


def _tensors(*arrays: np.ndarray) -> tuple[Tensor, ...]:
    return tuple(torch.tensor(array, dtype=torch.get_default_dtype()) for array in arrays)


def _predictors(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    """Correlated through a common factor, and not centred."""
    return rng.normal(size=(rows, columns)) + rng.normal(0.5, 0.8, size=(rows, 1))


def varying_slopes(rng: np.random.Generator) -> Program:
    """Logistic regression in 20 clinics of unlike sizes, with correlated intercepts and slopes."""

    def model(clinic: Tensor, clinics: int, x: Tensor, y: Tensor) -> None:
        mean = pyro.sample("mean", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
        scale = pyro.sample("scale", dist.HalfNormal(1.0).expand([2]).to_event(1))
        rho = 2 * pyro.sample("agreement", dist.Beta(2.0, 2.0)) - 1
        with pyro.plate("clinics", clinics):
            u = pyro.sample("u", dist.Normal(0.0, 1.0))
            v = pyro.sample("v", dist.Normal(0.0, 1.0))
        intercept = mean[0] + scale[0] * u
        slope = mean[1] + scale[1] * (rho * u + (1 - rho**2).sqrt() * v)
        with pyro.plate("patients", len(y)):
            pyro.sample("y", dist.Bernoulli(logits=intercept[clinic] + slope[clinic] * x), obs=y)

    clinics, patients = 20, 800
    clinic = rng.choice(clinics, patients, p=rng.dirichlet(np.full(clinics, 3.0)))
    effects = rng.multivariate_normal([-0.5, 0.8], [[0.64, 0.16], [0.16, 0.25]], clinics)[clinic]
    x = rng.normal(size=patients)
    y = rng.binomial(1, expit(effects[:, 0] + effects[:, 1] * x))
    return model, (torch.tensor(clinic), clinics, *_tensors(x, y))


def robust_regression(rng: np.random.Generator) -> Program:
    """Student-t errors whose degrees of freedom are unknown."""

    def model(x: Tensor, y: Tensor) -> None:
        alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
        beta = pyro.sample("beta", dist.Normal(0.0, 5.0).expand([x.shape[1]]).to_event(1))
        sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
        nu = pyro.sample("nu", dist.Gamma(2.0, 0.1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.StudentT(nu, alpha + x @ beta, sigma), obs=y)

    x = _predictors(rng, 300, 8)
    return model, _tensors(x, 3 + x @ rng.normal(size=8) + 1.5 * rng.standard_t(4, len(x)))


def ordinal_regression(rng: np.random.Generator) -> Program:
    """Proportional odds for ratings on a scale of five."""

    def model(x: Tensor, y: Tensor) -> None:
        beta = pyro.sample("beta", dist.Normal(0.0, 2.5).expand([x.shape[1]]).to_event(1))
        gaps = dist.Normal(0.0, 2.0).expand([4]).to_event(1)
        ordered = dist.TransformedDistribution(gaps, dist.transforms.OrderedTransform())
        cutpoints = pyro.sample("cutpoints", ordered)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.OrderedLogistic(x @ beta, cutpoints), obs=y)

    x = _predictors(rng, 600, 6)
    liking = x @ rng.normal(0.0, 0.5, 6) + rng.logistic(size=len(x))
    return model, (*_tensors(x), torch.tensor(np.digitize(liking, [-2.0, -0.5, 0.5, 2.5])))


def dose_response(rng: np.random.Generator) -> Program:
    """A sigmoid Emax curve whose plateau the highest dose barely reaches."""

    def model(dose: Tensor, y: Tensor) -> None:
        baseline = pyro.sample("baseline", dist.Normal(0.0, 10.0))
        emax = pyro.sample("emax", dist.Normal(0.0, 20.0))
        ed50 = pyro.sample("ed50", dist.LogNormal(3.0, 1.0))
        hill = pyro.sample("hill", dist.LogNormal(0.0, 0.5))
        sigma = pyro.sample("sigma", dist.HalfNormal(5.0))
        with pyro.plate("patients", len(y)):
            mean = baseline + emax * torch.sigmoid(hill * (dose / ed50).log())
            pyro.sample("y", dist.Normal(mean, sigma), obs=y)

    dose = np.repeat([1.0, 3.0, 10.0, 30.0, 60.0, 100.0], 15)
    return model, _tensors(dose, rng.normal(2 + 12 * expit(1.3 * np.log(dose / 25)), 2.0))


def weekly_cases(rng: np.random.Generator) -> Program:
    """Poisson counts whose log rate is a random walk."""

    def model(counts: Tensor) -> None:
        start = pyro.sample("start", dist.Normal(2.0, 2.0))
        volatility = pyro.sample("volatility", dist.HalfNormal(0.5))
        with pyro.plate("weeks", len(counts)):
            shocks = pyro.sample("shocks", dist.Normal(0.0, 1.0))
            log_rate = start + volatility * shocks.cumsum(-1)
            pyro.sample("counts", dist.Poisson(log_rate.exp()), obs=counts)

    return model, _tensors(rng.poisson(np.exp(2.5 + rng.normal(0.0, 0.15, 78).cumsum())))


CASES: dict[str, Callable[[np.random.Generator], Program]] = {
    build.__name__: build
    for build in (
        varying_slopes,
        robust_regression,
        ordinal_regression,
        dose_response,
        weekly_cases,
    )
}


def program(name: str) -> Program:
    """Build a model and its data in torch's default dtype."""
    return CASES[name](np.random.default_rng(0))
