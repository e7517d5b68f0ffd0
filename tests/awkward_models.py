"""Models of the kinds that trip autoguides up, each with an exact answer, as in exact_models.py."""

import math
from functools import partial

import exact_models
import pyro
import pyro.distributions as dist
import torch
from exact_models import SEEN, Y_NAN, Y

TRUTH = {}
truth = partial(exact_models.truth, TRUTH)


def on_grid(log_density, low, high):
    """The mean and sd of a density of one variable, by quadrature."""
    x = torch.linspace(low, high, 200_001, dtype=torch.float64)
    weights = log_density(x).softmax(0)
    mean = weights @ x
    return float(mean), float((weights @ (x - mean) ** 2).sqrt())


@truth(z=on_grid(lambda z: -z * z / 2 - 4 * (z - 6) ** 2 + 8 * (z - 5).clamp(min=0), -9, 12))
def branch_far_from_the_start():
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    pyro.factor("pull", -4 * (z - 6) ** 2 + (8 * (z - 5) if z > 5 else 0.0))


@truth(z=on_grid(lambda z: -z * z / 2 - 2.0 * (z < 0.3), -9, 9))
def branch_with_a_jump():
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(0.0 if z > 0.3 else 2.0, 1.0), obs=torch.tensor(0.0))


TIMES = torch.arange(10.0)
LEVELS = torch.tensor([0.1, -0.3, 0.2, 0.6, 0.4, 0.5, 1.2, 0.8, 1.1, 0.9])


@truth(change=on_grid(lambda c: -2 * ((LEVELS - (c[:, None] < TIMES).double()) ** 2).sum(1), 0, 9))
def change_point():
    change = pyro.sample("change", dist.Uniform(0.0, 9.0))
    with pyro.plate("times", 10):
        pyro.sample("y", dist.Normal(torch.where(change < TIMES, 1.0, 0.0), 0.5), obs=LEVELS)


@truth(top=on_grid(lambda top: -4 * top.log() - top / 3, 4, 80))
def data_bound_the_latent():
    top = pyro.sample("top", dist.Exponential(1 / 3))
    with pyro.plate("rows", 4):
        pyro.sample("y", dist.Uniform(0.0, top), obs=Y)


@truth(z=([0.7979, 0.0], [0.6028, 1.0]))
def ruled_out_by_a_factor():
    z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    pyro.factor("wall", torch.where(z[..., 0] > 0, 0.0, -math.inf))


@truth(a=(1.0, 0.7071), b=(-1.0, 0.7071))
def writes_in_place():
    means = torch.zeros(2)
    means[0] = pyro.sample("a", dist.Normal(0.0, 1.0))
    means[1] += pyro.sample("b", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(means, 1.0).to_event(1), obs=torch.tensor([2.0, -2.0]))


@truth(z=(0.8, 0.4472))
def writes_into_a_latent():
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    z *= 2
    pyro.sample("y", dist.Normal(z, 1.0), obs=torch.tensor(2.0))


BUFFER = torch.zeros(2)


@truth(z=(1.3333, 0.5774))
def writes_into_a_global():
    BUFFER.detach_()[:] = pyro.sample("z", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(BUFFER, 1.0).to_event(1), obs=torch.full((2,), 2.0))


@truth(mu=(1.3333, 0.5774), z_0=(0.9167, 0.7638), z_3=(2.6667, 0.7638))
def sequential_plate():
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    for row in pyro.plate("rows", 4, subsample_size=2):
        z = pyro.sample(f"z_{row}", dist.Normal(mu, 1.0))
        pyro.sample(f"y_{row}", dist.Normal(z, 1.0), obs=Y[row])


@truth(rate=(4 / 7, 2 / 7))
def masked_nan_with_a_positive_support():
    rate = pyro.sample("rate", dist.Exponential(1.0))
    pyro.sample("y", dist.Exponential(rate).expand([4]).mask(SEEN).to_event(1), obs=Y_NAN)


@truth(mu=(1.5, 0.5), y=([0.5, 1.5, 1.5, 4.0], [0.0, 0.0, 1.118, 0.0]))
def obs_mask_over_nan():
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 4):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=Y_NAN, obs_mask=SEEN)


@truth(
    z=on_grid(
        lambda z: (0.1 * (-50 * z * z).exp() + (-z * z / 8).exp() / 200).log() - (z - 1) ** 2 / 2,
        -9,
        9,
    )
)
def spike_and_slab():
    parts = dist.Normal(0.0, torch.tensor([0.1, 2.0]))
    z = pyro.sample("z", dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), parts))
    pyro.sample("y", dist.Normal(z, 1.0), obs=torch.tensor(1.0))


@truth(
    angle=on_grid(lambda a: 4 * (a - 3).cos(), -math.pi, math.pi),
    turned=on_grid(lambda a: 4 * a.cos(), -math.pi, math.pi),
)
def angle_across_the_seam():
    angle = pyro.sample("angle", dist.VonMises(0.0, 1e-3))
    pyro.sample("y", dist.VonMises(angle, 4.0), obs=torch.tensor(3.0))
    pyro.deterministic("turned", (angle - 3 + math.pi) % (2 * math.pi) - math.pi)


@truth(z=(1e5 + 1, 0.7071))
def far_from_zero():
    z = pyro.sample("z", dist.Normal(1e5, 1.0))
    pyro.sample("y", dist.Normal(z, 1.0), obs=torch.tensor(1e5 + 2))


@truth(z=(3e4, 0.5))
def far_from_a_vague_prior():
    z = pyro.sample("z", dist.Normal(0.0, 1e6))
    pyro.sample("y", dist.Normal(z, 0.5), obs=torch.tensor(3e4))


@truth(rate=(2e-12, 1e-12), z=(1e11, 0.7071e11))
def extreme_scales():
    pyro.sample("rate", dist.Gamma(4.0, 2e12))
    z = pyro.sample("z", dist.Normal(0.0, 1e11))
    pyro.sample("y", dist.Normal(z, 1e11), obs=torch.tensor(2e11))


@truth(angle=(0.0, math.pi / 12**0.5), beyond=(0.0635, 0.2438))
def cauchy():
    z = pyro.sample("z", dist.Cauchy(0.0, 1.0))
    pyro.deterministic("angle", z.atan())
    pyro.deterministic("beyond", (z.abs() > 10).to(z))


@truth(z=(0.0, (5 / 3) ** 0.5))
def student():
    pyro.sample("z", dist.StudentT(5.0))


CENTRES = torch.tensor([[-8.0, 0.0], [0.0, 9.0], [7.0, -3.0]])


@truth(nearest=([0.7, 0.2, 0.1], [0.4583, 0.4, 0.3]))
def three_unequal_modes():
    parts = dist.Normal(CENTRES, torch.tensor([[0.2], [1.0], [0.5]])).to_event(1)
    z = pyro.sample("z", dist.MixtureSameFamily(dist.Categorical(torch.tensor([7.0, 2, 1])), parts))
    pyro.deterministic("nearest", ((z - CENTRES).norm(dim=-1) < 5).to(z))


@truth(z=on_grid(lambda z: -((z - 0.1) ** 2) / 2 - 50 * (z * z - 9) ** 2, -9, 9))
def sign_ambiguity():
    z = pyro.sample("z", dist.Normal(0.1, 1.0))
    pyro.sample("y", dist.Normal(z * z, 0.1), obs=torch.tensor(9.0))
