"""Small tools for tensors that every part of the package may use."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# torch's own forms of the next two import SymPy on first use, which takes as long as a small fit.


def broadcast_shapes(*shapes: Sequence[int]) -> torch.Size:
    return torch.Size(np.broadcast_shapes(*shapes))


def pull_back(total: Tensor, source: Tensor) -> Tensor:
    """The gradient of the sum of ``total``. The graph is kept."""
    return torch.autograd.grad(total.sum(), source, retain_graph=True, materialize_grads=True)[0]


def are_equal(a: Tensor, b: Tensor) -> bool:
    """On whatever devices, and with NaN equal to itself."""
    if a.shape != b.shape:
        return False
    a, b = (x if x.layout == torch.strided else x.to_dense() for x in (a, b.to(a.device)))
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def is_plain() -> bool:
    """Whether tensors are what they seem, and not slices under ``vmap``."""
    return not torch._C._are_functorch_transforms_active()


def is_recording() -> bool:
    """Whether operators are being traced into a graph."""
    return any(hasattr(mode, "graph") for mode in _get_current_dispatch_mode_stack())
