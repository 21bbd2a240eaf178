"""Recognises SiLU and GELU by their values, and fuses them with a gate or a matrix product."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ditfuse.integrations import products
from ditfuse.integrations.rewriter import calls
from ditfuse.integrations.rewriter.graph import Graph, suits_kernels
from ditfuse.integrations.rewriter.linears import linear_operands
from ditfuse.integrations.rewriter.nodes import (
    after_narrowing,
    cast_input,
    dtype,
    holds,
    is_float,
    is_like,
    name,
    only_user,
    operands,
    source,
    value,
)
from ditfuse.ops.activation import gelu, gelu_mul, silu_mul

# All of these are analytic, so functions built from them that agree on a range agree everywhere.
_SMOOTH = {"add", "sub", "mul", "div", "neg", "pow", "square", "exp", "tanh", "sigmoid", "erf"}
_NAMED = {"silu", "gelu"}
_ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "none": F.gelu,
    "tanh": functools.partial(F.gelu, approximate="tanh"),
}
# Models write constants such as sqrt(2 / pi) to seven digits or more. The two GELUs differ by 5e-4.
_TOLERANCE = 1e-6

Curves = dict[Node, tuple[Tensor, frozenset[torch.dtype]]]
"""For each tensor that a node is a function of: its values on a grid, and the dtypes on the way."""


def fuse_activations(graph: Graph, into_products: bool) -> None:
    grid = torch.linspace(-20, 20, 321, dtype=torch.float64, device="cpu")
    known = {kind: function(grid) for kind, function in _ACTIVATIONS.items()}
    curves: dict[Node, Curves] = {}
    for node in graph.nodes():
        if not is_float(node):
            continue
        curves[node] = _curves(node, curves)
        for x, (curve, dtypes) in curves[node].items():
            kind = next((k for k in known if (curve - known[k]).abs().max() < _TOLERANCE), None)
            if kind and suits_kernels(node) and _fuse(graph, node, x, kind, dtypes, into_products):
                curves[node] = {}
                break
        curves[node][node] = grid, frozenset()


def _curves(node: Node, curves: dict[Node, Curves]) -> Curves:
    if (x := cast_input(node)) is not None:
        return {v: (c, dtypes | {dtype(node)}) for v, (c, dtypes) in curves.get(x, {}).items()}
    inputs = node.all_input_nodes
    writes = node.kwargs.get("inplace") or "out" in node.kwargs or node.args[1:] == (True,)
    if name(node) not in _SMOOTH | _NAMED or writes or "rounding_mode" in node.kwargs:
        return {}
    found: Curves = {}
    for x in curves.get(inputs[0], {}):
        if all(x in curves.get(operand, {}) for operand in inputs):
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: curves[n][x][0])  # noqa: B023
            function: Any = node.target
            function = getattr(Tensor, function) if isinstance(function, str) else function
            dtypes = frozenset([dtype(node)]).union(*(curves[n][x][1] for n in inputs))
            found[x] = function(*args, **kwargs), dtypes
    return found


def _fuse(
    graph: Graph,
    node: Node,
    x: Node,
    kind: str,
    dtypes: frozenset[torch.dtype],
    into_products: bool,
) -> bool:
    x, result = source(x), after_narrowing(node)
    if not is_like(x, node) or not all(holds(between, dtype(x)) for between in dtypes):
        return False
    settings = {} if kind == "silu" else {"approximate": kind}
    user = only_user(result)
    factors = [b for a, b in operands(user, "mul") if a is result and b is not a and is_like(b, x)]
    if user is not None and factors:
        end, factor = after_narrowing(user), source(factors[0])
        if dtype(end) == dtype(x) and graph.can_replace(end, (x, factor)):
            graph.insert_before(end)
            op = silu_mul if kind == "silu" else gelu_mul
            graph.replace(end, graph.call(op, a=x, b=factor, **settings))
            return True
    if dtype(result) != dtype(x) or not graph.can_replace(result, (x,)):
        return False
    # PyTorch's own activation is one pass too, but cannot write FP8, or its part of a `cat`.
    is_one_call = name(node) in _NAMED and result is node and x in node.all_input_nodes
    if kind == "silu" and is_one_call:
        return False
    moves = kind == "tanh" and into_products and _has_epilogue(graph, x)
    can_absorb_user = name(user) == "cat" or (user is not None and user.target is calls.QUANTIZE)
    if is_one_call and not moves and not can_absorb_user:
        return False
    graph.insert_before(result)
    new = graph.call(F.silu, x) if kind == "silu" else graph.call(gelu, x=x, **settings)
    graph.replace(result, new)
    if moves and only_user(x) is new:
        graph.insert_before(x)
        graph.replace(new, graph.call(products.linear_gelu, *linear_operands(x) or ()))
    return True


def _has_epilogue(graph: Graph, node: Node) -> bool:
    found = linear_operands(node)
    if found is None or graph.writers(node):
        return False
    return products.has_gelu_epilogue(*(operand and value(operand) for operand in found))  # type: ignore[arg-type]
