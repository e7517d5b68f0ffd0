"""Moving data to an accelerator, and probing a model there without harm."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

Device = torch.device | str | int
INDEX_ARGUMENTS = {"index", "indices", "target"}


def resolved(device: Device) -> torch.device:
    """With its index, so that it equals the ``device`` of a tensor there."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as failure:
        raise ValueError(f"device={device!r} cannot be used here: {failure}") from failure


def moved[T](tree: T, device: torch.device, pin: bool = False) -> T:
    """With each tensor on ``device``. From pinned memory the host need not wait for the copy."""

    def move(tensor: Tensor) -> Tensor:
        if pin and tensor.is_cpu and device.type == "cuda":
            tensor = tensor.contiguous().pin_memory()
        return tensor.to(device, non_blocking=pin and tensor.is_cpu)

    return tree_map_only(Tensor, move, tree)


def checked_indices(device: torch.device) -> AbstractContextManager[Any]:
    """Within this, an index out of range raises as it does on the CPU.

    A GPU would assert in its kernel, and every later call in the process would fail.
    """
    return nullcontext() if device.type == "cpu" else _Rehearsal()


class Operators(TorchDispatchMode):
    """A mode that sees each operator, and is quick to enter for the first time."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it begins by importing it, which takes a second.


class _Rehearsal(Operators):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        indices = [
            part
            for argument, value in zip(func._schema.arguments, args, strict=False)
            if argument.name in INDEX_ARGUMENTS
            for part in (value if isinstance(value, list | tuple) else [value])
        ]
        if any(torch.is_tensor(x) and not x.is_floating_point() for x in indices):
            blanks, options = tree_map_only(Tensor, _on_the_host, (args, kwargs or {}))
            func(*blanks, **options)
        return func(*args, **kwargs or {})


def _on_the_host(tensor: Tensor) -> Tensor:
    """Only indices need their values."""
    if tensor.is_floating_point():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return tensor.to("cpu", copy=True)
