"""A Bayesian network on a curve with a gap and growing noise, and then on real data."""

import torch
from sklearn.datasets import load_diabetes
from torch import nn

import pyro_ext
from pyro_ext.models import plot_bands

torch.manual_seed(0)
x = torch.cat([-3 + 2 * torch.rand(150, 1), 1 + 2 * torch.rand(150, 1)])
y = x[:, 0].sin() + (0.05 + 0.06 * (x[:, 0] + 3)) * torch.randn(300)

# The module has two outputs: the mean, and the noise.
module = nn.Sequential(nn.Linear(1, 50), nn.ReLU(), nn.Linear(50, 2))
network = pyro_ext.BayesianNetwork(module, "heteroscedastic")
network.fit(x, y)
grid = torch.linspace(-5, 5, 201)[:, None]
found = network.predict(grid)
for row in (10, 60, 100, 140):
    noise, ignorance = found.aleatoric[row].sqrt(), found.epistemic[row].sqrt()
    print(f"x = {grid[row, 0]:4.1f}: aleatoric sd {noise:.2f}, epistemic sd {ignorance:.2f}")
plot_bands(grid, found, (x, y)).savefig("regression.png")
print("Saved regression.png")

# Inputs and targets may be in any units. Here a flow then fits the last layer's posterior.
x, y = (torch.tensor(part).float() for part in load_diabetes(return_X_y=True, scaled=False))
module = nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 1))
for weights, guide in (("all", None), ("last", pyro_ext.AutoFlow)):
    network = pyro_ext.BayesianNetwork(module, "gaussian", weights=weights)
    network.fit(x[:350], y[:350], guide=guide, num_steps=3000 if guide is None else 200)
    print(weights, network.evaluate(x[350:], y[350:]))
