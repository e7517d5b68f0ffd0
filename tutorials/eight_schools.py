"""A first fit: the eight schools of Rubin (1981), in the centred form that defeats most guides.

Eight schools each tried a coaching programme, and reported its effect with a standard error. How
much do the true effects differ? As their spread ``tau`` shrinks, the effects are squeezed together
into a funnel. Nothing here is reparameterised or tuned for that.
"""

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch

import pyro_ext

effects = torch.tensor([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
errors = torch.tensor([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])


def model(y, sigma):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(y)):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


result = pyro_ext.fit(model, effects, errors, seed=0)
print(result.diagnose())
print(result.summary())
draws = result.sample(20_000)

# This model can be checked: with theta and mu integrated out, tau's posterior fits on a grid.
grid = torch.linspace(0.0, 40.0, 801)
covariance = 25 + torch.diag_embed(errors**2 + grid[:, None] ** 2)
likelihood = dist.MultivariateNormal(torch.zeros(8), covariance).log_prob(effects)
exact = (likelihood + dist.HalfCauchy(5.0).log_prob(grid)).exp()
exact /= torch.trapezoid(exact, grid)

figure, (spread, funnel, schools) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
spread.hist(draws["tau"], bins=torch.linspace(0, 40, 81), density=True, label="pyro_ext")
spread.plot(grid, exact, "k", label="exact")
spread.set(title="How much the schools differ", xlabel="tau", ylabel="density", xlim=(0, 20))
spread.legend()

funnel.scatter(draws["theta"][:4000, 0] - draws["mu"][:4000], draws["tau"][:4000].log(), s=2)
funnel.set(title="The funnel", xlabel="theta[0] - mu", ylabel="log tau", ylim=(-4, 4))

low, middle, high = draws["theta"].quantile(torch.tensor([0.05, 0.5, 0.95]), dim=0)
schools.errorbar(range(8), middle, [middle - low, high - middle], fmt="o", label="posterior, 90%")
schools.plot(effects, "kx", label="reported")
schools.set(title="Each school's effect", xlabel="school", ylabel="theta")
schools.legend()

figure.savefig("eight_schools.png", dpi=110)
print("Saved eight_schools.png")
