"""Large data: a regression in minibatches, a latent for each row, and a VAE on 8x8 digits."""

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

import pyro_ext

pyro.set_rng_seed(0)


# 1. A plate with a subsample_size is all that minibatches need.
def regression(x, y):
    w = pyro.sample("w", dist.Normal(torch.zeros(3), 1.0).to_event(1))
    with pyro.plate("rows", len(x), subsample_size=500) as rows:
        pyro.sample("y", dist.Bernoulli(logits=x[rows] @ w), obs=y[rows])


x = torch.randn(200_000, 3)
y = dist.Bernoulli(logits=x @ torch.tensor([1.0, -0.5, 0.0])).sample()
result = pyro_ext.fit(regression, x, y)
print(result.stop_reason, result.summary(), sep="\n")


# 2. Each row may have latents of its own. They are integrated out, and drawn when you ask.
def overdispersed(counts):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfNormal(2.0))
    with pyro.plate("rows", len(counts), subsample_size=500) as rows:
        log_rate = pyro.sample("log_rate", dist.Normal(mu, tau))
        pyro.sample("counts", dist.Poisson(log_rate.exp()), obs=counts[rows])


counts = dist.Poisson((1.0 + 0.5 * torch.randn(10_000)).exp()).sample()
result = pyro_ext.fit(overdispersed, counts)
print(result.stop_reason, result.summary(), sep="\n")
rates = result.sample(200, sites="log_rate")["log_rate"].exp()
print("counts", counts[:5].tolist(), "have mean rates", rates[:, :5].mean(0).numpy().round(1))


# 3. With a decoder network, an encoder gives each row its posterior, new rows included.
class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Sequential(nn.Linear(4, 64), nn.SiLU(), nn.Linear(64, 64))

    def forward(self, images):
        pyro.module("decoder", self.decoder)
        with pyro.plate("images", len(images)):
            z = pyro.sample("z", dist.Normal(torch.zeros(4), 1.0).to_event(1))
            logits = self.decoder(z)
            pyro.deterministic("ink", logits.sigmoid(), event_dim=1)
            pyro.sample("pixels", dist.Bernoulli(logits=logits).to_event(1), obs=images)


digits = load_digits()
order = torch.randperm(len(digits.data))
images = (torch.tensor(digits.data) > 7).float()[order]
train, held_out = images[:1400], images[1400:]
for family in ("diagonal", "semi_implicit", "realnvp"):
    pyro.clear_param_store()
    vae = VAE()
    result = pyro_ext.fit(
        vae,
        batches=DataLoader(train, batch_size=128, shuffle=True),
        guide=pyro_ext.AutoAmortized(vae, family, hidden_dim=64),
    )
    print(
        f"{family}: held-out log-likelihood at least {result.log_likelihood(held_out).mean():.2f}"
    )

inferred = result.infer(100, held_out[:12])["ink"]
rows = {
    "held out": held_out[:12],
    "posterior mean": inferred.mean(0),
    "from the prior": result.predict(1, held_out[:12], sites="ink")["ink"][0],
}
figure, axes = plt.subplots(3, 1, figsize=(9, 3.4), layout="constrained")
for axis, (title, row) in zip(axes, rows.items(), strict=True):
    padded = nn.functional.pad(row.view(-1, 8, 8), (1, 1))
    axis.imshow(torch.cat(list(padded), 1), cmap="gray_r", vmin=0, vmax=1)
    axis.set_title(title, loc="left", fontsize=10)
    axis.axis("off")
figure.savefig("amortized.png")
print("Saved amortized.png")
