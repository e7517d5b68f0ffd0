"""A second device for machines that have none: meta tensors that carry real numbers.

Like CUDA, it refuses mixed devices and NumPy. It also notes each operator that would make the host
wait for a GPU, or that copies from the host. An index out of range ends its use, as it ends CUDA's.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

aten = torch.ops.aten
DEVICE = torch.device("meta")
COPIES = {aten.copy_.default, aten._to_copy.default, aten._foreach_copy_.default}
INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default}
INDEXING |= {aten._index_put_impl_.default}
WAITING = {aten.nonzero.default, aten._linalg_check_errors.default, aten.masked_select.default}
LITERALS = {torch.tensor, torch.as_tensor, torch.Tensor.new_tensor}


class DeviceAssertion(BaseException):
    """No handler can recover from it."""


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        remote = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        remote.held = held
        return remote

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("The pretend GPU is used after its block.")

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __repr__(self):
        return f"Remote({self.held})"


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, remote, local = kwargs or {}, {}, []

        def unwrap(x):
            if type(x) is Remote:
                remote[id(x.held)] = x
                return x.held
            if isinstance(x, torch.Tensor) and x.dim():
                local.append(x)
            return [unwrap(part) for part in x] if isinstance(x, list | tuple) else x

        def wrap(x):
            if isinstance(x, torch.Tensor):
                return remote[id(x)] if id(x) in remote and func._schema.is_mutable else Remote(x)
            return type(x)(map(wrap, x)) if isinstance(x, list | tuple) else x

        held, options = unwrap(args), {name: unwrap(x) for name, x in kwargs.items()}
        goal = kwargs.get("device")
        if not remote and goal != DEVICE:
            return func(*args, **kwargs)
        is_indexing, stays = func in INDEXING, goal in (None, DEVICE)
        may_mix = func in COPIES or (is_indexing and type(args[0]) is Remote)
        if local and remote and not may_mix:
            raise RuntimeError(f"{func} expected all tensors to be on the same device")
        is_masking = is_indexing and any(x is not None and x.dtype == torch.bool for x in args[1])
        is_read = func in WAITING or torch.Tag.data_dependent_output in func.tags
        if kwargs.get("non_blocking") and stays:  # An upload from pinned memory.
            may_mix = False
        if is_read or is_masking or (local and may_mix) or not stays:
            self.waits.append(func)
        try:
            result = func(*held, **options | ({"device": torch.device("cpu")} if goal else {}))
        except (IndexError, RuntimeError) as failure:
            if "out of bounds" in str(failure) or "index out of range" in str(failure):
                raise DeviceAssertion(func) from failure
            raise
        if torch.Tag.inplace_view in func.tags:
            return return_and_correct_aliasing(func, args, kwargs, args[0])
        return wrap(result) if stays and not (local and result is local[0]) else result


class Literals(TorchFunctionMode):
    """torch would drop their numbers on the way to the meta device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(
                torch.tensor(x, device="cpu", dtype=None if x else torch.long)
                if isinstance(x, list)
                else x
                for x in parts
            )
            args = (args[0], index, *args[2:])
        if func in LITERALS and not torch.is_tensor(args[-1]):
            is_new = func is torch.Tensor.new_tensor
            goal = kwargs.get("device") or (
                args[0].device if is_new else torch.get_default_device()
            )
            if torch.device(goal) == DEVICE:
                dtype = kwargs.get("dtype") or (args[0].dtype if is_new else None)
                with torch._C._DisableTorchDispatch():
                    literal = Remote(torch.tensor(args[-1], dtype=dtype, device="cpu"))
                return literal.requires_grad_() if kwargs.get("requires_grad") else literal
        return func(*args, **kwargs)


@contextmanager
def pretend_gpu():
    with Literals(), Operators() as operators:
        yield operators


class ImitatedGraph:
    """Like a CUDA graph, it reads and writes only the tensors that it saw while capturing."""

    def __init__(self, captured):
        self.captured = captured

    def replay(self):
        results = self.captured.function(*self.captured.inputs)
        torch._foreach_copy_(list(self.captured.outputs), list(results))


def imitate_capture(captured):
    captured.outputs = [x.clone() for x in captured.function(*captured.inputs)]
    return ImitatedGraph(captured)
