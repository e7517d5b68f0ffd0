"""A Gaussian field, seen blurred and with noise. Its posterior is Gaussian too."""

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F

COUPLING, RIDGE, NOISE = 4.0, 0.3, 0.15


def blur(field):
    taps = torch.tensor([1.0, 4.0, 6.0, 4.0, 1.0]) / 16
    return F.conv2d(field[None], torch.outer(taps, taps)[None, None], padding=2)[0]


def roughness(field):
    return field.diff(dim=0).square().sum() + field.diff(dim=1).square().sum()


def model(y):
    field = pyro.sample("field", dist.Normal(0.0, RIDGE**-0.5).expand(y.shape).to_event(2))
    pyro.factor("smooth", -0.5 * COUPLING * roughness(field))
    pyro.sample("y", dist.Normal(blur(field), NOISE).to_event(2), obs=y)


def deblurring(side):
    """The model, its arguments, and the posterior's mean and standard deviation at each pixel."""
    size, generator = side * side, torch.Generator().manual_seed(0)
    units = torch.eye(size).view(size, side, side)
    smoothing = torch.vmap(torch.func.grad(roughness))(units).view(size, size) / 2
    prior = (RIDGE * torch.eye(size) + COUPLING * smoothing).double()
    blurring = torch.vmap(blur)(units).view(size, size).mT.double()
    noise = torch.randn(2, size, generator=generator, dtype=torch.float64)
    y = blurring @ torch.linalg.cholesky(prior.inverse()) @ noise[0] + NOISE * noise[1]
    covariance = (prior + blurring.mT @ blurring / NOISE**2).inverse()
    y, mean, sd = (
        x.view(side, side).to(units)
        for x in (y, covariance @ blurring.mT @ y / NOISE**2, covariance.diagonal().sqrt())
    )
    return model, (y,), mean, sd
