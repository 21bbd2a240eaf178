"""Fuses a GroupNorm, or an RMS norm over the channels, with the steps that follow it."""

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from ditfuse.integrations.rewriter.graph import Graph
from ditfuse.integrations.rewriter.images import as_rows, is_images, is_per_channel
from ditfuse.integrations.rewriter.nodes import (
    arguments,
    cast_input,
    constant,
    dtype,
    first,
    holds,
    is_float,
    is_like,
    is_number,
    name,
    only_user,
    operands,
    rank,
    same,
    shape,
    source,
    value,
)
from ditfuse.integrations.rewriter.statistics import find_normalized, number_of
from ditfuse.ops.channels import channel_rmsnorm, group_norm


@dataclass
class _Norm:
    x: Node  # [N, C, *space]
    eps: float
    groups: int | None  # None for an RMS norm
    end: Node  # the last node that is folded in so far
    axis: int = 1  # of the channels, in `end`
    gain: float = 1.0
    weight: Node | None = None
    bias: Node | None = None
    steps: list[tuple[str, Node]] = field(default_factory=list)  # a later "mul" or "add" by channel
    silu: bool = False

    def operands(self) -> list[Node | None]:
        return [self.x, self.weight, self.bias, *(operand for _, operand in self.steps)]


def fuse_image_norms(graph: Graph) -> None:
    for node in graph.nodes():
        norm = _group_norm(node) or (None if graph.needs_gradients else _rms_norm(node))
        if norm is None:
            continue
        while (user := only_user(norm.end)) is not None and _fold(norm, user):
            norm.end = user
        # A norm whose channels stay on the last axis is one for `fuse_norms`.
        if norm.axis == 1 and graph.can_replace(norm.end, norm.operands()):
            _emit(graph, norm)


def _group_norm(node: Node) -> _Norm | None:
    if name(node) != "group_norm" or not is_images(node):
        return None
    found = arguments(node, "input", "num_groups", weight=None, bias=None, eps=1e-5)
    if found is None:
        return None
    x, groups, weight, bias, eps = found
    eps = number_of(eps)
    vectors = [vector for vector in (weight, bias) if vector is not None]
    if not is_like(x, node) or type(groups) is not int or eps is None or not 0 <= eps < math.inf:
        return None
    if not all(is_float(v) and rank(v) == 1 and same(shape(v)[0], shape(x)[1]) for v in vectors):
        return None
    return _Norm(source(x), eps, groups, node, weight=weight, bias=bias)


def _rms_norm(node: Node) -> _Norm | None:
    """Over axis 1, or over the last axis after the channels have been moved there."""
    if not is_images(node) or rank(node) == 3:  # Such a tensor is more often a stream of tokens.
        return None
    x: Node | None
    if (found := find_normalized(node, axis=1)) is not None:
        x, axis = found.x, 1
    elif (found := find_normalized(node)) is not None:
        x, axis = _before_move(found.x, 1, -1), rank(node) - 1
    else:
        return None
    if x is None or found.centered or constant(shape(x)[1]) is None:
        return None
    return _Norm(source(x), found.eps, None, node, axis, found.gain, found.weight)


def _before_move(node: Node, axis: int, destination: int) -> Node | None:
    """The node's input, if the node moves one axis and leaves the others in their order."""
    if name(node) not in ("movedim", "moveaxis", "permute") or node.kwargs:
        return None
    given: Any = node.args[1:]
    given = given[0] if len(given) == 1 else given
    if not isinstance(given, (list, tuple)) or not all(type(number) is int for number in given):
        return None
    axes = rank(node)
    order = [other for other in range(axes) if other != axis % axes]
    order.insert(destination % axes, axis % axes)
    wanted = order if name(node) == "permute" else [axis % axes, destination % axes]
    return first(node) if [number % axes for number in given] == wanted else None


def _fold(norm: _Norm, user: Node) -> bool:
    """Takes in the only user of the norm's end, if the same kernel can do that step."""
    # A wider result would show that we skip a rounding.
    if not is_float(user) or not holds(dtype(norm.end), dtype(user)):
        return False
    if norm.axis != 1 and _before_move(user, -1, 1) is norm.end:
        norm.axis = 1
        return True
    if not is_like(user, norm.end):
        return False
    if cast_input(user) is norm.end:
        return True
    if norm.silu:
        return False
    if name(user) == "silu" and arguments(user, "input", inplace=False) == [norm.end, False]:
        norm.silu = True
        return True
    for kind in ("mul", "add"):
        for own, other in operands(user, kind):
            if own is norm.end and other is not own:
                return _fold_arithmetic(norm, kind, other)
    return False


def _fold_arithmetic(norm: _Norm, kind: str, operand: Any) -> bool:
    if is_number(operand):
        if kind == "add" or norm.bias is not None or norm.steps:
            return bool(operand == (kind == "mul"))
        norm.gain *= operand
        return True
    if is_per_channel(operand, norm.end, norm.axis):
        norm.steps.append((kind, operand))
        return True
    return False


def _parameters(graph: Graph, norm: _Norm) -> tuple[Node | None, Node | None]:
    """Combines the steps into one weight and one bias, in float32."""

    def combine(function: Any, old: Node | None, new: Any) -> Node:
        return new if old is None else graph.call(function, graph.cast(old, torch.float32), new)

    weight, bias = (v and as_rows(graph, v, norm.x) for v in (norm.weight, norm.bias))
    for kind, operand in norm.steps:
        rows = as_rows(graph, operand, norm.x)
        if kind == "mul":
            weight = combine(operator.mul, weight, rows)
            bias = bias and combine(operator.mul, bias, rows)
        else:
            bias = combine(operator.add, bias, rows)
    if math.isclose(norm.gain, 1, rel_tol=1e-8):
        return weight, bias
    if weight is not None:
        return combine(operator.mul, weight, norm.gain), bias
    settings = {"dtype": torch.float32, "device": value(norm.x).device}
    return graph.call(torch.full, shape(norm.x)[1:2], norm.gain, **settings), bias


def _emit(graph: Graph, norm: _Norm) -> None:
    graph.has_images = True
    graph.insert_before(norm.end)
    weight, bias = _parameters(graph, norm)
    x = graph.cast(norm.x, torch.promote_types(dtype(norm.x), dtype(norm.end)))
    options = {"input": x, "weight": weight, "bias": bias, "eps": norm.eps, "silu": norm.silu}
    if norm.groups is None:
        normed = graph.call(channel_rmsnorm, **options)
    else:
        normed = graph.call(group_norm, num_groups=norm.groups, **options)
    graph.replace(norm.end, graph.cast(normed, dtype(norm.end)))
