"""Finds `residual + gate * update`."""

from dataclasses import dataclass

import torch
from torch.fx import Node

from ditfuse.integrations.rewriter import modulation
from ditfuse.integrations.rewriter.graph import Graph, suits_kernels
from ditfuse.integrations.rewriter.nodes import (
    UNROUNDED,
    after_narrowing,
    broadcasts_to,
    cast_input,
    dtype,
    holds,
    is_float,
    is_like,
    operands,
    rank,
    shape,
    source,
)
from ditfuse.ops.residual import residual_gate_add


@dataclass(frozen=True)
class Sum:
    result: Node
    residual: Node
    update: Node
    gate: Node | None = None
    product: Node | None = None

    def summands(self, graph: Graph) -> tuple[Node, Node]:
        """The ops give the sum the residual's shape and dtype."""
        residual = graph.cast(self.residual, dtype(self.result))
        if not is_like(residual, self.result):
            residual = graph.call("expand", residual, shape(self.result))
        return residual, self.update


def find_sum(graph: Graph, total: Node) -> Sum | None:
    """Reads an addition as a residual, with a gate if it has one."""
    if not is_float(total) or rank(total) < 2 or not suits_kernels(total):
        return None
    pairs = [
        (source(residual), term)
        for residual, term in operands(total, "add")
        if broadcasts_to(residual, total) and is_like(term, total)
    ]
    gated = [found for pair in pairs if (found := _gated(graph, total, *pair))]
    plain = [
        Sum(_rounded(total, residual), residual, source(term))
        for residual, term in pairs
        if is_like(residual, total)
    ]
    for found in gated + sorted(plain, key=lambda s: dtype(s.residual) != dtype(s.result)):
        if graph.can_replace(found.result, (found.residual, found.update, found.gate)):
            return found
    return None


def _rounded(total: Node, residual: Node) -> Node:
    """Includes a cast back to the residual's dtype."""
    narrowed = after_narrowing(total)
    return narrowed if dtype(narrowed) == dtype(residual) != dtype(total) else total


def _gated(graph: Graph, total: Node, residual: Node, product: Node) -> Sum | None:
    result = _rounded(total, residual)
    while len(product.users) == 1 and holds(dtype(product), dtype(result)):
        if (inner := cast_input(product)) is None:
            break
        product = inner
    if len(product.users) != 1 or not is_float(product):
        return None
    factors = [
        (update, gate)
        for update, gate in operands(product, "mul")
        if is_like(update, total) and broadcasts_to(gate, total)
    ]
    if not factors:
        return None
    update, gate = max(factors, key=lambda pair: modulation.has_table(graph, pair[1], total))
    return Sum(result, residual, source(update), gate, product)


def fuse_gated_residuals(graph: Graph) -> None:
    for node in graph.nodes():
        found = find_sum(graph, node)
        if found is None or found.product is None:
            continue
        graph.insert_before(found.result)
        residual, update = found.summands(graph)
        gates = modulation.as_arguments(graph, "gate", found.gate, found.result)
        # This op rounds the product to its factors' dtype, which must stay what it was.
        key = "gate_table" if "gate_table" in gates else "gate"
        wanted = torch.float32 if UNROUNDED in found.product.meta else dtype(found.product)
        if dtype(update) != wanted:
            gates[key] = graph.cast(gates[key], wanted)  # type: ignore[arg-type]
        new = graph.call(residual_gate_add, residual=residual, update=update, **gates)
        graph.replace(found.result, new)
