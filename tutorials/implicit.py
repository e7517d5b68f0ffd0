"""The five losses for guides with no density, each beside a truth that a grid gives.

The last row has models that can only be sampled. It all takes some minutes.
"""

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch

import pyro_ext

LOSSES = {
    "density ratio": pyro_ext.DensityRatioELBO,
    "denoising": pyro_ext.DenoisingELBO,
    "SIVI": pyro_ext.SemiImplicitELBO,
    "UIVI": pyro_ext.UnbiasedImplicitELBO,
    "VCD": pyro_ext.VariationalContrastiveDivergence,
}


def flat_pair():
    return pyro.sample("z", dist.Normal(0.0, 1.0).expand([2]).to_event(1).mask(False))


def correlated(z, variance, covariance):
    matrix = torch.tensor([[variance, covariance], [covariance, variance]])
    return dist.MultivariateNormal(torch.zeros(2), matrix).log_prob(z)


def banana():
    a, b = flat_pair()
    pyro.factor("banana", correlated(torch.stack([a, b + a * a + 1]), 1.0, 0.9))


def cross():
    z = flat_pair()
    pyro.factor("cross", torch.logaddexp(correlated(z, 2.0, 1.8), correlated(z, 2.0, -1.8)))


def two_modes():
    z, shift = flat_pair(), torch.tensor([2.0, 0.0])
    left, right = correlated(z + shift, 1.0, 0.0), correlated(z - shift, 1.0, 0.0)
    pyro.factor("modes", torch.logaddexp(left, right))


def red_mites():
    """Bliss and Fisher's (1953) counts of mites on 150 apple leaves."""
    counts = torch.arange(8.0).repeat_interleave(torch.tensor([70, 38, 17, 10, 9, 3, 2, 1]))
    r = pyro.sample("r", dist.Gamma(0.01, 0.01))
    p = pyro.sample("p", dist.Beta(0.01, 0.01))
    with pyro.plate("leaves", len(counts)):
        pyro.sample("mites", dist.NegativeBinomial(r, p), obs=counts)


def waiting_time(z):
    return 3 + z.clamp(min=0).pow(3).sum()


def explaining_away():
    """Huszar's (2017) toy: either of two causes can explain a long wait."""
    z = pyro.sample("z", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
    pyro.sample("x", dist.Exponential(1 / waiting_time(z)), obs=torch.tensor(50.0))


def with_a_sampled_prior():
    z = pyro_ext.implicit_sample("z", 2 * torch.randn(2), event_dim=1)
    pyro.sample("x", dist.Exponential(1 / waiting_time(z)), obs=torch.tensor(50.0))


def as_a_simulator():
    z = pyro_ext.implicit_sample("z", 2 * torch.randn(2), event_dim=1)
    pyro_ext.implicit_sample("x", -waiting_time(z) * torch.rand(()).log(), obs=torch.tensor(50.0))


def draw_panel(axes, model, loss, truth, limits):
    """A histogram of the draws, under the contours that hold 50% and 95% of the true mass."""
    result = pyro_ext.fit(model, loss=loss, seed=0, progress=False)
    print(f"{model.__name__}, {type(loss).__name__}: {result.stop_reason}")
    draws = result.sample(20_000)
    points = draws["z"] if "z" in draws else torch.stack([draws["r"], draws["p"]], 1)
    axes.hist2d(*points.numpy().T, bins=70, range=limits, cmap="Blues", norm="symlog")

    def log_density(point):
        values = {"z": point, "r": point[0], "p": point[1]}
        trace = pyro.poutine.trace(pyro.condition(truth, values)).get_trace()
        sites = [site for site in trace.nodes.values() if site["type"] == "sample"]
        return sum(site["fn"].log_prob(site["value"]).sum() for site in sites)

    grid = torch.cartesian_prod(*(torch.linspace(*span, 150) for span in limits))
    with pyro.validation_enabled(False):
        mass = torch.vmap(log_density)(grid).softmax(0)
    ranked = mass.sort().values
    levels = ranked[torch.searchsorted(ranked.cumsum(0), torch.tensor([0.05, 0.5]))]
    axes.contour(*grid.mT.view(2, 150, 150), mass.view(150, 150), levels, colors="orangered")


TOY_LIMITS = [(-6, 7), (-6, 7)]
ROWS = {
    banana: [(-3.5, 3.5), (-11, 2)],
    cross: [(-5, 5), (-5, 5)],
    two_modes: [(-6, 6), (-4, 4)],
    red_mites: [(0.3, 2.8), (0.25, 0.78)],
    explaining_away: TOY_LIMITS,
}
figure, panels = plt.subplots(6, 5, figsize=(13, 15), layout="constrained")
for row, (model, limits) in zip(panels, ROWS.items(), strict=False):
    row[0].set_ylabel(model.__name__.replace("_", " "))
    for axes, (name, loss) in zip(row, LOSSES.items(), strict=True):
        draw_panel(axes, model, loss(), model, limits)
        axes.set_title(name)

simulated = {"prior": with_a_sampled_prior, "joint": as_a_simulator}
for axes, (contrast, model) in zip(panels[-1], simulated.items(), strict=False):
    loss = pyro_ext.DensityRatioELBO(contrast=contrast)
    draw_panel(axes, model, loss, explaining_away, TOY_LIMITS)
    axes.set_title(f"{contrast} contrast")
panels[-1, 0].set_ylabel("explaining away, simulated")
for axes in panels[-1, 2:]:
    axes.remove()

figure.suptitle("Draws in blue; the true 50% and 95% regions in red")
figure.savefig("implicit.png", dpi=90)
print("Saved implicit.png")
