"""What can be read off a user's module, and running it on other weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

BOUNDED = (nn.Sigmoid, nn.Tanh, nn.Softmax, nn.Softplus, nn.ReLU)


def final_activation(module: nn.Module) -> nn.Module | None:
    """The layer that bounds the output of a ``Sequential``, if one does."""
    while isinstance(module, nn.Sequential) and len(module):
        module = module[-1]
    return module if isinstance(module, BOUNDED) else None


def expects_raw_inputs(module: nn.Module, frozen: list[str]) -> bool:
    """A frozen first layer was made for the data's own units, and an embedding may read them."""
    first = _layers(module)[0]
    is_frozen = any(module.get_submodule(name) is first for name in frozen)
    return is_frozen or any(isinstance(part, nn.Embedding) for part in module.modules())


def reads_last(module: nn.Module, x: Tensor) -> bool:
    """Whether ``x`` is a sequence, with its features along the last dimension."""
    first = _layers(module)[0]
    width = getattr(first, "in_features", getattr(first, "input_size", None))
    return x.dim() > 2 and width == x.shape[-1]


def writes_last(module: nn.Module, output: Tensor) -> bool:
    return output.dim() > 2 and getattr(_layers(module)[-1], "out_features", 0) == output.shape[-1]


def frozen_parts(module: nn.Module) -> list[str]:
    """The submodules that have weights, none of which is learned."""
    return [
        name
        for name, part in module.named_modules()
        if (weights := list(part.parameters())) and not any(x.requires_grad for x in weights)
    ]


@contextmanager
def with_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """``functional_call`` would leave them in a layer that the module lists twice."""
    values = {id(module.get_parameter(name)): value for name, value in weights.items()}
    places = [
        (part._parameters, key, own)
        for part in module.modules()
        for key, own in part._parameters.items()
        if id(own) in values
    ]
    try:
        for table, key, own in places:
            table[key] = values[id(own)]  # type: ignore[assignment]
        yield
    finally:
        for table, key, own in places:
            table[key] = own


def _layers(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if part._parameters]
