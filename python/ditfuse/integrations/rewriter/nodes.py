"""Reads the nodes of a Dynamo graph, whichever way the model spelled each call.

Nothing here adds a guard on a symbolic size, which would tie the graph to one size of input.
"""

import operator
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ditfuse._core.dynamo_private import NATIVE_PAD, FakeTensor, expression_of

EXAMPLE = "example_value"
"""The key of `Node.meta` under which Dynamo keeps a node's fake result."""
SNAPSHOT = "ditfuse_snapshot"
"""The key of `Node.meta` that marks a cast which does not stay equal to its input."""
UNROUNDED = "ditfuse_unrounded"
"""The key of `Node.meta` that marks a product which the original kept in float32."""

KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone"}
RESHAPES = {"view", "reshape", "unflatten", "flatten", "squeeze", "unsqueeze"}
SELECTIONS = {"getitem", "chunk", "split", "unbind", "narrow", "select"}
VIEWS = RESHAPES | SELECTIONS | {"transpose", "permute", "expand", "view_as_real", "getattr"}

_TORCH_FUNCTIONS = {
    id(function)
    for namespace in (torch, F, torch.linalg, operator)
    for function in vars(namespace).values()
} | {id(getattr), id(NATIVE_PAD)}
_SYNONYMS = {
    "truediv": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "concat": "cat",
    "concatenate": "cat",
    "swapaxes": "transpose",
    "split_with_sizes": "split",
    "linalg_vector_norm": "norm",
}


def name(node: Any) -> str:
    """One name for the method, function and operator forms of a PyTorch call, or else ""."""
    if not isinstance(node, Node):
        return ""
    if node.op == "call_method":
        spelled = str(node.target)
    elif node.op == "call_function" and id(node.target) in _TORCH_FUNCTIONS:
        spelled = getattr(node.target, "__name__", "")
    else:
        return ""
    return _SYNONYMS.get(spelled, spelled)


def arguments(node: Node, *required: str, **optional: Any) -> list[Any] | None:
    """The call's arguments in the order named here, or None if it has any others."""
    names = [*required, *optional]
    keywords = {"dim" if key == "axis" else key: given for key, given in node.kwargs.items()}
    if len(node.args) > len(names) or not set(keywords) <= set(names[len(node.args) :]):
        return None
    found = optional | dict(zip(names, node.args, strict=False)) | keywords
    return [found[key] for key in names] if len(found) == len(names) else None


def first(node: Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input")


def operands(node: Any, kind: str) -> list[tuple[Any, Any]]:
    """Both orders of the operands of an "add" or a "mul". It is empty for any other node."""
    if name(node) != kind or len(node.args) != 2 or node.kwargs:
        return []
    return [node.args, node.args[::-1]]


def is_tensor(node: Any) -> TypeGuard[Node]:
    """False for tensor subclasses and sparse tensors, which give operations their own meaning."""
    example = node.meta.get(EXAMPLE) if isinstance(node, Node) else None
    return type(example) is FakeTensor and example.layout == torch.strided


def is_float(node: Any) -> TypeGuard[Node]:
    """Whether the node is a tensor of a dtype that the kernels take, with at least one axis."""
    return is_tensor(node) and dtype(node) in KERNEL_DTYPES and rank(node) > 0


def is_number(argument: Any) -> TypeGuard[float]:
    return type(argument) in (int, float)


def value(node: Node) -> Tensor:
    return node.meta[EXAMPLE]  # type: ignore[no-any-return]


def shape(node: Node) -> tuple[Any, ...]:
    return tuple(value(node).shape)


def rank(node: Node) -> int:
    return value(node).dim()


def dtype(node: Node) -> torch.dtype:
    return value(node).dtype


def constant(size: Any) -> int | None:
    """The size, if it is the same in every call that the graph will serve."""
    if isinstance(size, int):
        return size
    return int(expression_of(size)) if expression_of(size).is_number else None


def width(node: Node) -> int | None:
    return constant(shape(node)[-1])


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal in every call that the graph will serve."""
    return statically_known_true(a == b)


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_like(node: Any, other: Node) -> TypeGuard[Node]:
    """Whether the node is a float tensor of the other's shape and device."""
    return broadcasts_to(node, other) and same_sizes(shape(node), shape(other))


def broadcasts_to(node: Any, other: Node) -> TypeGuard[Node]:
    return (
        is_float(node)
        and value(node).device == value(other).device
        and rank(node) <= rank(other)
        and all(
            same(own, 1) or same(own, size)
            for own, size in zip(shape(node)[::-1], shape(other)[::-1], strict=False)
        )
    )


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of the narrow dtype is one of the wide dtype."""
    return torch.promote_types(wide, narrow) == wide


def cast_input(node: Any) -> Node | None:
    """The input of a node that only changes a float tensor's dtype or its strides."""
    if name(node) not in CASTS or not is_tensor(node) or not is_tensor(x := first(node)):
        return None
    if node.meta.get(SNAPSHOT):
        return None
    floats = (*KERNEL_DTYPES, torch.float64)
    is_cast = dtype(node) in floats and dtype(x) in floats
    return x if is_cast and value(node).device == value(x).device else None


def source(node: Node) -> Node:
    """The earliest node before a chain of casts that holds exactly the same values."""
    earliest, dtypes = node, [dtype(node)]
    while (x := cast_input(node)) is not None:
        node = x
        if all(holds(later, dtype(node)) for later in dtypes):
            earliest = node
        dtypes.append(dtype(node))
    return earliest


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def after_narrowing(node: Node) -> Node:
    """Follows the casts to narrower dtypes that nothing else reads."""
    while (user := only_user(node)) is not None and cast_input(user) is node:
        if not holds(dtype(node), dtype(user)):
            break
        node = user
    return node


def concatenated(node: Any) -> tuple[list[Node], int] | None:
    """The parts and the axis of a `cat` whose parts all have the result's dtype."""
    found = arguments(node, "tensors", dim=0) if name(node) == "cat" and is_float(node) else None
    if found is None or not isinstance(found[0], (list, tuple)) or not isinstance(found[1], int):
        return None
    parts = list(found[0])
    alike = all(is_float(p) and (dtype(p), rank(p)) == (dtype(node), rank(node)) for p in parts)
    return (parts, found[1] % rank(node)) if alike else None


def sliced_axis(index: Any, axes: int) -> tuple[int, slice] | None:
    """The axis and the range, for an index that takes consecutive entries along one axis."""
    items = list(index) if isinstance(index, tuple) else [index]
    if Ellipsis in items:
        at = items.index(Ellipsis)
        items[at : at + 1] = [slice(None)] * (axes - len(items) + 1)
    if not all(isinstance(item, slice) and item.step is None for item in items):
        return None
    ranges = [(axis, item) for axis, item in enumerate(items) if item != slice(None)]
    return ranges[0] if len(ranges) == 1 else None


def sliced(node: Any) -> tuple[Node, int, slice] | None:
    """The tensor, axis and range of a node that is a slice or one result of a `split`."""
    if name(node) != "getitem" or not is_tensor(node):
        return None
    whole: Any = node.args[0]
    index = node.args[1]
    if is_tensor(whole):
        found = sliced_axis(index, rank(whole))
        return (whole, *found) if found else None
    if name(whole) not in ("split", "chunk") or not isinstance(index, int) or index < 0:
        return None
    axis = whole.args[2] if len(whole.args) > 2 else whole.kwargs.get("dim", 0)
    if not is_tensor(first(whole)) or not isinstance(axis, int) or "axis" in whole.kwargs:
        return None
    start = sum(part.shape[axis] for part in whole.meta[EXAMPLE][:index])
    return first(whole), axis % rank(node), slice(start, start + shape(node)[axis])
