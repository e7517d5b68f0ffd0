"""The search for the quickest settings with which NUTS solves a case on most seeds."""

import math
import statistics
import time

from ...cases.posteriors import SOLVED, score
from .nuts import Chain, Sampler

DRAWS = (250, 500, 750, 1000, 1500, 2000, 3000, 4000, 6000, 10_000, 20_000)
WARMUPS = (250, 500, 1000)
TARGET_ACCEPTS = (0.8, 0.95, 0.99)
WARMUP_PER_DENSE_DIM = 4
NEGLIGIBLE_SECONDS = 0.15  # Beside the seconds of compiling, which no setting changes.


def quickest(model, reference, seeds):
    """The seconds of sampling and the settings, or inf and None if none solves the case."""
    dim = sum(draws.shape[1] for draws in reference.values())
    least, best = math.inf, None
    for target_accept in TARGET_ACCEPTS:
        for dense_mass in (True, False):
            previous = math.inf
            for warmup in WARMUPS:
                if least < NEGLIGIBLE_SECONDS or (
                    dense_mass and warmup < WARMUP_PER_DENSE_DIM * dim
                ):
                    continue
                settings = {
                    "warmup": warmup,
                    "dense_mass": dense_mass,
                    "target_accept": target_accept,
                }
                seconds, draws = _climb(Sampler(model, **settings), reference, seeds, least)
                if seconds < least:
                    least, best = seconds, {**settings, "draws": draws}
                if seconds > previous:
                    break
                previous = seconds
        if best and best["draws"] < DRAWS[-2]:  # Smaller steps help only a chain that struggles.
            break
    return least, best


def _climb(sampler, reference, seeds, budget):
    """The seconds and the first rung of ``DRAWS`` that solves, or inf once past the budget."""
    Chain(sampler, 0).advance()  # Compiles.
    chains = {seed: Chain(sampler, seed) for seed in seeds}
    spent, majority = dict.fromkeys(seeds, 0.0), len(seeds) // 2 + 1
    for draws in DRAWS:
        solved, missed = [], 0
        for seed, chain in chains.items():
            while len(chain) < draws:
                start = time.perf_counter()
                chain.advance()
                spent[seed] += time.perf_counter() - start
                if spent[seed] > budget:
                    return math.inf, None
            if score(chain.take(draws)[0], reference) <= SOLVED:
                solved.append(spent[seed])
            else:
                missed += 1
            if len(solved) == majority:
                return statistics.median(solved), draws
            if missed > len(seeds) - majority:
                break
    return math.inf, None
