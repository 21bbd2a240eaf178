"""Folds the products and sums around a normalised row into one of the fused norms."""

import dataclasses
import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ditfuse.integrations.rewriter import calls, modulation
from ditfuse.integrations.rewriter.graph import Graph, suits_kernels
from ditfuse.integrations.rewriter.nodes import (
    broadcasts_to,
    cast_input,
    dtype,
    holds,
    is_like,
    is_number,
    operands,
    rank,
    shape,
    source,
    value,
)
from ditfuse.integrations.rewriter.residuals import Sum, find_sum
from ditfuse.integrations.rewriter.statistics import Normalized, find_normalized, is_vector
from ditfuse.ops.norm import fused_norm_scale_shift, fused_scale_residual_norm_scale_shift, rmsnorm

# Each branch computes the norm again, which costs less than storing it only for a few.
_MAX_BRANCHES = 3


@dataclass(frozen=True)
class _Modulated(Normalized):
    """The normalised row times `factor`, plus `shift`."""

    factor: Node | None = None
    scale: tuple[Node, modulation.Path] | None = None  # if the factor is `1 + scale`
    shift: Node | None = None
    dtypes: frozenset[torch.dtype] = frozenset()  # that the original rounds to on the way

    def operands(self) -> list[Node | None]:
        scale = self.scale[0] if self.scale else self.factor
        return [self.x, self.weight, self.bias, scale, self.shift]


def fuse_norms(graph: Graph) -> None:
    for node in graph.nodes():
        found = find_normalized(node)
        if found is not None and suits_kernels(node):
            for result, norm in sorted(
                _ends(graph, node, _Modulated(**vars(found))), key=_position
            ):
                # An earlier branch may have merged the sum that x was.
                _emit(graph, result, dataclasses.replace(norm, x=graph.current(norm.x)))


def _position(end: tuple[Node, _Modulated]) -> Node:
    return end[0]


def _ends(graph: Graph, node: Node, norm: _Modulated) -> list[tuple[Node, _Modulated]]:
    """The last nodes that one kernel each can compute, following the users of `node`."""
    norm = dataclasses.replace(norm, dtypes=norm.dtypes | {dtype(node)})
    if 0 < len(node.users) <= _MAX_BRANCHES:
        branches = [
            _ends(graph, user, folded) if (folded := _fold(graph, norm, node, user)) else []
            for user in node.users
        ]
        ends = [end for branch in branches for end in branch]
        is_tree = len({result for result, _ in ends}) == len(ends) and not any(
            operand in other.operands() for operand, _ in ends for _, other in ends
        )
        if all(branches) and is_tree:
            return ends
    # Any other factor becomes `1 + (factor - 1)`, which is off by 2^-24 of the normalised row. That
    # is negligible only beside a residual.
    is_exact = norm.factor is None or norm.scale is not None or is_like(norm.shift, node)
    # A wider result would show that we skip a rounding.
    rounds_last = all(holds(earlier, dtype(node)) for earlier in norm.dtypes)
    can_end = is_exact and rounds_last and graph.can_replace(node, norm.operands())
    return [(node, norm)] if can_end else []


def _fold(graph: Graph, norm: _Modulated, node: Node, user: Node) -> _Modulated | None:
    if not is_like(user, node):
        return None
    if cast_input(user) is node:
        return norm
    for kind, step in (("mul", _times), ("add", _plus)):
        for own, other in operands(user, kind):
            if own is node and other is not node and norm.shift is None:
                return step(graph, norm, other)
    return None


def _times(graph: Graph, norm: _Modulated, factor: Any) -> _Modulated | None:
    if norm.factor is not None:
        return None
    if is_number(factor):
        return dataclasses.replace(norm, gain=norm.gain * factor) if norm.bias is None else None
    if not broadcasts_to(factor, norm.x):
        return None
    scale = modulation.one_plus(graph, factor)
    is_weight = is_vector(factor, norm.x) and (scale is None or rank(factor) == 1)
    if is_weight and norm.weight is None and norm.bias is None:
        return dataclasses.replace(norm, weight=factor)
    return dataclasses.replace(norm, factor=factor, scale=scale)


def _plus(graph: Graph, norm: _Modulated, term: Any) -> _Modulated | None:
    if not broadcasts_to(term, norm.x):
        return None
    if norm.centered and norm.bias is None and norm.factor is None and is_vector(term, norm.x):
        return dataclasses.replace(norm, bias=term)
    return dataclasses.replace(norm, shift=term)


def _emit(graph: Graph, result: Node, norm: _Modulated) -> None:
    total = _sum_before(graph, norm, result)
    graph.insert_before(result)
    options = _arguments(graph, norm)
    if total is None:
        x = (
            norm.x
            if holds(dtype(norm.x), dtype(result))
            else graph.cast(norm.x, _common(norm.x, result))
        )
        normed = graph.call(fused_norm_scale_shift, x=x, **options)
        graph.replace(result, graph.cast(normed, dtype(result)))
        return
    residual, update = total.summands(graph)
    options |= modulation.as_arguments(graph, "gate", total.gate, result)
    both = graph.call(fused_scale_residual_norm_scale_shift, residual=residual, x=update, **options)
    normed, new_total = graph.cast(graph.item(both, 0), dtype(result)), graph.item(both, 1)
    graph.replace(total.result, new_total)
    graph.replace(result, normed)


def _common(a: Node, b: Node) -> torch.dtype:
    return torch.promote_types(dtype(a), dtype(b))


def _sum_before(graph: Graph, norm: _Modulated, result: Node) -> Sum | None:
    """The residual addition that the norm reads, if the same kernel can do it."""
    total = find_sum(graph, cast_input(norm.x) or norm.x)
    if total is None or total.result is not norm.x or not holds(dtype(total.update), dtype(result)):
        return None
    others = [operand for operand in norm.operands()[1:] if operand is not None]
    return total if graph.delay_users(total.result, result, others) else None


def _arguments(graph: Graph, norm: _Modulated) -> dict[str, Any]:
    columns = shape(norm.x)[-1:]
    weight, bias = (v and graph.reshape(source(v), columns) for v in (norm.weight, norm.bias))
    if not math.isclose(norm.gain, 1, rel_tol=1e-8):
        if weight is None:
            settings = {"dtype": torch.float32, "device": value(norm.x).device}
            weight = graph.call(torch.full, columns, norm.gain, **settings)
        else:
            weight = graph.call(operator.mul, graph.cast(weight, torch.float32), norm.gain)
    scale = graph.replay(norm.scale[1], norm.scale[0]) if norm.scale else None
    scales = modulation.as_arguments(graph, "scale", scale, norm.x)
    if norm.factor is not None and norm.scale is None:
        # The kernel adds the two in float32, so that no other launch has to subtract.
        minus_one = graph.call(calls.minus_one, value(norm.x).device)
        scales = {
            "scale": graph.with_rank(source(norm.factor), rank(norm.x)),
            "scale_table": minus_one,
        }
    return {
        "weight": weight,
        "bias": bias,
        **scales,
        **modulation.as_arguments(graph, "shift", norm.shift, norm.x),
        "norm_type": "layer" if norm.centered else "rms",
        "eps": norm.eps,
    }


def is_plain_norm(node: Node) -> bool:
    """Whether the node is a fused norm with no modulation."""
    is_norm = node.target is fused_norm_scale_shift
    return is_norm and node.kwargs["scale"] is None and node.kwargs["shift"] is None


def use_rmsnorm(graph: Graph) -> None:
    """That op has a faster kernel for what is left of the plain RMS norms."""
    for node in graph.nodes():
        if is_plain_norm(node) and node.kwargs["norm_type"] == "rms":
            given = node.kwargs
            node.target = rmsnorm
            node.kwargs = {"input": given["x"], "weight": given["weight"], "eps": given["eps"]}
