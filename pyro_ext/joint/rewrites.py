"""Tidying a traced graph, so that less of a step goes on calling operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

aten = torch.ops.aten

ALIASES = {aten.detach.default, aten.alias.default}
RESHAPES = {
    aten.view.default,
    aten._unsafe_view.default,
    aten.expand.default,
    aten.slice.Tensor,
    aten.squeeze.dim,
    aten.unsqueeze.default,
}
VIEWS_IN_ORDER = {
    aten.view.default,
    aten._unsafe_view.default,
    aten.squeeze.dim,
    aten.unsqueeze.default,
}
# These read only the shape and type of their first argument.
FILLS = {
    aten.zeros_like.default,
    aten.ones_like.default,
    aten.full_like.default,
    aten.new_zeros.default,
    aten.new_ones.default,
    aten.new_full.default,
}


def simplify(module: GraphModule) -> None:
    """Drop idle views, repeated work and dead code, and compute constants once.

    The graph may then run only without gradients, since its ``detach`` calls are gone.
    """
    written = _written_nodes(module)
    constants: dict[Node, Any] = {}
    seen: dict[Any, Node] = {}
    for node in module.graph.nodes:
        if node.op == "get_attr" and node not in written:
            constants[node] = getattr(module, node.target)
            node.replace_all_uses_with(seen.setdefault(node.target, node))
        if node.op != "call_function" or _has_effect(node):
            continue
        if not written.isdisjoint([node, *node.all_input_nodes]):
            continue
        twin = _unchanged_source(node) or seen.setdefault(_signature(node), node)
        if twin is not node:
            node.replace_all_uses_with(twin)
        elif node.target in FILLS or all(source in constants for source in node.all_input_nodes):
            args, kwargs = map_arg(
                (node.args, node.kwargs), lambda n: constants[n] if n in constants else _blank(n)
            )
            with torch.no_grad():
                constants[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    for node, value in constants.items():
        if node.op != "get_attr" and isinstance(value, Tensor):
            module.register_buffer(f"folded_{node.name}", value)
            node.op, node.target, node.args, node.kwargs = "get_attr", f"folded_{node.name}", (), {}
    module.graph.eliminate_dead_code(
        lambda node: node.op in ("placeholder", "output") or _has_effect(node)
    )
    used = {node.target for node in module.graph.find_nodes(op="get_attr")}
    for name in [
        name for name, _ in module.named_buffers(remove_duplicate=False) if name not in used
    ]:
        delattr(module, name)
    module.recompile()


def _unchanged_source(node: Node) -> Node | None:
    """An earlier node with the same value, found through operators that only rename it."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node):
        return None
    if node.target in ALIASES:
        return source
    if node.target is aten.t.default and source.target is aten.t.default:
        return source.args[0]  # type: ignore[return-value]
    if node.target is aten.clone.default or node.target in RESHAPES:
        while isinstance(source, Node):
            if _layout(source) == _layout(node) is not None:
                return source
            if node.target not in VIEWS_IN_ORDER or source.target not in VIEWS_IN_ORDER:
                break
            source = source.args[0]
    return None


def _layout(node: Node) -> Any:
    value = node.meta.get("val")
    if not isinstance(value, Tensor):
        return None
    strides = [stride for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1]
    return value.shape, strides


def _blank(node: Node) -> Tensor:
    value = node.meta["val"]
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def _signature(node: Node) -> Any:
    # By repr, because 1, 1.0 and True are equal but give results of different types.
    return node.target, repr(map_aggregate((node.args, node.kwargs), repr))


def _has_effect(node: Node) -> bool:
    target = node.target
    if not isinstance(target, torch._ops.OpOverload):
        return False
    schema = target._schema
    return (
        schema.is_mutable or not schema.returns or torch.Tag.nondeterministic_seeded in target.tags
    )


def _written_nodes(module: GraphModule) -> set[Node]:
    """The nodes that share memory with something that the graph writes to in place."""
    roots: dict[Node, Node] = {}
    written = set()
    for node in module.graph.nodes:
        roots[node] = node
        schema = getattr(node.target, "_schema", None)
        shares = node.op == "call_function" and (
            schema is None
            or node.target is aten._unsafe_view.default
            or any(result.alias_info for result in schema.returns)
        )
        if shares and node.all_input_nodes:
            roots[node] = roots[node.all_input_nodes[0]]
        if schema is not None and schema.is_mutable:
            given = {**{a.name: v for a, v in zip(schema.arguments, node.args)}, **node.kwargs}  # noqa: B905
            for argument in schema.arguments:
                if argument.alias_info and argument.alias_info.is_write:
                    map_arg(given.get(argument.name), lambda target: written.add(roots[target]))
    return {node for node, root in roots.items() if root in written}
