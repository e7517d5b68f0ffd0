"""Adaptive contrast (Mescheder et al. 2017, https://arxiv.org/abs/1701.04722)."""

from torch import Tensor

from ..families.base import Base
from ..families.family import value_and_score
from .contrast import Contrast
from .critic import Network, classification_loss


class DensityRatio(Contrast):
    """A classifier tells standardised draws from the base's. Its logit is ``log q - log base``."""

    lag = 2e-3

    def critic_loss(
        self, base: Base, draws: Tensor, reference: Tensor, jitter: Tensor, network: Network
    ) -> Tensor:
        return classification_loss(network, draws, reference)

    def log_prob_and_score(self, base: Base, network: Network, x: Tensor) -> tuple[Tensor, Tensor]:
        logit, slope = value_and_score(lambda x: network(x).squeeze(-1), x)
        return base.log_prob(x) + logit, base.score(x) + slope
