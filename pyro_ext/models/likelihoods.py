"""How a network's output, with its channels along the second dimension, explains a target."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

LIKELIHOODS = ("gaussian", "heteroscedastic", "categorical", "bernoulli")
# In standard deviations of the targets, so that no row can be explained infinitely well.
SMALLEST_NOISE = 1e-3
BERNOULLI_NODES, CATEGORICAL_PAIRS = 9, 16


def halves(output: Tensor) -> tuple[Tensor, Tensor]:
    """The first half of the channels as they are, and the second as scales."""
    if output.shape[1] % 2:
        raise ValueError(
            f"module must give a location and a scale for each target, but it has "
            f"{output.shape[1]} output(s). Double them."
        )
    loc, raw = output.chunk(2, 1)
    return loc, F.softplus(raw) + SMALLEST_NOISE


def lone_channel_dropped(tensor: Tensor) -> Tensor:
    return tensor.squeeze(1) if tensor.dim() > 1 else tensor


def class_log_probs(output: Tensor, is_binary: bool, logit_noise: bool) -> Tensor:
    """With the classes last. Under logit noise it is the log of the mean softmax.

    The noise takes fixed values, so that the likelihood is a plain function of the output.
    """
    loc, scale = halves(output) if logit_noise else (output, None)
    if is_binary:
        loc = lone_channel_dropped(loc)
        if scale is not None:
            nodes, log_weights = (x.to(loc) for x in _hermite())
            loc = loc[..., None] + lone_channel_dropped(scale)[..., None] * nodes
            return torch.stack(
                [(F.logsigmoid(x) + log_weights).logsumexp(-1) for x in (-loc, loc)], -1
            )
        return torch.stack([F.logsigmoid(-loc), F.logsigmoid(loc)], -1)
    if loc.shape[1] < 2:
        raise ValueError("module must give a logit for each class. With one, use 'bernoulli'.")
    loc = loc.movedim(1, -1)
    if scale is None:
        return loc.log_softmax(-1)
    noise = _mirrored(loc.shape[-1]).to(loc)
    logits = loc[..., None, :] + scale.movedim(1, -1)[..., None, :] * noise
    return logits.log_softmax(-1).logsumexp(-2) - np.log(len(noise))


@functools.cache
def _hermite() -> tuple[Tensor, Tensor]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(BERNOULLI_NODES)
    return torch.from_numpy(nodes), torch.from_numpy(np.log(weights / weights.sum()))


@functools.cache
def _mirrored(classes: int) -> Tensor:
    sobol = torch.quasirandom.SobolEngine(classes, scramble=True, seed=0)
    half = torch.special.ndtri(
        sobol.draw(CATEGORICAL_PAIRS, dtype=torch.float64).clamp(1e-6, 1 - 1e-6)
    )
    half = half / half.square().mean(0).sqrt()
    return torch.cat([half, -half])
