"""Removes a `cat` by having its parts written straight into the result."""

import torch
from torch.fx import Node

from ditfuse.integrations import products
from ditfuse.integrations.joins import join_tokens
from ditfuse.integrations.rewriter import calls
from ditfuse.integrations.rewriter.graph import Graph, axis_order
from ditfuse.integrations.rewriter.linears import linear_operands
from ditfuse.integrations.rewriter.nodes import (
    RESHAPES,
    concatenated,
    dtype,
    first,
    name,
    only_user,
    rank,
    same_sizes,
    shape,
    value,
)
from ditfuse.ops.norm import fused_scale_residual_norm_scale_shift


def join_in_place(graph: Graph) -> None:
    for node in graph.nodes():
        parts, axis = concatenated(node) or ([], 0)
        if not parts or len(set(parts)) < len(parts) or graph.writers(node, *parts):
            continue
        producers = [_producer(part, axis) if only_user(part) is node else None for part in parts]
        if any(producers) and axis_order(node)[-1] == rank(node) - 1:
            _join(graph, node, parts, axis, producers)
            continue
        # The previous block may have returned its two streams as neighbouring slices of one tensor.
        are_streams = axis == 1 and [part.op for part in parts] == ["placeholder"] * 2
        if are_streams and not graph.is_output(node) and not graph.writes:
            node.target, node.args, node.kwargs = join_tokens, tuple(parts), {}
            graph.has_new_strides = True


def _producer(part: Node, axis: int) -> Node | None:
    """The node that computes the part, if it can be told where to write."""
    if name(part) == "getitem" and first(part).target is fused_scale_residual_norm_scale_shift:
        return first(part)  # type: ignore[no-any-return]
    if part.target in calls.KERNELS:
        return part
    # A projection is split into heads before it is joined along the tokens.
    linear = first(part) if name(part) in RESHAPES else part
    if axis != 1 or len(linear.users) != 1 or not linear_operands(linear) or rank(linear) != 3:
        return None
    return linear if rank(part) > 2 and same_sizes(shape(linear)[:2], shape(part)[:2]) else None


def _join(
    graph: Graph, node: Node, parts: list[Node], axis: int, producers: list[Node | None]
) -> None:
    graph.insert_before(min(producer for producer in producers if producer))
    whole = graph.call(torch.empty, shape(node), dtype=dtype(node), device=value(node).device)
    pieces = graph.call("split_with_sizes", whole, [shape(part)[axis] for part in parts], axis)
    targets = [graph.item(pieces, i) for i in range(len(parts))]
    written = []
    for part, producer, target in zip(parts, producers, targets, strict=True):
        graph.insert_before(producer or node)
        if producer is None:
            written.append(graph.call("copy_", target, part))
        elif found := linear_operands(producer):
            target = graph.call("flatten", target, 2) if rank(target) > 3 else target
            written.append(graph.call(products.linear_by_sample, *found, out=target))
        elif producer is part:
            producer.update_kwarg("out", target)
            written.append(part)
        else:
            pair = list(producer.kwargs.get("out", (None, None)))  # type: ignore[arg-type]
            pair[part.args[1]] = target  # type: ignore[index]
            producer.update_kwarg("out", tuple(pair))
            written.append(part)
    graph.insert_before(node)
    graph.replace(node, graph.call(calls.joined, whole, *written))
