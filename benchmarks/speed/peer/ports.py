"""The benchmarks' models in NumPyro. Each takes the arguments of its Pyro original."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import torch
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.distributions import constraints


def flat(support, *shape):
    return dist.ImproperUniform(support, (), shape)


def normals(scale, size):
    return dist.Normal(0.0, scale).expand([size]).to_event(1)


def regression(x, y, sigma_prior=lambda: flat(constraints.positive)):
    beta = sample("beta", flat(constraints.real_vector, x.shape[1]))
    sigma = sample("sigma", sigma_prior())
    sample("y", dist.Normal(x @ beta, sigma), obs=y)


def eight_schools_centered(y, sigma):
    mu = sample("mu", dist.Normal(0.0, 5.0))
    tau = sample("tau", dist.HalfCauchy(5.0))
    with plate("schools", len(y)):
        theta = sample("theta", dist.Normal(mu, tau))
        sample("y", dist.Normal(theta, sigma), obs=y)


def eight_schools_noncentered(y, sigma):
    mu = sample("mu", dist.Normal(0.0, 5.0))
    tau = sample("tau", dist.HalfCauchy(5.0))
    theta = deterministic("theta", mu + tau * sample("offset", normals(1.0, len(y))))
    sample("y", dist.Normal(theta, sigma), obs=y)


def autoregression(y, order):
    alpha = sample("alpha", dist.Normal(0.0, 10.0))
    beta = sample("beta", normals(10.0, order))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    lags = np.lib.stride_tricks.sliding_window_view(y[:-1], order)[:, ::-1]
    sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y[order:])


def diamonds(x, y):
    b = sample("b", normals(1.0, x.shape[1]))
    intercept = sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0)))
    sample("y", dist.Normal(intercept + x @ b, sigma), obs=y)


def correlated_regression(x, y):
    beta = sample("beta", normals(10.0, x.shape[1]))
    sigma = sample("sigma", dist.HalfNormal(10.0))
    sample("y", dist.Normal(x @ beta, sigma), obs=y)


def garch(y, first_scale):
    mu = sample("mu", flat(constraints.real))
    alpha0 = sample("alpha0", flat(constraints.positive))
    alpha1 = sample("alpha1", dist.Uniform(0.0, 1.0))
    beta1 = sample("beta1", flat(constraints.interval(0.0, 1 - alpha1)))
    _, variances = jax.lax.scan(
        lambda variance, shock: (shock + beta1 * variance, variance),
        first_scale**2,
        alpha0 + alpha1 * (y - mu) ** 2,
    )
    sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)


def gp_poisson(x, counts):
    rho = sample("rho", dist.Gamma(25.0, 4.0))
    alpha = sample("alpha", dist.HalfNormal(2.0))
    white = sample("white", normals(1.0, len(x)))
    kernel = alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2)
    f = deterministic("f", jnp.linalg.cholesky(kernel + 1e-10 * np.eye(len(x))) @ white)
    sample("counts", dist.Poisson(jnp.exp(f)), obs=counts)


def gaussian_mixture(y):
    mu = sample("mu", flat(constraints.ordered_vector, 2))
    factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = sample("theta", dist.Beta(5.0, 5.0))
    weights = dist.Categorical(jnp.stack([theta, 1 - theta]))
    sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)


def radon(county, uranium, floor, y):
    sigma_alpha = sample("sigma_alpha", dist.HalfNormal(1.0))
    sigma_y = sample("sigma_y", dist.HalfNormal(1.0))
    mu_alpha = sample("mu_alpha", dist.Normal(0.0, 10.0))
    beta = sample("beta", normals(10.0, 2))
    with plate("counties", 386):
        alpha = sample("alpha", dist.Normal(mu_alpha, sigma_alpha))
    sample("y", dist.Normal(alpha[county] + uranium * beta[0] + floor * beta[1], sigma_y), obs=y)


def item_response(y):
    sigma_theta = sample("sigma_theta", dist.HalfCauchy(2.0))
    sigma_a = sample("sigma_a", dist.HalfCauchy(2.0))
    mu_b = sample("mu_b", dist.Normal(0.0, 5.0))
    sigma_b = sample("sigma_b", dist.HalfCauchy(2.0))
    theta = sample("theta", normals(sigma_theta, y.shape[1]))
    with plate("items", y.shape[0], dim=-2):
        a = sample("a", dist.LogNormal(0.0, sigma_a))
        b = sample("b", dist.Normal(mu_b, sigma_b))
    sample("y", dist.Bernoulli(logits=a * (theta - b)), obs=y)


def logistic(x, y, weight=1.0):
    """Each row stands for ``weight`` rows."""
    w = sample("w", normals(1.0, x.shape[1]))
    with handlers.scale(scale=weight):
        sample("y", dist.Bernoulli(logits=x @ w), obs=y)


def varying_slopes(clinic, clinics, x, y):
    mean = sample("mean", normals(2.0, 2))
    scale = sample("scale", dist.HalfNormal(1.0).expand([2]).to_event(1))
    rho = 2 * sample("agreement", dist.Beta(2.0, 2.0)) - 1
    u, v = sample("u", normals(1.0, clinics)), sample("v", normals(1.0, clinics))
    intercept = mean[0] + scale[0] * u
    slope = mean[1] + scale[1] * (rho * u + jnp.sqrt(1 - rho**2) * v)
    sample("y", dist.Bernoulli(logits=intercept[clinic] + slope[clinic] * x), obs=y)


def robust_regression(x, y):
    alpha = sample("alpha", dist.Normal(0.0, 10.0))
    beta = sample("beta", normals(5.0, x.shape[1]))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    nu = sample("nu", dist.Gamma(2.0, 0.1))
    sample("y", dist.StudentT(nu, alpha + x @ beta, sigma), obs=y)


def ordinal_regression(x, y):
    beta = sample("beta", normals(2.5, x.shape[1]))
    ordered = dist.TransformedDistribution(normals(2.0, 4), dist.transforms.OrderedTransform())
    sample("y", dist.OrderedLogistic(x @ beta, sample("cutpoints", ordered)), obs=y)


def dose_response(dose, y):
    baseline = sample("baseline", dist.Normal(0.0, 10.0))
    emax = sample("emax", dist.Normal(0.0, 20.0))
    ed50 = sample("ed50", dist.LogNormal(3.0, 1.0))
    hill = sample("hill", dist.LogNormal(0.0, 0.5))
    sigma = sample("sigma", dist.HalfNormal(5.0))
    mean = baseline + emax * jax.nn.sigmoid(hill * jnp.log(dose / ed50))
    sample("y", dist.Normal(mean, sigma), obs=y)


def weekly_cases(counts):
    start = sample("start", dist.Normal(2.0, 2.0))
    volatility = sample("volatility", dist.HalfNormal(0.5))
    log_rate = start + volatility * jnp.cumsum(sample("shocks", normals(1.0, len(counts))))
    sample("counts", dist.Poisson(jnp.exp(log_rate)), obs=counts)


def red_mites():
    counts = np.repeat(np.arange(8), [70, 38, 17, 10, 9, 3, 2, 1])
    r = sample("r", dist.Gamma(0.01, 0.01))
    p = sample("p", dist.Beta(0.01, 0.01))
    sample("mites", dist.NegativeBinomialProbs(r, p), obs=counts)


def network(x, y, units):
    first = sample("first", normals(1.0, x.shape[1] * units)).reshape(-1, units)
    second = sample("second", normals(1.0, units))
    sigma = sample("sigma", dist.HalfNormal(1.0))
    sample("y", dist.Normal(jnp.tanh(x @ first) @ second, sigma), obs=y)


PORTS = {
    **dict.fromkeys(["earnings", "mesquite", "elections"], regression),
    **dict.fromkeys(["sonar", "minibatched"], logistic),
    "kid_scores": partial(regression, sigma_prior=lambda: dist.HalfCauchy(2.5)),
    **{
        model.__name__: model
        for model in (
            eight_schools_centered,
            eight_schools_noncentered,
            autoregression,
            diamonds,
            correlated_regression,
            garch,
            gp_poisson,
            gaussian_mixture,
            radon,
            item_response,
            varying_slopes,
            robust_regression,
            ordinal_regression,
            dose_response,
            weekly_cases,
            red_mites,
            network,
        )
    },
}


def arrays(args):
    return [arg.cpu().numpy() if torch.is_tensor(arg) else arg for arg in args]


def port(name, args):
    """The model with its data bound, which lets XLA fold what depends on the data alone."""
    jnp.zeros(()).block_until_ready()  # Starting a GPU is timed for neither library.
    return partial(PORTS[name], *arrays(args))
