"""A copy of a Dynamo graph, with the edits that the passes make to it."""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor, fx, nn
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.fx.proxy import GraphAppendingTracer

from ditfuse._core.dynamo_private import copy_source, evaluate, expression_of, hint
from ditfuse.integrations.rewriter import calls
from ditfuse.integrations.rewriter.effects import (
    draws_by_layout,
    is_barrier,
    memory_of,
    note_hidden_aliases,
    written_by,
)
from ditfuse.integrations.rewriter.nodes import (
    CASTS,
    EXAMPLE,
    VIEWS,
    constant,
    dtype,
    first,
    is_tensor,
    name,
    rank,
    same_sizes,
    shape,
    value,
)

ORIGINAL = "ditfuse_original"
"""The key of `Node.meta` for the node of the captured graph that a node must agree with."""
REPLACES = "ditfuse_replaces"
"""The key of `Node.meta` that marks a node which computes that value in a new way."""

# These have no side effects and draw no random numbers, so they may be moved or deleted.
_PURE = (
    CASTS
    | VIEWS
    | {"size", "cat", "stack", "flip", "repeat", "empty_like", "zeros_like", "resolve_conj"}
    | {"add", "sub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal", "addcmul"}
    | {"mean", "sum", "var", "std", "var_mean", "std_mean", "norm", "normalize", "layer_norm"}
    | {"rms_norm", "silu", "gelu", "sigmoid", "tanh", "erf", "exp", "cos", "sin", "linear"}
    | {"view_as_complex", "complex", "floordiv", "and_", "repeat_interleave", "broadcast_tensors"}
    | {"group_norm", "movedim", "moveaxis", "interpolate", "pad"}
)


_MAY_COPY = {"reshape", "view", "flatten", "ravel", "contiguous"}


class Graph:
    def __init__(self, module: fx.GraphModule) -> None:
        note_hidden_aliases(module.graph.nodes)
        self.fx = fx.Graph()
        copies: dict[Node, Node] = {}
        self.output = self.fx.output(self.fx.graph_copy(module.graph, copies))
        for original, node in copies.items():
            node.meta[ORIGINAL] = original
            copy_source(original, node)
        self.inputs = [node for node in self.fx.nodes if node.op == "placeholder"]
        tensors = [value(node) for node in self.fx.nodes if is_tensor(node)]
        self.needs_gradients = any(tensor.grad_fn is not None for tensor in tensors)
        self.has_new_strides = False
        self.has_images = False  # whether any of those may be channels-last
        self.draws_by_layout = any(map(draws_by_layout, self.fx.nodes))
        self.writes = {
            node: memory
            for node in self.fx.nodes
            if (memory := set().union(*map(memory_of, written_by(node))))
        }
        # In a later call the inputs may overlap, and no guard would notice.
        shared = [
            node for node in self.inputs if not isinstance(node.meta.get(EXAMPLE), nn.Parameter)
        ]
        given = set().union(*map(memory_of, shared))
        for written in self.writes.values():
            written |= given if written & given else set()
        self._barriers = [node for node in self.fx.nodes if is_barrier(node)]
        self.has_barriers = bool(self._barriers)
        self.changes_grad_mode = self.needs_gradients and self.has_barriers
        self._fake_mode: Any = tensors[0].fake_mode if tensors else None  # type: ignore[attr-defined]
        self._sizes: dict[Any, Node] = {}
        self._replacements: dict[Node, Node] = {}
        self._cursor = self.output

    def nodes(self) -> Iterator[Node]:
        """Yields the nodes in order, but for those that lose their last user on the way."""
        return (node for node in list(self.fx.nodes) if node.users)

    def insert_before(self, node: Node) -> None:
        self._cursor = node

    def call(self, target: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Node:
        """Adds a call of a function, or of a method by name. Arguments may be symbolic sizes."""
        args, kwargs = map_aggregate((args, kwargs), self.size)
        with self.fx.inserting_before(self._cursor):
            kind = "call_method" if isinstance(target, str) else "call_function"
            node = self.fx.create_node(kind, target, args, kwargs)
        examples, keywords = map_arg((args, kwargs), value)
        function = getattr(Tensor, target) if isinstance(target, str) else target
        with self._fake_mode, torch.no_grad():
            node.meta[EXAMPLE] = function(*examples, **keywords)
        return node

    def item(self, node: Node, index: Any) -> Node:
        return self.call(operator.getitem, node, index)

    def cast(self, node: Node, to: torch.dtype) -> Node:
        return node if dtype(node) == to else self.call("to", node, to)

    def reshape(self, node: Node, sizes: tuple[Any, ...]) -> Node:
        return node if same_sizes(shape(node), sizes) else self.call("reshape", node, sizes)

    def with_rank(self, node: Node, axes: int) -> Node:
        """Adds the leading axes that broadcasting would."""
        return node if rank(node) == axes else self.item(node, (None,) * (axes - rank(node)))

    def size(self, size: Any) -> Any:
        """Turns a symbolic size into a number, or a node that computes it from the inputs."""
        if not isinstance(size, SymInt):
            return size
        if (number := constant(size)) is not None:
            return number
        expression = expression_of(size)
        if expression not in self._sizes:
            tracer = GraphAppendingTracer(self.fx)
            # A tensor's sizes are read only here, so no later node is kept alive for its size.
            with self.fx.inserting_after(self.inputs[-1]):
                anchor = self.fx.call_function(operator.pos, (0,))
            with self.fx.inserting_before(anchor):
                symbols = {s: self._symbol(s, tracer) for s in expression.free_symbols}
                self._sizes[expression] = evaluate(expression, symbols).node
            self.fx.erase_node(anchor)
            self._sizes[expression].meta[EXAMPLE] = size
        return self._sizes[expression]

    def _symbol(self, symbol: Any, tracer: GraphAppendingTracer) -> fx.Proxy:
        for node in self.inputs:
            example = node.meta.get(EXAMPLE)
            sizes = example.shape if isinstance(example, Tensor) else [example]
            for axis, size in enumerate(sizes):
                if isinstance(size, SymInt) and expression_of(size) == symbol:
                    proxy = fx.Proxy(node, tracer)
                    return proxy.size(axis) if isinstance(example, Tensor) else proxy
        raise LookupError(f"no input of the graph has the size {symbol}")

    def writers(self, *nodes: Node) -> list[Node]:
        """The nodes that write to the memory of any of these."""
        memory = set().union(*map(memory_of, nodes)) if self.writes else set()
        return [write for write, written in self.writes.items() if memory & written]

    def is_output(self, node: Node) -> bool:
        # The example of a view still has the storage of the node that its base replaced.
        bases = [self.view_path(result, VIEWS)[0] for result in self.output.all_input_nodes]
        return any(memory_of(node) & memory_of(n) for n in (*bases, *self.output.all_input_nodes))

    def can_replace(
        self, result: Node, operands: Collection[Any], own_writes: Collection[Node] = ()
    ) -> bool:
        """Whether `result` may be computed from `operands` in one step, at its own position.

        That reads the operands later than the original does, so nothing may write to them or to the
        values in between, except for `own_writes`, which are replaced too.
        """
        writes = {node: memory for node, memory in self.writes.items() if node not in own_writes}
        if not writes and not self._barriers:
            return True
        if any(node > result and memory & memory_of(result) for node, memory in writes.items()):
            return False
        pending, seen = [result, *own_writes], set()
        while pending:
            node = pending.pop()
            if node in seen or (not (memory := memory_of(node)) and node not in own_writes):
                continue
            seen.add(node)
            if any(node < write < result and memory & written for write, written in writes.items()):
                return False
            if node not in operands:
                if node in writes or any(node < barrier < result for barrier in self._barriers):
                    return False
                pending += node.all_input_nodes
        return True

    def delay_users(self, early: Node, late: Node, operands: Collection[Node]) -> bool:
        """Moves what depends on `early` behind `late`, so that one call there can compute both.

        `operands` are what that call needs for `late`. Returns False, with nothing moved, if one of
        them depends on `early`, or if moving could change a result.
        """
        moved = {early: None}
        node = early.next
        while node is not late:
            if node in self.writes or node in self._barriers:
                return False
            if any(operand in moved for operand in node.all_input_nodes):
                moved[node] = None
            node = node.next
        if any(operand in moved for operand in operands):
            return False
        del moved[early]
        if any(not is_pure(node) or name(node) == "linear" for node in moved):
            return False
        for node in reversed(moved):
            late.append(node)
        return True

    def replace(self, old: Node, new: Node) -> None:
        """Deletes `old`, and whatever only it needed."""
        if not same_sizes(shape(old), shape(new)) or dtype(old) != dtype(new):
            raise AssertionError(f"{value(new)} cannot stand for {value(old)}")
        order = axis_order(old)
        if order != axis_order(new):
            if self.draws_by_layout or self._write_could_show_strides(old):
                new = self.call(calls.in_order, new, order)
            else:
                self.has_new_strides = True
        if ORIGINAL in old.meta:
            new.meta.setdefault(ORIGINAL, old.meta[ORIGINAL])
            new.meta[REPLACES] = True
        old.replace_all_uses_with(new)
        self._replacements[old] = new
        self.erase(old)

    def _write_could_show_strides(self, changed: Node) -> bool:
        """Strides decide whether `reshape` or `contiguous` copies, and a later write shows that."""
        return bool(self.writes) and any(
            write > node
            for node in self.fx.nodes
            if node > changed and name(node) in _MAY_COPY
            for write in self.writers(node, *node.all_input_nodes)
        )

    def current(self, node: Node) -> Node:
        """The node, or the one that has replaced it."""
        return self.current(self._replacements[node]) if node in self._replacements else node

    def erase(self, node: Node) -> None:
        operands = node.all_input_nodes
        if self._cursor is node:
            self._cursor = node.next
        self.writes.pop(node, None)
        self.fx.erase_node(node)
        for operand in operands:
            self.erase_if_unused(operand)

    def erase_if_unused(self, node: Node) -> None:
        is_in_graph = node.prev.next is node
        is_cached = node in self._sizes.values()
        if is_in_graph and not (node.users or is_cached or node in self.writes) and is_pure(node):
            self.erase(node)

    def view_path(self, node: Node, kinds: Collection[str]) -> tuple[Node, list[Node]]:
        """Goes back through nodes of these kinds. Returns where they start, and them in order."""
        path: list[Node] = []
        while name(node) in kinds and isinstance(first(node), Node):
            path.insert(0, node)
            node = first(node)
        return node, path

    def replay(self, path: list[Node], start: Node) -> Node:
        """Applies a path of views to another tensor. Casts are left out."""
        for step in path:
            if name(step) not in CASTS:
                # The other tensor's strides may not allow a `view`.
                target = "reshape" if name(step) == "view" else step.target
                start = self.call(target, start, *step.args[1:], **step.kwargs)
        return start


def is_pure(node: Node) -> bool:
    return name(node) in _PURE or node.target in calls.PURE


def axis_order(node: Node) -> list[int]:
    """The axes from outermost to innermost in memory. Those of size 1 keep their places."""
    sizes, strides = (list(map(hint, numbers)) for numbers in (shape(node), value(node).stride()))
    if None in sizes or None in strides:  # They depend on a tensor's values.
        return list(range(len(sizes)))
    return order_in_memory(sizes, strides)


def order_in_memory(sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    longer = [axis for axis, size in enumerate(sizes) if size != 1]
    ordered = iter(sorted(longer, key=lambda axis: -strides[axis]))
    return [next(ordered) if axis in longer else axis for axis in range(len(sizes))]


def suits_kernels(node: Node) -> bool:
    """Whether a contiguous result serves as well as the node's own layout.

    A convolution's channels-last tensors do not. A transposed stream of tokens does, because it
    only comes from a patch embedding, and every matrix product would have to copy it.
    """
    return rank(node) == 3 or axis_order(node)[-1] == rank(node) - 1
