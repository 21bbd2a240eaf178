"""Reads nodes that hold images or videos, [N, C, *space]."""

from typing import Any, TypeGuard

from torch.fx import Node

from ditfuse.integrations.rewriter.graph import Graph
from ditfuse.integrations.rewriter.nodes import (
    broadcasts_to,
    cast_input,
    dtype,
    is_float,
    rank,
    same,
    same_sizes,
    shape,
    source,
)


def is_images(node: Any) -> TypeGuard[Node]:
    return is_float(node) and 3 <= rank(node) <= 5


def is_per_channel(node: Any, images: Node, axis: int = 1) -> TypeGuard[Node]:
    """Whether the node broadcasts one value a channel over the images, or one a sample too."""
    if not broadcasts_to(node, images):
        return False
    sizes = (1,) * (rank(images) - rank(node)) + shape(node)
    others = (size for other, size in enumerate(sizes) if other not in (0, axis))
    return same(sizes[axis], shape(images)[axis]) and all(same(size, 1) for size in others)


def as_rows(graph: Graph, node: Node, images: Node) -> Node:
    """A vector, or a node that `is_per_channel`, as the [C] or [N, C] that the ops take."""
    channels = shape(images)[1]
    has_samples = rank(node) == rank(images) and not same(shape(node)[0], 1)
    sizes = (shape(node)[0], channels) if has_samples else (channels,)
    return source(node) if same_sizes(shape(node), sizes) else graph.reshape(source(node), sizes)


def before_copies(node: Node) -> Node:
    """Goes back through `contiguous` and `clone`, which would undo the channels-last layout."""
    while (x := cast_input(node)) is not None and dtype(x) == dtype(node):
        node = x
    return node
