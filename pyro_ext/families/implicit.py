"""A family that can only be sampled: noise through a network that need not be invertible."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..flows import Affine, Layer
from ..flows.conditioner import Conditioner
from .base import Base
from .family import Family


class ImplicitFamily(Family):
    """A draw of ``base`` goes through ``blocks``, which see ``spare`` more noise, then ``head``."""

    def __init__(
        self, base: Base, spare: int, blocks: Iterable[nn.Module], head: Iterable[Layer]
    ) -> None:
        super().__init__(base, head)
        self.spare = spare
        self.blocks = nn.ModuleList(blocks).to(base.origin)

    def noise(self, count: int) -> Tensor:
        return torch.cat([self.base.sample(count), self.base.normal(count, self.spare)], -1)

    def core(self, noise: Tensor) -> Tensor:
        x, spare = noise.split([self.dim, self.spare], -1)
        spare = self.with_context(spare)
        for block in self.blocks:
            x = block(x, spare)
        return x

    def untrained(self, noise: Tensor) -> Tensor:
        return noise[..., : self.dim]


class Warp(nn.Module):
    """Scales and shifts each coordinate by amounts that depend on all of them, itself included."""

    def __init__(self, dim: int, spare: int, hidden_dim: int) -> None:
        super().__init__()
        self.net = Conditioner(dim + spare, 2 * dim, hidden_dim)

    def forward(self, x: Tensor, spare: Tensor) -> Tensor:
        return Affine().forward(x, self.net(torch.cat([x, spare], -1)))[0]


class GatedResidual(nn.Module):
    """Adds the output of any network, through gates that start shut."""

    def __init__(self, dim: int, network: nn.Module) -> None:
        super().__init__()
        self.network, self.gates = network, nn.Parameter(torch.zeros(dim))

    def forward(self, x: Tensor, spare: Tensor) -> Tensor:
        return x + self.gates * self.network(torch.cat([x, spare], -1))
