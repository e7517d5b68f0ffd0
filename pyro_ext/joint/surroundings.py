"""What a model can read besides its arguments, so that a trace of it can tell when it is stale."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

MOST_OBJECTS, MOST_ITEMS = 300, 32
PLAIN = (bool, int, float, complex, str, bytes, type(None))
LIBRARIES = {"torch", "pyro", "pyro_ext", "numpy", *sys.stdlib_module_names} - {"__main__"}
MODULE_PLUMBING = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules"}


class Surroundings:
    """The nearest closures, globals and attributes: numbers by value, and all else by identity."""

    def __init__(self, *roots: Any) -> None:
        self.objects: list[Any] = []  # Kept, so that no other object can get the same identity.
        self.marks: list[Any] = []
        queue, seen = deque(roots), set[int]()
        while queue and len(seen) < MOST_OBJECTS:
            thing = queue.popleft()
            if isinstance(thing, PLAIN):
                self.marks.append(thing)
            elif isinstance(thing, MethodType):  # Each look-up makes a new one.
                queue += thing.__func__, thing.__self__
            else:
                self.marks.append(id(thing))
                if id(thing) not in seen:
                    seen.add(id(thing))
                    self.objects.append(thing)
                    queue += _parts(thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Surroundings) and self.marks == other.marks


def _parts(thing: Any) -> Iterable[Any]:
    if isinstance(thing, Tensor | ModuleType):
        return ()
    if isinstance(thing, type):
        classes = (each for each in thing.__mro__ if _is_the_users(each.__module__))
        return [
            value
            for each in classes
            for name, value in vars(each).items()
            if name == "__call__" or not name.startswith("__")
        ]
    if isinstance(thing, FunctionType):
        return _read_by(thing)
    if isinstance(thing, partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, Mapping | list | tuple):
        items = thing.values() if isinstance(thing, Mapping) else thing
        return [len(thing), *(item for item, _ in zip(items, range(MOST_ITEMS), strict=False))]
    attributes = getattr(thing, "__dict__", {})
    plumbing = MODULE_PLUMBING if isinstance(thing, nn.Module) else ()
    return [*(value for name, value in attributes.items() if name not in plumbing), type(thing)]


def _is_the_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in LIBRARIES


def _read_by(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # A variable that is not yet set.
            yield None
    if _is_the_users(function.__module__):
        yield from function.__defaults__ or ()
        names = _names_in(function.__code__)
        for value in map(function.__globals__.get, names):
            yield value
            if isinstance(value, ModuleType) and _is_the_users(value.__name__):
                yield from map(vars(value).get, names)


@lru_cache(maxsize=256)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return code.co_names + tuple(name for names in inner for name in names)
