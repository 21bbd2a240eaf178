"""Moves the quantising of an FP8 Linear's input into the kernel that produces that input."""

from typing import Any

from torch.fx import Node

from ditfuse.integrations.fp8_inputs import FP8_FORMS
from ditfuse.integrations.rewriter import calls
from ditfuse.integrations.rewriter.graph import Graph
from ditfuse.integrations.rewriter.nodes import (
    arguments,
    cast_input,
    concatenated,
    dtype,
    first,
    is_number,
    name,
    only_user,
    rank,
)
from ditfuse.ops import fp8, fp8_linear
from ditfuse.ops.activation import gelu, gelu_mul, silu_mul
from ditfuse.ops.norm import fused_scale_residual_norm_scale_shift


def quantize_in_producers(graph: Graph) -> None:
    # An FP8 form would refuse a producer's operands if they needed gradients.
    if graph.needs_gradients:
        return
    for node in graph.nodes():
        if node.target is fp8_linear.OPERATOR and not node.kwargs:
            node.target = fp8_linear.unchecked_linear  # which skips the dispatcher in eager calls
        elif node.target is calls.QUANTIZE and all(name(user) == "getitem" for user in node.users):
            found = arguments(node, "x", min_scale=0.0, prefix=None)
            if found and is_number(found[1]) and found[2] is None:
                _replace_items(graph, node, _quantized(graph, node, found[0], found[1]))


def _quantized(graph: Graph, node: Node, x: Node, min_scale: float) -> Node:
    """Adds the call that does the most of the work behind `node`, the quantising of x."""
    is_private = only_user(x) is node
    while is_private and _is_copy(x) and not graph.writers(cast_input(x) or x):
        x, reader = first(x), x
        is_private = only_user(x) is reader
    if is_private and x.target in FP8_FORMS:
        graph.insert_before(x)
        return graph.call(FP8_FORMS[x.target], **x.kwargs, min_scale=min_scale)
    if is_private and _is_normed_sum(x):
        return _quantized_beside_sum(graph, first(x), min_scale)
    graph.insert_before(node)
    parts, axis = concatenated(x) or ([], None)
    if is_private and len(parts) == 2 and axis == rank(x) - 1:
        prefix, last = parts
        is_activation = last.target in (gelu, gelu_mul, silu_mul) and last is not prefix
        absorbs = is_activation and only_user(last) is x
        if not graph.writers(*parts, *(last.all_input_nodes if absorbs else ())):
            function: Any = FP8_FORMS[last.target] if absorbs else fp8.quantize
            operands = last.kwargs if absorbs else {"x": last}
            return graph.call(function, **operands, min_scale=min_scale, prefix=prefix)
    return graph.call(fp8.quantize, x, min_scale=min_scale)


def _is_copy(node: Node) -> bool:
    """The kernels read any strides, so `contiguous` is of no use ahead of one."""
    x = cast_input(node)
    return x is not None and dtype(x) == dtype(node)


def _is_normed_sum(node: Node) -> bool:
    if name(node) != "getitem" or node.args[1] != 0:
        return False
    return first(node).target is fused_scale_residual_norm_scale_shift


def _quantized_beside_sum(graph: Graph, plain: Node, min_scale: float) -> Node:
    graph.insert_before(plain)
    both = graph.call(
        fp8.fused_scale_residual_norm_scale_shift, **plain.kwargs, min_scale=min_scale
    )
    quantized = graph.item(both, 0)
    for total in [user for user in plain.users if user.args[1] == 1]:
        graph.replace(total, graph.item(both, 1))
    return quantized


def _replace_items(graph: Graph, old: Node, new: Node) -> None:
    graph.insert_before(old)
    for item, replacement in [(user, graph.item(new, user.args[1])) for user in old.users]:
        graph.replace(item, replacement)
