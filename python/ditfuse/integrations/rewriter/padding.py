"""Lets a norm write straight into a convolution's padded input."""

from typing import Any

from torch.fx import Node

from ditfuse.integrations import layouts
from ditfuse.integrations.rewriter.graph import Graph
from ditfuse.integrations.rewriter.images import before_copies
from ditfuse.integrations.rewriter.nodes import (
    arguments,
    concatenated,
    constant,
    first,
    is_float,
    name,
    only_user,
    rank,
    shape,
    sliced,
)
from ditfuse.ops.channels import bias_residual_add, channel_rmsnorm, group_norm

Padded = tuple[Node, tuple[int, ...], bool]
"""A tensor, its padding as `F.pad` takes it, and whether that replicates the edges or is zero."""


def pad_in_place(graph: Graph, convolution: Node) -> None:
    """The convolution's input must have been given to `to_channels_last`, if it is a padded one."""
    converted = first(convolution)
    if converted.target is not layouts.to_channels_last or only_user(first(converted)) is None:
        return
    found = _from_pad(first(converted)) or _from_repeated_frames(first(converted))
    if found is None:
        return
    x, padding, replicate = found
    x = before_copies(x)
    graph.insert_before(converted)
    if not any(padding):
        graph.replace(converted, graph.call(layouts.to_channels_last, x))
        return
    buffer = graph.call(layouts.empty_padded, x, padding)
    target = graph.call(layouts.interior, buffer, padding)
    copy = graph.call(bias_residual_add, input=x, out=target)
    graph.replace(converted, graph.call(layouts.fill_padding, buffer, padding, replicate, copy))
    is_ours = x.target in (group_norm, channel_rmsnorm, bias_residual_add)
    if is_ours and set(x.users) == {buffer, copy}:
        # Nothing else reads x, so its kernel takes the place of the copy.
        buffer.update_arg(0, x.kwargs["input"])
        copy.target, copy.kwargs = x.target, {**x.kwargs, "out": target}
        copy.meta.update(x.meta)
        graph.erase(x)


def _from_pad(node: Node) -> Padded | None:
    found = (
        arguments(node, "input", "pad", mode="constant", value=None)
        if name(node) == "pad"
        else None
    )
    if found is None or not is_float(found[0]) or not isinstance(found[1], (list, tuple)):
        return None
    x, padding, mode, fill = found
    is_spatial = len(padding) <= 2 * (rank(x) - 2)
    is_known = mode == "replicate" or (mode == "constant" and fill in (None, 0))
    if is_spatial and is_known and all(type(size) is int and size >= 0 for size in padding):
        return x, tuple(padding), mode == "replicate"
    return None


def _from_repeated_frames(node: Node) -> Padded | None:
    """A `cat` that repeats a video's first frame before it, and perhaps its last one after it."""
    found = concatenated(node)
    if found is None or rank(node) != 5 or found[1] != 2 or len(found[0]) not in (2, 3):
        return None
    left, x, *right = found[0]
    before = _copies_of(left, x, (slice(None, 1), slice(0, 1)))
    after = _copies_of(right[0], x, (slice(-1, None),)) if right else 0
    return None if before is None or after is None else (x, (0, 0, 0, 0, before, after), True)


def _copies_of(node: Any, video: Node, frame: tuple[slice, ...]) -> int | None:
    """How often the node repeats that frame. The `cat` has shown that its other sizes are equal."""
    found = sliced(first(node) if name(node) in ("repeat", "expand") else node)
    if found is None or found[0] is not video or found[1] != 2 or found[2] not in frame:
        return None
    return constant(shape(node)[2])
