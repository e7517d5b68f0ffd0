"""Turning a tensor function into a graph or native code, checked against the function itself."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from .program import seeded
from .rewrites import simplify

TensorFunction = Callable[..., Sequence[Tensor]]

# Below this many elements a thread, starting the threads costs more than they save.
SMALLEST_PARALLEL_LOOP = 2**15


class MismatchError(RuntimeError):
    """A faster version of a function does not give the function's results."""


def trace(function: TensorFunction, inputs: Sequence[Tensor]) -> GraphModule:
    """Record ``function``, backward passes included. Tensors that are not inputs become constants.

    An input may also be reached through a closure, as a model reaches its parameters.
    """
    module = make_fx(function)(*inputs)
    simplify(module)
    return module


def compile_graph(module: GraphModule, inputs: Sequence[Tensor]) -> TensorFunction:
    """Compile with Inductor, which on the CPU needs a C++ compiler."""
    from torch._inductor import compile as inductor  # Slow to import, and seldom needed.

    for node in module.graph.nodes:
        node.meta.clear()  # Inductor refuses the fake tensors of another tracing context.
    options = {
        "cpp_wrapper": inputs[0].device.type == "cpu",
        "cpp.min_chunk_size": SMALLEST_PARALLEL_LOOP,
        "fallback_random": True,
    }
    # Its warnings concern torch's own deprecated parts and fallbacks, on which users cannot act.
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return inductor(module, [tensor.detach() for tensor in inputs], options)
    finally:
        logging.disable(level)


def verify(candidate: TensorFunction, function: TensorFunction, inputs: Sequence[Tensor]) -> None:
    """Raise unless both give the same results. Use inputs that the trace has not seen."""
    with seeded(0):
        expected = function(*inputs)
    with seeded(0), torch.no_grad():
        actual = candidate(*inputs)
    for wanted, got in zip(expected, actual, strict=True):
        wanted, got = (tensor.detach().nan_to_num(0.0, 0.0, 0.0) for tensor in (wanted, got))
        if (got - wanted).norm() > torch.finfo(wanted.dtype).eps ** 0.3 * (wanted.norm() + 1e-2):
            raise MismatchError("its results differ from the model's at fresh points")
