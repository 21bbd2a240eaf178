"""Builds the calls of `qk_norm_rope`, which wants its heads as [B, S, H, d]."""

import math
from typing import Any

import torch
from torch.fx import Node

from ditfuse.integrations.rewriter.calls import norm_heads
from ditfuse.integrations.rewriter.graph import Graph, axis_order
from ditfuse.integrations.rewriter.nodes import (
    RESHAPES,
    concatenated,
    dtype,
    first,
    is_float,
    name,
    rank,
    same,
    same_sizes,
    shape,
    sliced,
    source,
    value,
    width,
)
from ditfuse.integrations.rewriter.norms import is_plain_norm
from ditfuse.integrations.rewriter.rotations import Entries, Rotation, find_rotation
from ditfuse.ops.rope import qk_norm_rope

# The kernel reduces a head within one warp.
_MAX_HEAD_SIZE = 256
_NO_NORM = {"weight": None, "bias": None, "norm_type": None, "eps": 0.0}
_NO_ROTATION = {"cos": None, "sin": None, "interleaved": True, "rotary_dim": None}
_SHARED = ("norm_type", "eps", *_NO_ROTATION)


def fuse_heads(graph: Graph) -> None:
    for node in graph.nodes():
        graph.insert_before(node)
        if is_plain_norm(node) and rank(node) == 4 and (width(node) or math.inf) <= _MAX_HEAD_SIZE:
            _as_norm_of_heads(graph, node)
        else:
            _transpose_later(graph, node)
    for node in graph.nodes():
        _slice_before_norm(graph, node)
    for node in graph.nodes():
        rotation = find_rotation(graph, node)
        if rotation and graph.can_replace(
            rotation.result, (node, *rotation.tables), rotation.writes
        ):
            _rotate(graph, rotation)
    for node in graph.nodes():
        graph.insert_before(node)
        _transpose_later(graph, node)


def _untransposed(node: Node) -> Node | None:
    """The input of a node that swaps the tokens and the heads."""
    if name(node) not in ("transpose", "permute") or not is_float(node) or rank(node) != 4:
        return None
    axes: Any = node.args[1] if len(node.args) == 2 else node.args[1:]
    is_swap = isinstance(axes, (list, tuple)) and tuple(axes) in (
        [(0, 2, 1, 3)] if name(node) == "permute" else [(1, 2), (2, 1), (-3, -2), (-2, -3)]
    )
    return first(node) if is_swap else None


def _is_head_major(heads: Node) -> bool:
    """Whether these are [B, H, S, d], as a transposed view of a projection is."""
    return _untransposed(heads) is not None or axis_order(heads) == [0, 2, 1, 3]


def _transposed(graph: Graph, node: Node) -> Node:
    return _untransposed(node) or graph.call("transpose", node, 1, 2)


def _as_norm_of_heads(graph: Graph, node: Node) -> None:
    x: Any = node.kwargs["x"]
    token_major = _transposed(graph, x) if _is_head_major(x) else None
    settings = {key: node.kwargs[key] for key in _NO_NORM}
    new = graph.call(norm_heads, x=token_major or x, **settings, **_NO_ROTATION)
    graph.replace(node, _transposed(graph, new) if token_major else new)


def _transpose_later(graph: Graph, node: Node) -> None:
    """Slices and joins the tokens of head-major tensors before they are transposed."""
    if graph.writers(node):
        return
    parts, axis = concatenated(node) or ([], None)
    if axis == 2 and all(inner := [_untransposed(part) for part in parts]):
        graph.replace(node, _transposed(graph, graph.call(torch.cat, inner, 1)))
    elif (found := sliced(node)) and found[1] == 2 and (x := _untransposed(found[0])):
        graph.replace(node, _transposed(graph, _tokens(graph, x, found[2])))


def _tokens(graph: Graph, x: Node, bounds: slice) -> Node:
    return graph.item(x, (slice(None), bounds))


def _slice_before_norm(graph: Graph, node: Node) -> None:
    """Ranges of tokens that are rotated differently each need a call of their own."""
    if node.target is not norm_heads:
        return
    users = [item for u in node.users for item in (u.users if name(u) == "split" else [u])]
    ranges = [found for user in users if (found := sliced(user)) and found[:2] == (node, 1)]
    operands = node.all_input_nodes
    if len(ranges) == len(users) == 2 and all(graph.can_replace(u, operands) for u in users):
        settings: dict[str, Any] = dict(node.kwargs)
        for user, (_, _, bounds) in zip(users, ranges, strict=True):
            graph.insert_before(user)
            x = _tokens(graph, settings["x"], bounds)
            graph.replace(user, graph.call(norm_heads, **settings | {"x": x}))


def _rotate(graph: Graph, rotation: Rotation) -> None:
    result = rotation.result
    graph.insert_before(result)
    x = source(rotation.x)
    if not graph.can_replace(result, (x, *rotation.tables), rotation.writes):
        x = rotation.x
    x = graph.cast(x, torch.promote_types(dtype(x), dtype(result)))
    cos, sin = (_table(graph, parts, rotation) for parts in (rotation.cos, rotation.sin))
    if not same_sizes(shape(cos), shape(sin)):
        both = graph.call(torch.broadcast_tensors, cos, sin)
        cos, sin = graph.item(both, 0), graph.item(both, 1)
    size: int | None = None if rotation.rotary_dim == width(x) else rotation.rotary_dim
    # Tables that heads share show which axis holds the tokens.
    shared = [same(size, 1) for size in shape(cos)[1:3]]
    swaps = rank(x) == 4 and (shared[0] if shared[0] != shared[1] else _is_head_major(x))
    if swaps:
        x, cos, sin = (_transposed(graph, tensor) for tensor in (x, cos, sin))
    elif rank(x) == 3 and same(shape(cos)[1], 1):
        x, cos, sin = (graph.call("unsqueeze", tensor, 0) for tensor in (x, cos, sin))
    elif rank(x) == 3:
        # Neighbouring channels are rotated alike however the row is cut into heads.
        head_size = math.gcd(rotation.rotary_dim, 128)
        can_cut = rotation.interleaved and size is None and head_size >= 16
        heads = rotation.rotary_dim // head_size if can_cut else 1
        x, cos, sin = (graph.call("unflatten", tensor, -1, (heads, -1)) for tensor in (x, cos, sin))
    settings = {"interleaved": rotation.interleaved, "rotary_dim": size}
    new = _rotate_heads(graph, rotation, x, cos, sin, settings)
    new = _transposed(graph, new) if swaps else graph.reshape(new, shape(result))
    new = graph.cast(new, dtype(result))
    for write in reversed(rotation.writes):
        if write.users:
            write.replace_all_uses_with(first(write))
        graph.erase(write)
    graph.replace(result, new)
    graph.erase_if_unused(x)


def _table(graph: Graph, parts: list[Entries], rotation: Rotation) -> Node:
    """The table with x's rank, and one value a pair or a channel."""
    found = []
    for part in parts:
        table = graph.with_rank(*part.table)
        if value(table).is_complex():
            table = graph.call(torch.view_as_real, graph.call("resolve_conj", table))
        if dtype(table) == torch.float64:
            table = graph.cast(table, torch.float32)
        leading = rank(rotation.x) - 1
        if rank(table) != leading + 1:
            table = graph.call("flatten", table, leading)
        if part.columns != range(width(table) or 0):
            columns = part.columns
            table = graph.item(table, (..., slice(columns.start, columns.stop, columns.step)))
        found.append(table if part.sign > 0 else graph.call(torch.neg, table))
    if len(found) == 1:
        return found[0]
    both = graph.call(torch.broadcast_tensors, *found)
    halves = [graph.item(both, 0), graph.item(both, 1)]
    return graph.call(
        "flatten", graph.call(torch.stack, halves, -1 if rotation.interleaved else -2), -2
    )


def _rotate_heads(
    graph: Graph, rotation: Rotation, x: Node, cos: Node, sin: Node, settings: dict[str, Any]
) -> Node:
    parts, axis = concatenated(x) or ([], None)
    norms = [_norm_before(part) for part in parts] if axis == 1 else []
    if not (norms and all(norms)):
        parts, norms = [x], [_norm_before(x)]
    operands = [operand for norm in norms if norm for operand in norm.all_input_nodes]
    if operands and not graph.can_replace(
        rotation.result, operands + rotation.tables, rotation.writes
    ):
        parts, norms = [x], [None]
    results, start = [], 0
    for part, norm in zip(parts, norms, strict=True):
        tables = {"cos": cos, "sin": sin}
        if len(parts) > 1 and not same(shape(cos)[1], 1):
            bounds = slice(start, start := start + shape(part)[1])
            tables = {key: _tokens(graph, table, bounds) for key, table in tables.items()}
        given: Any = norm.kwargs if norm else _NO_NORM | {"x": part}
        own = {key: given[key] for key in _NO_NORM} | {"x": graph.reshape(given["x"], shape(part))}
        results.append(graph.call(norm_heads, **own, **tables, **settings))
    return results[0] if len(results) == 1 else graph.call(torch.cat, results, 1)


def _norm_before(heads: Node) -> Node | None:
    """The norm, over each head or over the whole token, whose result the heads are."""
    node = heads
    while name(node) in RESHAPES or source(node) is not node:
        node = first(node)
        if not is_float(node) or dtype(node) != dtype(heads):
            return None
    if node.target is norm_heads:
        is_unrotated = node.kwargs["cos"] is None
        return node if is_unrotated and same(shape(node)[-1], shape(heads)[-1]) else None
    if not is_plain_norm(node):
        return None
    count, size = shape(heads)[-2:]
    # The op tells the two kinds of norm apart by the length of the weight.
    spans_token = node.kwargs["weight"] is not None and same(shape(node)[-1], count * size)
    return node if spans_token or same(shape(node)[-1], size) else None


def pair_heads(graph: Graph) -> None:
    """Gives q and k one launch."""
    waiting: list[Node] = []
    for k in graph.nodes():
        if k.target is not norm_heads:
            continue
        q = next(
            (q for q in waiting if _are_alike(q, k) and graph.delay_users(q, k, k.all_input_nodes)),
            None,
        )
        if q is None:
            waiting.append(k)
            continue
        waiting.remove(q)
        own = {
            f"{side}{suffix}": node.kwargs[key]
            for side, node in (("q", q), ("k", k))
            for suffix, key in (("", "x"), ("_weight", "weight"), ("_bias", "bias"))
        }
        if "out" in q.kwargs or "out" in k.kwargs:
            own["out"] = q.kwargs.get("out"), k.kwargs.get("out")
        graph.insert_before(k)
        both = graph.call(qk_norm_rope, **own, **{key: k.kwargs[key] for key in _SHARED})
        results = graph.item(both, 0), graph.item(both, 1)
        graph.replace(q, results[0])
        graph.replace(k, results[1])


def _are_alike(q: Node, k: Node) -> bool:
    def spans_token(node: Node) -> bool:
        weight: Any = node.kwargs["weight"]
        return weight is not None and width(weight) != width(node)

    return (
        all(q.kwargs[key] == k.kwargs[key] for key in _SHARED)
        and (dtype(q), value(q).device, width(q)) == (dtype(k), value(k).device, width(k))
        and same_sizes(shape(q)[:2], shape(k)[:2])
        and spans_token(q) == spans_token(k)
    )
