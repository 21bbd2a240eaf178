"""Runs the passes in order, and checks the result."""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from ditfuse._core.extension import device_problem
from ditfuse.integrations import products
from ditfuse.integrations.rewriter import calls, simplify
from ditfuse.integrations.rewriter.activations import fuse_activations
from ditfuse.integrations.rewriter.check import Mismatch, Orders, check
from ditfuse.integrations.rewriter.convolutions import use_channels_last
from ditfuse.integrations.rewriter.graph import ORIGINAL, REPLACES, Graph
from ditfuse.integrations.rewriter.heads import fuse_heads, pair_heads
from ditfuse.integrations.rewriter.image_norms import fuse_image_norms
from ditfuse.integrations.rewriter.joins import join_in_place
from ditfuse.integrations.rewriter.linears import avoid_input_copies
from ditfuse.integrations.rewriter.masks import fuse_masks
from ditfuse.integrations.rewriter.nodes import is_number, is_tensor, name, value
from ditfuse.integrations.rewriter.norms import fuse_norms, use_rmsnorm
from ditfuse.integrations.rewriter.quantization import quantize_in_producers
from ditfuse.integrations.rewriter.residuals import fuse_gated_residuals

_ARITHMETIC = {"layer_norm", "rms_norm", "group_norm", "mul", "gelu"}


@dataclass(frozen=True)
class Rewritten:
    module: fx.GraphModule
    kernels: Counter[str]
    """How many launches of each kind one run makes."""
    epilogues: int
    """How many GELUs went into a matrix product."""
    absorbed: set[type]
    """The classes of the modules whose arithmetic those do."""


def rewrite(
    module: fx.GraphModule, inputs: Sequence[Any], *, runs_eagerly: bool = True
) -> Rewritten | None:
    """Returns None if there is nothing to fuse, and raises if the result cannot be trusted.

    A graph that another compiler will take over keeps its matrix products, convolutions and `cat`s.
    """
    _protect_negative_bases(module)
    for node in module.graph.nodes:
        if name(node) in ("as_strided", "as_strided_", "set_", "resize_"):
            raise Mismatch(f"it calls {name(node)}, whose result depends on strides")
        if is_tensor(node) and (problem := device_problem(value(node).device)):
            raise Mismatch(problem)
    graph = Graph(module)
    writes_in_place = runs_eagerly and not graph.needs_gradients
    simplify.simplify(graph)
    fuse_image_norms(graph)
    fuse_norms(graph)
    fuse_heads(graph)
    fuse_activations(graph, into_products=writes_in_place)
    fuse_gated_residuals(graph)
    use_rmsnorm(graph)
    simplify.merge_duplicates(graph)
    quantize_in_producers(graph)
    if writes_in_place:
        fuse_masks(graph)
        avoid_input_copies(graph)
        join_in_place(graph)
    pair_heads(graph)
    if writes_in_place:
        use_channels_last(graph)
    simplify.adapt_to_new_strides(graph)
    for node in reversed(list(graph.fx.nodes)):
        graph.erase_if_unused(node)

    targets = [node.target for node in graph.fx.nodes]
    kernels = Counter(calls.KERNELS[target] for target in targets if target in calls.KERNELS)
    epilogues = targets.count(products.linear_gelu)
    if not kernels and not epilogues:
        return None
    graph.fx.lint()
    rewritten = fx.GraphModule(module, graph.fx)
    _keep_real_layouts(rewritten, check(module, rewritten, inputs))
    absorbed = _absorbed_classes(module.graph, graph.fx)
    for node in graph.fx.nodes:
        node.meta.pop(ORIGINAL, None)
    return Rewritten(rewritten, kernels, epilogues, absorbed)


def _protect_negative_bases(module: fx.GraphModule) -> None:
    """FX writes `(-1) ** x` as `-1 ** x`. The original is mended too, because a backend runs it."""
    for part in module.modules():
        nodes = part.graph.nodes if isinstance(part, fx.GraphModule) else ()
        for node in nodes:
            if node.target is operator.pow and is_number(node.args[0]) and node.args[0] < 0:
                node.target = calls.power
                part.recompile()  # type: ignore[operator]


def _keep_real_layouts(rewritten: fx.GraphModule, orders: Orders) -> None:
    """A real convolution may choose another layout than Dynamo's example has, as at batch 1."""
    results = rewritten.graph.output_node().all_input_nodes
    for result in results:
        if result.target is calls.in_order and result.meta.get(ORIGINAL) in orders:
            result.update_arg(1, orders[result.meta[ORIGINAL]])
    rewritten.recompile()


def _absorbed_classes(original: fx.Graph, rewritten: fx.Graph) -> set[type]:
    kept = {node.meta.get(ORIGINAL) for node in rewritten.nodes if REPLACES not in node.meta}
    fused = [node for node in original.nodes if name(node) in _ARITHMETIC and node not in kept]
    return {cls for node in fused for _, cls in node.meta.get("nn_module_stack", {}).values()}
