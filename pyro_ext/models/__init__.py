"""Encoder-decoder models, and small networks to build them from."""

from .free_energy import FreeEnergy
from .gsn import VariationalGSN
from .heads import BernoulliHead, CategoricalHead, NormalHead
from .pictures import plot_chains
from .sequences import SequenceDecoder, SequenceEncoder, TokenSequence
from .transcoder import VariationalTranscoder
from .vocabulary import Vocabulary

__all__ = [
    "BernoulliHead",
    "CategoricalHead",
    "FreeEnergy",
    "NormalHead",
    "SequenceDecoder",
    "SequenceEncoder",
    "TokenSequence",
    "VariationalGSN",
    "VariationalTranscoder",
    "Vocabulary",
    "plot_chains",
]
