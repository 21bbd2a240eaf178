"""Passes that fuse nothing, but leave fewer spellings for the others to recognise."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import SymInt
from torch.fx import Node
from torch.fx.node import map_arg

from ditfuse._core.dynamo_private import hint
from ditfuse.integrations.rewriter import calls
from ditfuse.integrations.rewriter.effects import is_idle_dropout, memory_of
from ditfuse.integrations.rewriter.graph import ORIGINAL, Graph, axis_order, is_pure
from ditfuse.integrations.rewriter.nodes import (
    CASTS,
    EXAMPLE,
    RESHAPES,
    SNAPSHOT,
    UNROUNDED,
    arguments,
    cast_input,
    dtype,
    first,
    holds,
    is_float,
    is_number,
    is_tensor,
    name,
    rank,
    same_sizes,
    shape,
    sliced_axis,
    value,
)

_OUT_OF_PLACE: dict[str, Any] = {
    "iadd": operator.add,
    "add_": torch.add,
    "isub": operator.sub,
    "sub_": torch.sub,
    "imul": operator.mul,
    "mul_": torch.mul,
    "itruediv": operator.truediv,
    "div_": torch.div,
    "addcmul_": torch.addcmul,
    "rsqrt_": torch.rsqrt,
    "sqrt_": torch.sqrt,
    "silu": F.silu,
}
# Whether `contiguous` copies depends on strides, which the passes may change.
_MAY_BE_IDLE = CASTS - {"contiguous"} | {"bool"}


def simplify(graph: Graph) -> None:
    for node in list(graph.fx.nodes):
        graph.insert_before(node)
        _detach_from_metadata(graph, node)
    for node in reversed(list(graph.fx.nodes)):
        graph.erase_if_unused(node)
    for node in graph.nodes():
        _skip_if_identity(graph, node)
    _remove_writes(graph)
    _mark_snapshots(graph)
    for node in graph.nodes():
        graph.insert_before(node)
        if name(node) == "addcmul":
            _expand_addcmul(graph, node)
        elif name(node) == "div":
            _skip_division_by_one(graph, node)
        else:
            _narrow_before_views(graph, node)
    merge_duplicates(graph)


def _detach_from_metadata(graph: Graph, node: Node) -> None:
    """A node that reads only a tensor's shape or dtype would otherwise count as a user of it."""
    kind, example = name(node), node.meta.get(EXAMPLE)
    if kind in ("type_as", "to") and len(node.args) == 2 and is_tensor(other := node.args[1]):
        if is_tensor(first(node)) and value(first(node)).device == value(other).device:
            node.target, node.args = "to", (first(node), dtype(other))
    elif kind in ("view_as", "reshape_as", "expand_as") and is_tensor(node):
        sizes = _sizes_from_inputs(graph, shape(node))
        if sizes is not None:
            node.target, node.args = kind.removesuffix("_as"), (first(node), sizes)
    elif kind in ("size", "getitem") and isinstance(example, (int, SymInt, torch.Size)):
        is_shape = isinstance(example, torch.Size)
        sizes = _sizes_from_inputs(graph, example if isinstance(example, tuple) else [example])
        # What is left of a shape after its items are replaced goes to calls such as `view`.
        for user in list(node.users) if sizes is not None else ():
            if not is_shape or name(user) in ("view", "reshape", "expand"):
                new = sizes if is_shape else sizes[0]  # type: ignore[index]
                user.args, user.kwargs = map_arg(
                    (user.args, user.kwargs),
                    lambda operand: new if operand is node else operand,  # noqa: B023
                )


def _sizes_from_inputs(graph: Graph, sizes: Any) -> tuple[Any, ...] | None:
    try:
        return tuple(map(graph.size, sizes))
    except LookupError:
        return None


def _skip_if_identity(graph: Graph, node: Node) -> None:
    x = first(node)
    if not (is_tensor(node) and is_tensor(x)) or node in graph.writes:
        return
    is_cast = name(node) in _MAY_BE_IDLE and "memory_format" not in node.kwargs
    if is_idle_dropout(node) or (is_cast and memory_of(node) == memory_of(x)):
        for other in _same_tensor(graph, node):
            other.meta[EXAMPLE] = value(x)
        node.replace_all_uses_with(x)
        graph.erase(node)


def _same_tensor(graph: Graph, node: Node) -> list[Node]:
    """Nodes that return the very same tensor, as `x` and `x.add_(y)` do, share one example."""
    return [other for other in graph.fx.nodes if other.meta.get(EXAMPLE) is value(node)]


def _mark_snapshots(graph: Graph) -> None:
    """Keeps the passes from looking through a copy that is, or whose input is, changed later."""
    for node in graph.nodes():
        if (x := cast_input(node)) is not None:
            is_detached = (
                graph.needs_gradients and value(x).requires_grad > value(node).requires_grad
            )
            node.meta[SNAPSHOT] = is_detached or any(w > node for w in graph.writers(node, x))


def _remove_writes(graph: Graph) -> None:
    """Turns `x += y` into `x + y` where x is a temporary that nothing reads in another form."""
    inputs = set().union(*map(memory_of, graph.inputs))
    for memory in {frozenset(written) for written in graph.writes.values()}:
        writes = [node for node, written in graph.writes.items() if written & memory]
        aliases = [node for node in graph.fx.nodes if memory_of(node) & memory]
        # Under `no_grad` a write keeps the tensor's gradient, where a new tensor would have none.
        removable = (
            not memory & inputs
            and not graph.changes_grad_mode
            and all(
                _is_unobserved(write, aliases)
                and (name(write) in _OUT_OF_PLACE or (len(writes) == 1 and _stored_range(write)))
                for write in writes
            )
        )
        for write in writes:
            if removable or name(write) == "setitem":
                _redirect_later_reads(graph, write, removable)


def _is_unobserved(write: Node, aliases: list[Node]) -> bool:
    """Whether everything that reads the memory after the write does so through the target."""
    target = first(write)
    if not is_float(target) or "out" in write.kwargs:
        return False
    others = [a for a in aliases if a < write and a.meta[EXAMPLE] is not value(target)]
    return not any(user > write for alias in others for user in alias.users)


def _stored_range(write: Node) -> tuple[int, bool] | None:
    """For `heads[:, n:] = new` and the like, the axis and whether the range is the last one."""
    if name(write) != "setitem":
        return None
    target, index, new = write.args
    assert isinstance(target, Node)
    found = sliced_axis(index, rank(target))
    if found is None or rank(target) != 4 or found[0] == 3 or not is_float(new):
        return None
    axis, bounds = found
    stored = value(target)[map_arg(index, value)]  # type: ignore[index]
    fits = same_sizes(stored.shape, shape(new)) and dtype(new) == dtype(target)
    return (axis, bounds.stop is None) if fits and None in (bounds.start, bounds.stop) else None


def _redirect_later_reads(graph: Graph, write: Node, removes: bool) -> None:
    """Gives the target's new value a node of its own, which `setitem` does not return."""
    target = first(write)
    if not is_tensor(target):
        return
    graph.insert_before(write.next)
    if not removes:
        new = graph.call("to", target, dtype(target))
    elif name(write) == "setitem":
        axis, is_last = _stored_range(write)  # type: ignore[misc]
        stored: Any = write.args[2]
        total, count = shape(target)[axis], shape(stored)[axis]
        bounds = slice(total - count) if is_last else slice(count, None)
        kept = graph.item(target, (slice(None),) * axis + (bounds,))
        new = graph.call(torch.cat, [kept, stored] if is_last else [stored, kept], axis)
    elif name(write) == "silu":
        new = graph.call(F.silu, target)
    else:
        new = graph.call(_OUT_OF_PLACE[name(write)], *write.args, **write.kwargs)
        new = graph.cast(new, dtype(target))
    if removes:
        graph.has_new_strides |= axis_order(new) != axis_order(target)
        # The new node stands for the same tensor in any later write; see `_same_tensor`.
        new.meta[EXAMPLE] = value(target)
    for old in (node for node in _same_tensor(graph, target) if node < new):
        old.replace_all_uses_with(new, lambda user: user > new)
    if removes:
        graph.erase(write)
    else:
        graph.erase_if_unused(new)


def _expand_addcmul(graph: Graph, node: Node) -> None:
    found = arguments(node, "input", "tensor1", "tensor2")
    if found and all(map(is_float, [node, *found])) and not graph.writers(node):
        product = graph.call(operator.mul, *found[1:])
        product.meta[UNROUNDED] = True
        graph.replace(node, graph.call(operator.add, found[0], product))


def _skip_division_by_one(graph: Graph, node: Node) -> None:
    """diffusers' attention divides its result by a factor that is nearly always 1."""
    if len(node.args) != 2 or node.kwargs or not (is_number(node.args[1]) and node.args[1] == 1):
        return
    x = first(node)
    if not (is_float(node) and is_float(x)) or dtype(x) != dtype(node):
        return
    # The quotient is a new, dense tensor, which a write, a view or the caller could tell from x.
    is_observed = graph.writers(node, x) or graph.is_output(node) or graph.changes_grad_mode
    if not is_observed and _is_dense(x):
        node.replace_all_uses_with(x)
        graph.erase(node)


def _narrow_before_views(graph: Graph, node: Node) -> None:
    """Moves a cast next to the arithmetic whose result it rounds, so one kernel can do both."""
    x = cast_input(node)
    if x is None or holds(dtype(node), dtype(x)):
        return
    start, path = graph.view_path(x, RESHAPES | {"transpose", "permute"})
    is_private = all(len(step.users) == 1 and dtype(step) == dtype(start) for step in path)
    if path and is_private and not any(write > path[0] for write in graph.writers(start, node)):
        graph.replace(node, graph.replay(path, graph.cast(start, dtype(node))))


def merge_duplicates(graph: Graph) -> None:
    """Models prepare the rotary tables for q and again for k, but one launch needs one pair.

    Likewise each of the FP8 projections of one tensor quantises it.
    """
    # Across a change of the grad mode, equal values may still differ in their gradients.
    if graph.changes_grad_mode:
        return
    seen: dict[str, Node] = {}
    for node in graph.nodes():
        is_known = name(node) or node.target is calls.QUANTIZE
        if not (is_known and is_pure(node)) or name(node) in ("clone", "empty_like"):
            continue
        if graph.is_output(node) or graph.writers(node, *node.all_input_nodes):
            continue
        # Autocast can give equal calls different dtypes.
        key = repr((name(node), node.args, node.kwargs, is_tensor(node) and dtype(node)))
        earlier = seen.setdefault(key, node)
        if earlier is not node and earlier.users:
            node.replace_all_uses_with(earlier)
            graph.erase(node)


def adapt_to_new_strides(graph: Graph) -> None:
    """Our results are contiguous or channels-last, whatever the original's were."""
    if not graph.has_new_strides:
        return
    for node in graph.nodes():
        # `view(dtype)` is another operation.
        is_reshape = name(node) == "view" and is_tensor(node) and is_tensor(first(node))
        if is_reshape and not isinstance(node.args[-1], torch.dtype) and not node.kwargs:
            node.target = "reshape"
    inputs = set().union(*map(memory_of, graph.inputs))
    graph.insert_before(graph.output)
    for result in graph.output.all_input_nodes:
        if not is_tensor(result) or memory_of(result) & inputs:
            continue
        # Our result for images may be channels-last where the original's is not.
        original = result.meta.get(ORIGINAL, result)
        is_crop = graph.has_images and 0 not in map(hint, value(original).stride())
        if not (is_crop or _is_dense(original)):
            continue
        order = axis_order(original)
        # A transposed stream of tokens stays contiguous; see `suits_kernels`.
        if rank(result) != 3 or order == [0, 1, 2]:
            ordered = graph.call(calls.in_order, result, order)
            ordered.meta[ORIGINAL] = original
            graph.output.replace_input_with(result, ordered)


def _is_dense(node: Node) -> bool:
    expected = 1
    for axis in reversed(axis_order(node)):
        size = hint(shape(node)[axis])
        if size is None or (size != 1 and hint(value(node).stride(axis)) != expected):
            return False
        expected *= size
    return True
