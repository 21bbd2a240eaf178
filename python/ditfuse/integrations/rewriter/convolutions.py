"""Keeps a graph's activations channels-last from one convolution to the next.

cuDNN's kernels work in that layout, and otherwise transpose every input and result. PyTorch also
adds a convolution's bias in a pass of its own, so the bias moves into the kernel that comes next.
"""

import operator
from typing import Any

from torch.fx import Node

from ditfuse.integrations import layouts
from ditfuse.integrations.rewriter.graph import ORIGINAL, Graph
from ditfuse.integrations.rewriter.images import (
    as_rows,
    before_copies,
    is_images,
    is_per_channel,
)
from ditfuse.integrations.rewriter.nodes import (
    after_narrowing,
    arguments,
    concatenated,
    dtype,
    first,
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
    width,
)
from ditfuse.integrations.rewriter.padding import pad_in_place
from ditfuse.ops.channels import bias_residual_add, channel_rmsnorm, group_norm, upsample_nearest

_NORMS = (group_norm, channel_rmsnorm)
# With fewer channels, most of a warp would be idle in our kernel.
_MIN_BIAS_CHANNELS = 32
# PyTorch finds a pixel's source with the factor's reciprocal, which is exact only for these.
_FACTORS = (1, 2, 4, 8)


def use_channels_last(graph: Graph) -> None:
    """For inference, in a graph that has convolutions, and fused norms or upsampling."""
    convolutions = [node for node in graph.nodes() if _is_convolution(node)]
    norms = [node for node in graph.nodes() if node.target in _NORMS]
    # A write shows which reshapes copied, and so depends on the layout.
    depends_on_layout = graph.writes or graph.has_barriers or graph.draws_by_layout
    has_kernels = norms or any(_upsampling(node) for node in graph.nodes())
    if not convolutions or not has_kernels or depends_on_layout:
        return
    graph.has_new_strides = True
    for norm in norms:
        graph.insert_before(norm)
        x, bias = _split_bias(graph, first(norm), norm)
        _update(graph, norm, input=before_copies(x), input_bias=bias)
    for node in graph.nodes():
        _fuse_residual(graph, node)
        _fuse_upsampling(graph, node)
    for convolution in convolutions:
        _add_own_bias(graph, convolution)
    _convert_inputs(graph)
    for convolution in convolutions:
        pad_in_place(graph, convolution)
        _convert_weight(graph, convolution)


def _is_convolution(node: Any) -> bool:
    """Whether the node is a batched convolution with positional operands, as modules call it."""
    axes = {"conv2d": 4, "conv3d": 5}.get(name(node))
    if axes is None or len(node.args) < 3 or not all(map(is_float, (node, *node.args[:2]))):
        return False
    return rank(node) == axes and (node.args[2] is None or is_float(node.args[2]))


def _update(graph: Graph, node: Node, **keywords: Node | None) -> None:
    before = node.all_input_nodes
    node.kwargs = {**node.kwargs, **keywords}
    for operand in before:
        graph.erase_if_unused(operand)


def _sum(graph: Graph, a: Node | None, b: Node | None) -> Node | None:
    """Not widened, to save a launch. The original rounds both of the larger sums."""
    return graph.call(operator.add, a, b) if a and b else a or b


def _split_bias(graph: Graph, node: Node, user: Node) -> tuple[Node, Node | None]:
    """Takes the terms by channel off a node that only `user` reads. The caller must add them."""
    if only_user(node) is not user:
        return node, None
    if _is_convolution(node):
        bias: Any = node.args[2]
        node.update_arg(2, None)
        return node, bias
    for x, term in operands(node, "add"):
        is_whole = is_like(x, node) and dtype(x) == dtype(node)
        if is_whole and term is not x and is_per_channel(term, node):
            x, bias = _split_bias(graph, x, node)
            return x, _sum(graph, bias, as_rows(graph, term, node))
    return node, None


def _fuse_residual(graph: Graph, node: Node) -> None:
    for update, residual in operands(node, "add"):
        if not (_is_convolution(update) and is_like(update, node) and is_like(residual, node)):
            continue
        if update is residual or dtype(update) != dtype(node):
            continue
        end, scale = _scaled(node)
        graph.insert_before(end)
        update, bias = _split_bias(graph, update, node)
        residual, other_bias = _split_bias(graph, residual, node)
        bias = _sum(graph, bias, other_bias)
        options = {"bias": bias, "residual": before_copies(residual), "scale": scale}
        graph.replace(end, graph.call(bias_residual_add, input=update, **options))
        return


def _scaled(node: Node) -> tuple[Node, float]:
    """The product or quotient with a number that is the node's only user, or else the node."""
    user = only_user(node)
    if user is not None and len(user.args) == 2 and not user.kwargs and user.args[0] is node:
        number = user.args[1]
        if is_number(number) and number != 0 and name(user) in ("mul", "div"):
            return user, float(number if name(user) == "mul" else 1 / number)
    return node, 1.0


def _upsampling(node: Node) -> tuple[Node, Node, dict[str, Any]] | None:
    """The input, the result and the factors, if the node is an upsampling that our op can do."""
    if name(node) != "interpolate" or not is_images(node):
        return None
    unused = dict.fromkeys(("align_corners", "recompute_scale_factor", "antialias"))
    found = arguments(node, "input", size=None, scale_factor=None, mode="nearest", **unused)
    if found is None or not is_images(found[0]) or found[3] not in ("nearest", "nearest-exact"):
        return None
    x, end, given = source(found[0]), after_narrowing(node), found[2]
    factors = [
        next((factor for factor in _FACTORS if same(size * factor, larger)), None)
        for size, larger in zip(shape(x)[2:], shape(node)[2:], strict=True)
    ]
    # A fractional factor may give the same size as a whole one, from other sources.
    asked = list(given) if isinstance(given, (list, tuple)) else [given] * len(factors)
    if None in factors or (given is not None and asked != factors) or dtype(x) != dtype(end):
        return None
    return x, end, dict(zip(("frames", "height", "width"), [1, 1, *factors][-3:], strict=True))


def _fuse_upsampling(graph: Graph, node: Node) -> None:
    if found := _upsampling(node):
        x, end, factors = found
        graph.insert_before(end)
        graph.replace(end, graph.call(upsample_nearest, input=x, **factors))


def _add_own_bias(graph: Graph, convolution: Node) -> None:
    bias = convolution.args[2]
    channels = width(bias) if isinstance(bias, Node) else None
    if channels is not None and channels >= _MIN_BIAS_CHANNELS:
        graph.insert_before(convolution.next)
        total = graph.call(bias_residual_add, input=convolution, bias=bias)
        convolution.replace_all_uses_with(total, lambda user: user is not total)
        convolution.update_arg(2, None)
        if ORIGINAL in convolution.meta:
            total.meta[ORIGINAL] = convolution.meta[ORIGINAL]


def _convert_inputs(graph: Graph) -> None:
    """Converts each tensor once, and only where it does not come from a channels-last kernel."""
    converted: dict[Node, Node] = {}
    for node in graph.nodes():
        is_convolution = _is_convolution(node)
        if not is_convolution and node.target not in (*_NORMS, bias_residual_add):
            continue
        graph.insert_before(node)
        for given in (
            node.args[:1] if is_convolution else map(node.kwargs.get, ("input", "residual"))
        ):
            if not isinstance(given, Node):
                continue
            x = before_copies(given)
            is_known = x.target in (*_NORMS, bias_residual_add, upsample_nearest)
            if x not in converted and not (is_known or _is_convolution(x)):
                converted[x] = _converted(graph, x)
            node.replace_input_with(given, converted.get(x, x))
            graph.erase_if_unused(given)


def _converted(graph: Graph, x: Node) -> Node:
    """A UNet joins channels-last results with planar skips, which is slow in either layout."""
    parts, axis = concatenated(x) or ([], 0)
    if axis == 1:
        return graph.call(layouts.join_channels, *parts)
    return graph.call(layouts.to_channels_last, x)


def _convert_weight(graph: Graph, convolution: Node) -> None:
    """PyTorch would transpose the weight at every call too, but with a slower, untiled copy."""
    weight: Any = convolution.args[1]
    # Autocast keeps its cast of a parameter for later calls, but not that of a copy.
    if dtype(weight) == dtype(convolution) and not same(shape(weight)[1], 1):
        graph.insert_before(convolution)
        convolution.update_arg(1, graph.call(layouts.to_channels_last, weight))
