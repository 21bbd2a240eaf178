"""Spares the matrix products the copies that would be made of their inputs."""

from torch.fx import Node

from ditfuse.integrations import products
from ditfuse.integrations.rewriter.graph import Graph
from ditfuse.integrations.rewriter.nodes import (
    arguments,
    concatenated,
    dtype,
    is_float,
    name,
    only_user,
    rank,
    same,
    shape,
    sliced,
    source,
    value,
)


def linear_operands(node: Node) -> tuple[Node, Node, Node | None] | None:
    """The input, weight and bias of a `linear` of ordinary tensors that autocast leaves alone."""
    found = arguments(node, "input", "weight", bias=None) if name(node) == "linear" else None
    if found is None or not is_float(node):
        return None
    x, weight, bias = found
    alike = all(t is None or (is_float(t) and dtype(t) == dtype(node)) for t in found)
    fits = alike and rank(x) > 1 and rank(weight) == 2 and (bias is None or rank(bias) == 1)
    return (x, weight, bias) if fits else None


def avoid_input_copies(graph: Graph) -> None:
    for node in graph.nodes():
        found = linear_operands(node)
        if found is None:
            continue
        x, weight, bias = found
        graph.insert_before(node)
        parts, axis = concatenated(x) or ([], None)
        if len(parts) == 2 and axis == rank(x) - 1 and only_user(x) is node:
            can_split = products.can_split(*map(value, parts))
            if can_split and graph.can_replace(node, (*parts, weight, bias)):
                graph.replace(node, graph.call(products.linear_of_parts, *parts, weight, bias))
            continue
        rows = source(x)
        is_strided = _is_some_tokens(rows) and dtype(rows) == dtype(x)
        if is_strided and graph.can_replace(node, (rows, weight, bias)):
            graph.replace(node, graph.call(products.linear_by_sample, rows, weight, bias))


def _is_some_tokens(x: Node) -> bool:
    found = sliced(x)
    return found is not None and rank(x) == 3 and found[1] == 1 and not same(shape(x)[0], 1)
