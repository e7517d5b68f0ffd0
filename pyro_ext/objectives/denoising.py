"""The score from a denoiser (Huszar 2017, https://arxiv.org/abs/1702.08235)."""

import torch
from torch import Tensor

from ..families.base import Base
from .contrast import Contrast
from .critic import Critic, Network


class Denoising(Contrast):
    """``u(y) = y + sigma^2 (base.score(y) + network(y))`` learns to undo noise of scale ``sigma``.

    At its best, ``(u(y) - y) / sigma^2`` is the score of the noisy draws. A denoiser says nothing
    of the density itself, so the reported loss has the entropy of the moment-matched base.
    """

    lag = 2e-2

    def __init__(self, critic: Critic, steps: int, batch_size: int, sigma: float) -> None:
        super().__init__(critic, steps, batch_size)
        self.sigma = sigma

    def critic_loss(
        self, base: Base, draws: Tensor, reference: Tensor, jitter: Tensor, network: Network
    ) -> Tensor:
        """Half of ``|u(y) - x|^2 / sigma^4``, less a constant and most of its noise.

        Mirrored jitter cancels the noise that grows as ``sigma`` shrinks. The same cross term at
        the base's draws, whose score is known, cancels most of the rest.
        """
        jitter = torch.stack([jitter, -jitter])
        noisy = torch.stack([draws, reference])[:, None] + self.sigma * jitter
        corrections = network(noisy)
        cross, known = corrections * (base.score(noisy) + jitter / self.sigma)
        return (0.5 * corrections[0] ** 2 + cross - known).sum(-1).mean()

    def log_prob_and_score(self, base: Base, network: Network, x: Tensor) -> tuple[Tensor, Tensor]:
        return base.log_prob(x), base.score(x) + network(x)
