"""Sharing one fit among the ranks of a ``torch.distributed`` job.

Every rank runs the whole algorithm on the same random numbers, and so takes the same decisions.
Only the costly sums are divided, and each rank gets their totals.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

_size: ContextVar[int] = ContextVar("ranks", default=1)


def size() -> int:
    """How many ranks share the work at hand."""
    return _size.get()


def own() -> int:
    return distributed.get_rank() if size() > 1 else 0


@contextmanager
def together(wanted: bool = True) -> Iterator[None]:
    """Share the work of a block, if that is ``wanted`` and this process is one of a job's."""
    is_job = wanted and distributed.is_available()
    if is_job and distributed.is_torchelastic_launched() and not distributed.is_initialized():
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        has_own_card = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
        # NCCL refuses ranks that share a card.
        distributed.init_process_group("cpu:gloo,cuda:nccl" if has_own_card else "gloo")
    token = _size.set(
        distributed.get_world_size() if is_job and distributed.is_initialized() else 1
    )
    try:
        yield
    finally:
        _size.reset(token)


def alone() -> Any:
    return together(False)


def totals(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The sum of each over the ranks, in one exchange that a trace can record."""
    flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    group = distributed.group.WORLD.group_name  # type: ignore[union-attr]
    exchange = torch.ops._c10d_functional
    pieces = exchange.wait_tensor(exchange.all_reduce(flat, "sum", group))
    pieces = pieces.split_with_sizes([tensor.numel() for tensor in tensors])
    return [
        piece.view(like.shape).to(like.dtype) for piece, like in zip(pieces, tensors, strict=True)
    ]


def agreed[T](value: T) -> T:
    """The first rank's value."""
    box = [value]
    if size() > 1:
        distributed.broadcast_object_list(box)
    return box[0]


@torch.no_grad()
def copy_from_first(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors if size() > 1 else ():
        distributed.broadcast(
            shared := tensor.detach().clone(memory_format=torch.contiguous_format), 0
        )
        tensor.copy_(shared)


def are_alike(value: Any) -> bool:
    """Whether every rank has an equal one."""
    found = [value] * size()
    if size() > 1:
        distributed.all_gather_object(found, value)
    return all(other == found[0] for other in found)


def by_rows(function: Callable[[Tensor], Sequence[Tensor]], rows: Tensor) -> list[Tensor]:
    """``function`` of all rows, without gradients. Each rank works out some."""
    if not 1 < size() <= len(rows):
        with alone():
            return list(function(rows))
    share = _share(len(rows))
    with alone():
        parts = function(rows[share])
    return totals([_among(part, share, len(rows)) for part in parts])


def log_density_by_rows(
    function: Callable[[Tensor], Tensor], points: Tensor, leaves: Sequence[Tensor]
) -> Tensor:
    """The same for one number a row, with gradients in the points and in ``leaves``."""
    if not 1 < size() <= len(points):
        return function(points)
    return _SharedDensity.apply(function, points, *leaves)


class _SharedDensity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Any, points: Tensor, *leaves: Tensor) -> Tensor:
        ctx.share, ctx.count = _share(len(points)), len(points)
        ctx.sources = [points.detach()[ctx.share].requires_grad_(), *leaves]
        with torch.enable_grad(), alone():
            try:
                ctx.values = function(ctx.sources[0])
            except torch.linalg.LinAlgError:  # The others must hear of it, and skip the step too.
                ctx.values = ctx.sources[0][:, 0] * torch.nan
        return totals([_among(ctx.values.detach(), ctx.share, ctx.count)])[0]

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            total = (ctx.values * weights.detach()[ctx.share]).sum()
        slope, *rest = torch.autograd.grad(
            total, ctx.sources, retain_graph=True, materialize_grads=True
        )
        return None, *totals([_among(slope, ctx.share, ctx.count), *rest])


def _share(count: int) -> slice:
    return slice(count * own() // size(), count * (own() + 1) // size())


def _among(part: Tensor, share: slice, count: int) -> Tensor:
    """With zeros for the other ranks' rows."""
    before, after = (part.new_zeros(n, *part.shape[1:]) for n in (share.start, count - share.stop))
    return torch.cat([before, part, after])
