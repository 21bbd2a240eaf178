"""Turns a gate, scale or shift of the graph into the arguments that the ops take."""

from torch.fx import Node

from ditfuse._core.dynamo_private import hint
from ditfuse.integrations.rewriter.graph import Graph
from ditfuse.integrations.rewriter.nodes import (
    CASTS,
    SELECTIONS,
    VIEWS,
    cast_input,
    dtype,
    first,
    holds,
    is_float,
    is_like,
    name,
    operands,
    rank,
    shape,
    source,
    value,
)

Path = list[Node]


def _keeps_values(path: Path, result: Node) -> bool:
    """Whether the path's steps only rearrange, or round no more than its result's dtype does."""
    return all(
        cast_input(step) is not None and holds(dtype(step), dtype(result))
        if name(step) in CASTS
        else step.args[:1] == (first(step),) and not (is_float(first(step)) and _reinterprets(step))
        for step in path
    )


def _reinterprets(view: Node) -> bool:
    return name(view) == "view" and (not is_float(view) or dtype(view) != dtype(first(view)))


def one_plus(graph: Graph, factor: Node) -> tuple[Node, Path] | None:
    """If the factor is `1 + scale` followed by views, returns the scale and those views."""
    total, path = graph.view_path(factor, VIEWS | CASTS)
    for one, scale in operands(total, "add"):
        is_one = type(one) in (int, float) and one == 1
        if is_one and is_like(scale, total) and _keeps_values(path, factor):
            return scale, path
    return None


def as_arguments(graph: Graph, role: str, operand: Node | None, x: Node) -> dict[str, Node | None]:
    """The keywords for one of "gate", "scale" and "shift", which PyTorch broadcasts over x."""
    if operand is None:
        return {role: None}
    split = _split_table(graph, operand, x)
    found = {role: split[0], f"{role}_table": split[1]} if split else {role: source(operand)}
    # The ops would read a matrix as one row a sample, where PyTorch reads it as one row a token.
    return {key: graph.with_rank(n, rank(x)) if rank(n) > 1 else n for key, n in found.items()}


def has_table(graph: Graph, operand: Node, x: Node) -> bool:
    return _find_table(graph, operand, x) is not None


def _find_table(graph: Graph, operand: Node, x: Node) -> tuple[Node, Node, Node, Path] | None:
    if not is_like(operand, x):
        return None
    total, path = graph.view_path(operand, SELECTIONS | CASTS | {"squeeze", "unsqueeze"})
    for rows, table in operands(total, "add"):
        if is_like(rows, total) and is_float(table) and not is_like(table, total):
            rows, table = source(rows), source(table)
            # The kernel reads both where x is read, which may be long after their sum was.
            is_stable = not graph.writers(rows, table, total, operand)
            if is_stable and not graph.has_barriers and _keeps_values(path, operand):
                return total, rows, table, path
    return None


def _split_table(graph: Graph, operand: Node, x: Node) -> tuple[Node, Node] | None:
    """With a row for every token, `table + rows` is larger than x, so the kernel forms it."""
    found = _find_table(graph, operand, x)
    if found is None:
        return None
    total, rows, table, path = found
    table = graph.replay(path, graph.call("expand", table, shape(total)))
    # Shrinking the broadcast axes again keeps the table's gradient small.
    repeated = [hint(stride) == 0 for stride in value(table).stride()]
    table = graph.item(table, tuple(slice(1) if flag else slice(None) for flag in repeated))
    return graph.replay(path, rows), table
