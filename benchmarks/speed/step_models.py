"""Models to time steps on. They broadcast, so that Pyro's ELBO can vectorise its particles."""

import pyro
import pyro.distributions as dist
import torch

from ..cases import densities, posteriors
from ..minibatch import logistic_data
from ..step import EFFECTS, ERRORS, eight_schools

# Large enough that fit takes batches of this size too, and does not raise it.
ROWS, BATCH = 100_000, 2048
UNITS = 16


def _normals(size):
    return dist.Normal(0.0, 1.0).expand([size]).to_event(1)


def _outside_plate(vector):
    """Pyro's particles come with a dimension of size one for the plate of rows."""
    return vector.reshape(*vector.shape[:-2], -1)


def mesquite(x, y):
    beta = pyro.sample("beta", posteriors.flat(x.shape[1]))
    sigma = pyro.sample("sigma", posteriors.flat_positive())
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(_outside_plate(beta) @ x.T, sigma), obs=y)


def diamonds(x, y):
    b = pyro.sample("b", _normals(x.shape[1]))
    intercept = pyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = pyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0)))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(intercept + _outside_plate(b) @ x.T, sigma), obs=y)


def minibatched(x, y):
    w = pyro.sample("w", _normals(x.shape[1]))
    with pyro.plate("rows", len(y), subsample_size=BATCH) as rows:
        pyro.sample("y", dist.Bernoulli(logits=_outside_plate(w) @ x[rows].T), obs=y[rows])


def network(x, y, units):
    first = _outside_plate(pyro.sample("first", _normals(x.shape[1] * units)))
    second = _outside_plate(pyro.sample("second", _normals(units)))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    hidden = (x @ first.unflatten(-1, (-1, units))).tanh()
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal((hidden @ second[..., None]).squeeze(-1), sigma), obs=y)


def _network_data(_):
    x = torch.randn(256, 4)
    return x, (x[:, 0] * x[:, 1]).sin() + x[:, 2] + 0.3 * torch.randn(len(x)), UNITS


# Each model, and its arguments as a function of the data folder.
SMALL = {
    "eight_schools_centered": (
        eight_schools,
        lambda _: (torch.tensor(EFFECTS), torch.tensor(ERRORS)),
    ),
    "red_mites": (densities.red_mites, lambda _: ()),
    "mesquite": (mesquite, lambda data: posteriors.load("mesquite", data).args),
}
MODELS = {
    **SMALL,
    "diamonds": (diamonds, lambda data: posteriors.load("diamonds", data).args),
    "minibatched": (minibatched, lambda _: logistic_data(ROWS)),
    "network": (network, _network_data),
}


def load(name, data):
    model, arguments = MODELS[name]
    pyro.set_rng_seed(0)
    return model, arguments(data)
