"""Recognises a normalised row, however the model computes its mean and variance."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ditfuse.integrations.rewriter.nodes import (
    EXAMPLE,
    arguments,
    broadcasts_to,
    cast_input,
    constant,
    dtype,
    first,
    holds,
    is_float,
    is_like,
    is_number,
    is_tensor,
    name,
    operands,
    rank,
    same_sizes,
    shape,
    source,
)

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "square": 2.0}
# F.normalize divides by max(length, eps), where a norm has the root of length² + eps². At its
# default eps, the two agree in float32 for every row that is zero or longer than 1e-8.
_NORMALIZE_EPS = 1e-12


@dataclass(frozen=True)
class Normalized:
    """`gain * (x - mean) / sqrt(variance + eps) * weight + bias`, over one axis."""

    x: Node
    centered: bool
    eps: float
    gain: float = 1.0
    weight: Node | None = None
    bias: Node | None = None


@dataclass(frozen=True)
class _Moment:
    """`factor * (m + eps) ** power`, where m is the mean square of each row of x."""

    x: Node
    centered: bool
    factor: float = 1.0
    eps: float = 0.0
    power: float = 1.0

    def raised(self, power: float) -> "_Moment":
        return dataclasses.replace(self, factor=self.factor**power, power=self.power * power)


def find_normalized(node: Node, axis: int = -1) -> Normalized | None:
    """Along any axis but the last, this finds only RMS norms without a weight."""
    if not is_float(node):
        return None
    found = _from_call(node, axis) or _from_moments(node, axis)
    if found is None or not is_like(found.x, node) or not 0 <= found.eps < math.inf:
        return None
    if axis != -1 and (found.centered or found.weight is not None):
        return None
    vectors = [vector for vector in (found.weight, found.bias) if vector is not None]
    return found if all(is_vector(vector, node) for vector in vectors) else None


def is_vector(node: Any, x: Node) -> bool:
    """Whether the node has one value for each column of x, which all rows share."""
    return broadcasts_to(node, x) and same_sizes(
        shape(node), (1,) * (rank(node) - 1) + shape(x)[-1:]
    )


def number_of(argument: Any) -> float | None:
    """A setting that Dynamo made symbolic is fixed to its value, by a guard."""
    if (
        isinstance(argument, Node)
        and name(argument) == "item"
        and first(argument).op == "placeholder"
    ):
        example = argument.meta.get(EXAMPLE)
        is_backed = isinstance(example, torch.SymFloat) and example.node.has_hint()
        return float(example) if is_backed else None  # type: ignore[arg-type]
    return argument if is_number(argument) else None


def _from_call(node: Node, axis: int) -> Normalized | None:
    kind, bias = name(node), None
    if axis != -1 and kind != "normalize":
        return None
    if kind == "layer_norm":
        found = arguments(node, "input", "normalized_shape", weight=None, bias=None, eps=1e-5)
        if found is None:
            return None
        x, axes, weight, bias, eps = found
    elif kind == "rms_norm":
        found = arguments(node, "input", "normalized_shape", weight=None, eps=None)
        if found is None:
            return None
        x, axes, weight, eps = found
        eps = torch.finfo(torch.float32).eps if eps is None else eps
    elif node.target is torch.ops.ditfuse.rmsnorm.default:
        found = arguments(node, "input", weight=None, eps=1e-6)
        if found is None:
            return None
        x, weight, eps = found
        axes = [-1]
    elif kind == "normalize":
        found = arguments(node, "input", p=2.0, dim=1, eps=1e-12)
        if found is None:
            return None
        x, p, given_axis, eps = found
        fits = is_float(x) and p == 2 and _is_axis(given_axis, x, axis) and is_number(eps)
        if not fits or eps > _NORMALIZE_EPS or not (columns := constant(shape(x)[axis])):
            return None
        return Normalized(source(x), False, eps**2 / columns, gain=columns**-0.5)
    else:
        return None
    if not is_float(x) or not isinstance(axes, (list, tuple)) or len(axes) != 1:
        return None
    eps = number_of(eps)
    return (
        None if eps is None else Normalized(source(x), kind == "layer_norm", eps, 1, weight, bias)
    )


def _from_moments(node: Node, axis: int) -> Normalized | None:
    candidates = [(rows, moment, 1) for rows, moment in operands(node, "mul")]
    if name(node) == "div" and len(node.args) == 2 and not node.kwargs:
        candidates = [(node.args[0], node.args[1], -1)]
    for numerator, statistic, sign in candidates:
        if not is_tensor(numerator) or not _is_per_row(statistic, node, axis):
            continue
        moment = _moment(statistic, node, axis)
        if moment is None or moment.power * sign != -0.5:
            continue
        # `weight * (x - mean) / deviation` applies the weight first.
        for rows, weight in [(numerator, None), *operands(numerator, "mul")]:
            if is_tensor(rows) and _rows(rows) == (moment.x, moment.centered):
                return Normalized(
                    moment.x, moment.centered, moment.eps, moment.factor**sign, weight
                )
    return None


def _is_per_row(node: Any, x: Node, axis: int = -1) -> bool:
    sizes = [1 if other == axis % rank(x) else size for other, size in enumerate(shape(x))]
    return is_tensor(node) and same_sizes(shape(node), sizes)


def _is_axis(given: Any, x: Node, axis: int = -1) -> bool:
    axes = list(given) if isinstance(given, (list, tuple)) else [given]
    return rank(x) > 0 and axes in ([axis % rank(x)], [axis % rank(x) - rank(x)])


def _rows(node: Node) -> tuple[Node, bool]:
    """The tensor, and whether the node subtracts each row's mean from it."""
    node = source(node)
    if name(node) == "sub" and len(node.args) == 2 and not node.kwargs:
        x, mean = node.args
        if is_tensor(x) and _is_per_row(mean, x) and _mean_of(mean) is source(x):  # type: ignore[arg-type]
            return source(x), True
    return node, False


def _mean_of(node: Node) -> Node | None:
    node = source(node)
    if name(node) == "getitem" and name(first(node)) in ("var_mean", "std_mean"):
        x = _deviation_input(first(node), any_correction=True) if node.args[1] == 1 else None
    else:
        x = _reduced(node, "mean")
    return None if x is None else source(x)


def _reduced(node: Node, kind: str, axis: int = -1) -> Node | None:
    found = arguments(node, "input", "dim", keepdim=False) if name(node) == kind else None
    return (
        found[0] if found and is_tensor(found[0]) and _is_axis(found[1], found[0], axis) else None
    )


def _deviation_input(node: Node, any_correction: bool = False) -> Node | None:
    """The input of a `var` or `std` over the last axis that divides by the width, not one less."""
    found = arguments(node, "input", "dim", unbiased=None, keepdim=False, correction=None)
    if found is None or not is_tensor(found[0]) or not _is_axis(found[1], found[0]):
        return None
    return found[0] if any_correction or found[2] is False or found[4] == 0 else None


def _squared(node: Node) -> Node | None:
    node = source(node)
    if name(node) == "square" or (name(node) == "pow" and node.args[1:] == (2,)):
        return first(node) if is_tensor(first(node)) else None
    for a, b in operands(node, "mul"):
        if is_tensor(a) and is_tensor(b) and _rows(a) == _rows(b):
            return a
    return None


def _moment(node: Any, result: Node, axis: int) -> _Moment | None:
    if name(node) == "getitem" and name(first(node)) in ("var_mean", "std_mean"):
        return _reduction(first(node), axis) if node.args[1] == 0 else None
    if not is_tensor(node):
        return None
    kind = name(node)
    if (x := cast_input(node)) is not None:
        return _moment(x, result, axis) if holds(dtype(node), dtype(result)) else None
    if (kind, node.args[1:]) in (("unsqueeze", (-1,)), ("getitem", ((Ellipsis, None),))):
        return _moment(first(node), result, axis) if axis == -1 else None
    if kind in _POWERS or (kind == "pow" and len(node.args) == 2 and is_number(node.args[1])):
        inner = _moment(first(node), result, axis)
        return inner and inner.raised(_POWERS.get(kind) or node.args[1])  # type: ignore[arg-type]
    if kind in ("add", "mul", "div") and len(node.args) == 2 and not node.kwargs:
        return _with_number(node, result, axis)
    return _reduction(node, axis)


def _with_number(node: Node, result: Node, axis: int) -> _Moment | None:
    for position in (0, 1):
        inner = _moment(node.args[position], result, axis)
        number = number_of(node.args[1 - position]) if inner else None
        if inner is None or number is None or number < 0:
            continue
        if name(node) == "add":
            # An eps outside the root is another function.
            eps = inner.eps + number / inner.factor
            return dataclasses.replace(inner, eps=eps) if inner.power == 1 else None
        if number == 0:
            return None
        if name(node) == "div":
            inner, number = (inner, 1 / number) if position == 0 else (inner.raised(-1), number)
        return dataclasses.replace(inner, factor=inner.factor * number)
    return None


def _reduction(node: Node, axis: int) -> _Moment | None:
    kind = name(node)
    if kind in ("var", "var_mean", "std", "std_mean"):
        x = _deviation_input(node)
        power = 1.0 if kind.startswith("var") else 0.5
        return None if x is None else _Moment(_rows(x)[0], True, power=power)
    if kind == "norm":
        # `Tensor.norm` and `linalg.vector_norm` name the order differently.
        found = arguments(node, "input", p=2, dim=None, keepdim=False, ord=2)
        if not found or not is_tensor(found[0]) or (found[1], found[4]) != (2, 2):
            return None
        columns = constant(shape(found[0])[axis]) if _is_axis(found[2], found[0], axis) else None
        return _Moment(*_rows(found[0]), factor=columns).raised(0.5) if columns else None
    squares = _reduced(node, kind, axis) if kind in ("mean", "sum") else None
    x = squares and _squared(squares)
    count = x and (1 if kind == "mean" else constant(shape(x)[axis]))
    return _Moment(*_rows(x), factor=count) if x and count else None
