"""Gold-standard draws from long chains."""

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from .nuts import Chain, Sampler

SEEDS = range(1000, 1004)  # Far from those of the timed chains.
WARMUP, DRAWS, THINNING = 1000, 12_500, 5
LARGEST_R_HAT, FEWEST_EFFECTIVE = 1.005, 4000


def draw(model):
    """10,000 draws by site, and a line of diagnostics. Raises unless the chains are sound."""
    sampler = Sampler(model, WARMUP, dense_mass=True, target_accept=0.95)
    runs = [Chain(sampler, seed).take(DRAWS) for seed in SEEDS]
    sites, diverged = jax.tree.map(lambda *chains: np.stack(chains), *runs)
    sites = {
        name: chains[:, ::THINNING].reshape(len(SEEDS), DRAWS // THINNING, -1)
        for name, chains in sites.items()
    }
    table = np.concatenate(list(sites.values()), -1)
    r_hat, effective = split_gelman_rubin(table).max(), effective_sample_size(table).min()
    diagnostics = f"R-hat {r_hat:.4f}, effective size {effective:.0f}, {diverged.sum()} divergences"
    if not (r_hat < LARGEST_R_HAT and effective > FEWEST_EFFECTIVE) or diverged.any():
        raise RuntimeError(f"These chains are no reference: {diagnostics}")
    return {name: np.concatenate(chains) for name, chains in sites.items()}, diagnostics
