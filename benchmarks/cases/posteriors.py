"""Real posteriors with gold-standard draws, written as a Pyro user would write them.

Data and draws come from posteriordb (Magnusson et al., BSD 3-Clause). Each model has the same
posterior as the Stan program behind the draws. A flat prior is a masked distribution with the
right support.
"""

import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.stats import wasserstein_distance
from torch import Tensor

DATABASE = "posteriordb/posterior_database"
SOLVED = 0.1

Data = dict[str, Tensor]
Program = tuple[Callable[..., None], tuple[Any, ...]]


@dataclass(frozen=True)
class Case:
    """A model, the arguments to call it with, and reference draws by site name."""

    model: Callable[..., None]
    args: tuple[Any, ...]
    reference: dict[str, np.ndarray]


def flat(*shape: int) -> dist.Distribution:
    return dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)).mask(False)


def flat_positive() -> dist.Distribution:
    return dist.HalfNormal(1.0).mask(False)


def regression(
    columns: list[Tensor], y: Tensor, sigma_prior: Callable[[], dist.Distribution] = flat_positive
) -> Program:
    """Linear regression with an intercept and flat priors on the coefficients."""

    def model(x: Tensor, y: Tensor) -> None:
        beta = pyro.sample("beta", flat(x.shape[1]))
        sigma = pyro.sample("sigma", sigma_prior())
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)

    return model, (torch.stack([torch.ones_like(y), *columns], dim=1), y)


def eight_schools_centered(data: Data) -> Program:
    def model(y: Tensor, sigma: Tensor) -> None:
        mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
        tau = pyro.sample("tau", dist.HalfCauchy(5.0))
        with pyro.plate("schools", len(y)):
            theta = pyro.sample("theta", dist.Normal(mu, tau))
            pyro.sample("y", dist.Normal(theta, sigma), obs=y)

    return model, (data["y"], data["sigma"])


def eight_schools_noncentered(data: Data) -> Program:
    def model(y: Tensor, sigma: Tensor) -> None:
        mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
        tau = pyro.sample("tau", dist.HalfCauchy(5.0))
        with pyro.plate("schools", len(y)):
            offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
            theta = pyro.deterministic("theta", mu + tau * offset, event_dim=0)
            pyro.sample("y", dist.Normal(theta, sigma), obs=y)

    return model, (data["y"], data["sigma"])


def autoregression(data: Data) -> Program:
    def model(y: Tensor, order: int) -> None:
        alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
        beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([order]).to_event(1))
        sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
        lags = y[:-1].unfold(0, order, 1).flip(1)
        with pyro.plate("time", len(lags)):
            pyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y[order:])

    return model, (data["y"], int(data["K"]))


def diamonds(data: Data) -> Program:
    def model(x: Tensor, y: Tensor) -> None:
        b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
        intercept = pyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
        sigma = pyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0)))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(intercept + x @ b, sigma), obs=y)

    x = data["X"][:, 1:]
    return model, (x - x.mean(0), data["Y"])


def correlated_regression(data: Data) -> Program:
    def model(x: Tensor, y: Tensor) -> None:
        beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([x.shape[1]]).to_event(1))
        sigma = pyro.sample("sigma", dist.HalfNormal(10.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)

    return model, (data["X"], data["y"])


def garch(data: Data) -> Program:
    """A Python loop over time, and a support that depends on another latent."""

    def model(y: Tensor, first_scale: Tensor) -> None:
        mu = pyro.sample("mu", flat())
        alpha0 = pyro.sample("alpha0", flat_positive())
        alpha1 = pyro.sample("alpha1", dist.Uniform(0.0, 1.0))
        beta1 = pyro.sample("beta1", dist.Uniform(0.0, 1 - alpha1).mask(False))
        shocks = alpha0 + alpha1 * (y - mu) ** 2
        variances = [first_scale**2]
        for shock in shocks[:-1]:
            variances.append(shock + beta1 * variances[-1])
        pyro.sample("y", dist.Normal(mu, torch.stack(variances).sqrt()).to_event(1), obs=y)

    return model, (data["y"], data["sigma1"])


def gp_poisson(data: Data) -> Program:
    """Needs float64: the jitter is 1e-10."""

    def model(x: Tensor, counts: Tensor) -> None:
        rho = pyro.sample("rho", dist.Gamma(25.0, 4.0))
        alpha = pyro.sample("alpha", dist.HalfNormal(2.0))
        white = pyro.sample("white", dist.Normal(0.0, 1.0).expand([len(x)]).to_event(1))
        kernel = alpha**2 * torch.exp(-0.5 * ((x[:, None] - x) / rho) ** 2)
        chol = torch.linalg.cholesky(kernel + 1e-10 * torch.eye(len(x)))
        f = pyro.deterministic("f", chol @ white)
        pyro.sample("counts", dist.Poisson(f.exp()).to_event(1), obs=counts)

    return model, (data["x"], data["k"])


def gaussian_mixture(data: Data) -> Program:
    def model(y: Tensor) -> None:
        ordered = dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,))
        mu = pyro.sample("mu", ordered)
        pyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
        sigma = pyro.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
        theta = pyro.sample("theta", dist.Beta(5.0, 5.0))
        weights = dist.Categorical(torch.stack([theta, 1 - theta]))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)

    return model, (data["y"],)


def earnings(data: Data) -> Program:
    return regression([data["height"]], data["earn"])


def kid_scores(data: Data) -> Program:
    school, iq = data["mom_hs"], data["mom_iq"]
    return regression([school, iq, school * iq], data["kid_score"], lambda: dist.HalfCauchy(2.5))


def mesquite(data: Data) -> Program:
    area = data["diam1"] * data["diam2"]
    sizes = [
        area * data["canopy_height"],
        area,
        data["diam1"] / data["diam2"],
        data["total_height"],
    ]
    return regression([*map(torch.log, sizes), data["group"]], data["weight"].log())


def elections(data: Data) -> Program:
    ages = [(data["age_discrete"] == group).to(data["income"]) for group in (2, 3, 4)]
    rest = [data["educ1"], data["gender"], data["income"]]
    return regression([data["real_ideo"], data["race_adj"], *ages, *rest], data["partyid7"])


Catalogue = dict[str, tuple[str, Callable[[Data], Program]]]

CASES: Catalogue = {
    build.__name__: (posterior, build)
    for build, posterior in [
        (eight_schools_centered, "eight_schools-eight_schools_noncentered"),
        (eight_schools_noncentered, "eight_schools-eight_schools_noncentered"),
        (autoregression, "arK-arK"),
        (diamonds, "diamonds-diamonds"),
        (correlated_regression, "sblrc-blr"),
        (garch, "garch-garch11"),
        (gp_poisson, "gp_pois_regr-gp_pois_regr"),
        (gaussian_mixture, "low_dim_gauss_mix-low_dim_gauss_mix"),
        (earnings, "earnings-earn_height"),
        (kid_scores, "kidiq-kidscore_interaction"),
        (mesquite, "mesquite-logmesquite_logvash"),
        (elections, "nes2000-nes"),
    ]
}


def _read(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(archive.namelist()[0]))


def read_data(name: str, data_dir: Path) -> Data:
    data = _read(data_dir / DATABASE / f"data/data/{name}.json.zip")
    return {
        key: torch.tensor(value, dtype=torch.get_default_dtype()) for key, value in data.items()
    }


def load(name: str, data_dir: Path) -> Case:
    """Build a case in torch's default dtype."""
    posterior, build = CASES[name]
    draws = data_dir / DATABASE / "reference_posteriors/draws/draws"
    chains = _read(draws / f"{posterior}.json.zip")
    columns: dict[str, list[np.ndarray]] = {}
    for key in chains[0]:
        pooled = np.concatenate([chain[key] for chain in chains])
        columns.setdefault(key.split("[")[0], []).append(pooled)
    model, args = build(read_data(posterior.split("-")[0], data_dir))
    return Case(model, args, {site: np.stack(parts, 1) for site, parts in columns.items()})


def score(draws: dict[str, Any], reference: dict[str, np.ndarray]) -> float:
    """The worst error over all scalar parameters and their pairs; at most ``SOLVED`` is solved.

    A parameter's error is the Wasserstein-1 distance of its marginal, in reference standard
    deviations. A pair's error is that of its correlation. Pass 10,000 draws.
    """
    found = [x.cpu() if torch.is_tensor(x := draws[site]) else x for site in reference]
    ours = np.hstack([np.asarray(x).reshape(len(x), -1) for x in found])
    gold = np.hstack(list(reference.values()))
    if not np.isfinite(ours).all():
        return float("inf")
    marginals = [wasserstein_distance(a, b) / b.std() for a, b in zip(ours.T, gold.T, strict=True)]
    pairs = np.abs(np.corrcoef(ours.T) - np.corrcoef(gold.T))
    return float(max(*marginals, np.nan_to_num(pairs, nan=1.0).max()))
