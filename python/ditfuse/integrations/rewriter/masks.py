"""Speeds up the attention mask of tokens by tokens that a block builds from a padding mask."""

import torch
from torch.fx import Node

from ditfuse.integrations.rewriter import calls
from ditfuse.integrations.rewriter.graph import Graph
from ditfuse.integrations.rewriter.nodes import dtype, first, is_tensor, name, rank, same, shape

_LAST_TWO = [(2, 3), (3, 2), (-1, -2), (-2, -1)]


def fuse_masks(graph: Graph) -> None:
    for node in graph.nodes():
        if name(node) not in ("and_", "mul") or not _is_mask(node) or node.kwargs:
            continue
        if any(name(user) != "scaled_dot_product_attention" for user in node.users):
            continue
        lines = {line[1]: line[0] for operand in node.args if (line := _line(graph, operand))}
        if len(lines) == 2 and not graph.writers(node):
            graph.insert_before(node)
            sizes = shape(node)
            queries, keys = (graph.call("flatten", lines[axis], 2) for axis in (2, 3))
            if same(shape(queries)[2], sizes[2]) and same(shape(keys)[2], sizes[3]):
                graph.replace(node, graph.call(calls.outer_and, queries, keys))


def _is_mask(node: object) -> bool:
    return is_tensor(node) and dtype(node) == torch.bool and rank(node) == 4


def _line(graph: Graph, node: object) -> tuple[Node, int] | None:
    """If the mask varies along only one of its last two axes: its values, and that axis."""
    if not isinstance(node, Node) or not _is_mask(node) or graph.writers(node):
        return None
    if name(node) == "transpose" and node.args[1:] in _LAST_TWO:
        found = _line(graph, first(node))
        return found and (found[0], 5 - found[1])
    if name(node) in ("repeat", "expand") and (found := _line(graph, first(node))):
        axes = (0, 1, found[1])
        return found if all(same(shape(node)[a], shape(first(node))[a]) for a in axes) else None
    return next(((node, 5 - axis) for axis in (2, 3) if same(shape(node)[axis], 1)), None)
