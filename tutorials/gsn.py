"""A VAE of small digits run as a Markov chain, before and after walkback and shaping.

The data come with scikit-learn. It all takes under a minute.
"""

import copy

import torch
from sklearn.datasets import load_digits
from torch import nn

from pyro_ext import VariationalGSN, VariationalTranscoder
from pyro_ext.models import BernoulliHead, NormalHead, plot_chains

torch.manual_seed(0)
images = torch.as_tensor(load_digits().data, dtype=torch.float32) / 16

vae = VariationalTranscoder(
    nn.Sequential(nn.Linear(64, 128), nn.ReLU(), NormalHead(128, 12)),
    nn.Sequential(nn.Linear(12, 128), nn.ReLU(), BernoulliHead(128, 64)),
)
# These digits have a twelfth of MNIST's pixels, so the weights are that much below the defaults.
KL_WEIGHT, SHAPING_WEIGHT = 8 / 12, 25 / 12
vae.fit(images, num_steps=3000, kl_weight=1 / 12)

chains = {}
for title, shaping_weight in {"VAE": None, "Walkback": 0.0, "Shaped": SHAPING_WEIGHT}.items():
    gsn = VariationalGSN(copy.deepcopy(vae), data_dim=64)
    if shaping_weight is not None:
        gsn.fit(images, num_steps=1000, kl_weight=KL_WEIGHT, shaping_weight=shaping_weight)
    states = gsn.sample_chain(images[:100], 1000, thin=40)
    # A good chain stays near the data, and also comes near all of them.
    distances = torch.cdist(states.flatten(0, 1), images)
    print(
        f"{title}: a state is {distances.amin(1).mean():.2f} from the nearest digit, "
        f"and a digit is {distances.amin(0).mean():.2f} from the nearest state"
    )
    chains[f"{title}, every 40 steps"] = states[:, :6]

plot_chains(chains, image_shape=(8, 8)).savefig("gsn.png", dpi=90)
print("Saved gsn.png")
