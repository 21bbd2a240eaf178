"""Recognises a rotary embedding by running it on a few rows, instead of by its spelling.

Starting from a tensor x, we collect the nodes that only rearrange its channels, add them up, or
multiply them by tensors that come from elsewhere, the tables. Filling the tables with their own
element numbers then shows which entry multiplies which channel, and random values confirm it.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ditfuse import reference
from ditfuse._core.dynamo_private import hint
from ditfuse._core.torch_private import tree_leaves
from ditfuse.integrations.rewriter.effects import memory_of, written_by
from ditfuse.integrations.rewriter.graph import Graph
from ditfuse.integrations.rewriter.nodes import (
    CASTS,
    EXAMPLE,
    KERNEL_DTYPES,
    RESHAPES,
    SELECTIONS,
    after_narrowing,
    dtype,
    first,
    holds,
    is_float,
    is_tensor,
    name,
    rank,
    same_sizes,
    shape,
    source,
    value,
    width,
)

_PRODUCTS = {"mul", "mul_", "imul", "addcmul", "addcmul_"}
_MIXERS = SELECTIONS | {"view_as_complex", "flip", "sum"}
_LINEAR = (
    CASTS
    | RESHAPES
    | _PRODUCTS
    | _MIXERS
    | {"add", "add_", "iadd", "sub", "sub_", "isub", "neg", "cat", "stack", "transpose"}
    | {"view_as_real", "complex", "getattr", "empty_like", "zeros_like", "setitem", "copy_"}
)
_TABLE_DTYPES = (*KERNEL_DTYPES, torch.float64, torch.complex64, torch.complex128)
_MAX_NODES = 40
# The sizes differ, so that a node which mixes the leading axes up fails.
_LEADING_SIZES = (2, 3, 5)
# Element numbers start here, so that 0 and 1 keep their own meaning.
_FIRST_NUMBER = 2

Table = tuple[Node, int]
"""A tensor that the rotation multiplies by, and the rank that it is broadcast to."""


@dataclass(frozen=True)
class Entries:
    """Evenly spaced entries of each row of a table. A complex entry counts as two."""

    table: Table
    columns: range
    sign: int


@dataclass(frozen=True)
class Rotation:
    x: Node
    result: Node
    writes: list[Node]
    tables: list[Node]
    interleaved: bool
    rotary_dim: int
    # One item holds the whole table. Two are for the first and the second channel of each pair.
    cos: list[Entries]
    sin: list[Entries]


def find_rotation(graph: Graph, x: Node) -> Rotation | None:
    if not is_float(x) or rank(x) not in (3, 4) or not width(x):
        return None
    for end, region in _regions(x):
        probe = _Probe(x, region)
        try:
            found = probe.rotation(end) if probe.tables else None
        except (RuntimeError, IndexError, TypeError, ValueError):
            found = None  # The region does not work on other leading sizes.
        if found is None:
            continue
        result, writes = after_narrowing(end), [node for node in region if written_by(node)]
        tables = [table for table, _ in probe.tables]
        inside = {*region, end}
        is_closed = all(user in inside for node in region if node is not end for user in node.users)
        rounds_last = is_float(result) and all(
            holds(dtype(node), dtype(result)) for node in region if is_tensor(node)
        )
        outside = set().union(*map(memory_of, [x, *tables]))
        writes_inside = not any(graph.writes.get(write, outside) & outside for write in writes)
        if is_closed and rounds_last and writes_inside:
            probe.fix_sizes()
            return Rotation(x, result, writes, tables, *found)
    return None


def _regions(x: Node) -> Iterator[tuple[Node, list[Node]]]:
    """Yields each node of x's shape that could end a rotation, with the nodes that compute it."""
    reached: list[Node] = []
    pending, seen = sorted(x.users), set(x.users)
    while pending and len(reached) < _MAX_NODES:
        node = heapq.heappop(pending)
        if name(node) not in _LINEAR or not _keeps_leading_axes(node, x):
            continue
        others = [n for n in node.all_input_nodes if n is not x and n not in reached]
        if name(node) not in _PRODUCTS and any(map(memory_of, others)):
            continue
        reached.append(node)
        for user in node.users:
            if user not in seen:
                seen.add(user)
                heapq.heappush(pending, user)
        if is_tensor(node) and same_sizes(shape(node), shape(x)) and not value(node).is_complex():
            region = _needed_for(node, reached)
            if any(name(step) in _MIXERS for step in region):
                yield node, region


def _keeps_leading_axes(node: Node, x: Node) -> bool:
    leading = shape(x)[:-1]
    results = tree_leaves(node.meta.get(EXAMPLE))
    return name(node) == "setitem" or all(
        isinstance(result, Tensor) and same_sizes(result.shape[: len(leading)], leading)
        for result in results
    )


def _needed_for(end: Node, reached: list[Node]) -> list[Node]:
    needed = {end}
    memory: set[int] = set()
    for node in reversed(reached):
        if node in needed or any(memory_of(target) & memory for target in written_by(node)):
            needed.update([node, *node.all_input_nodes])
            memory = memory.union(*map(memory_of, node.all_input_nodes))
    return [node for node in reached if node in needed]


def _without_sign(node: Node) -> tuple[Node, int]:
    if name(node := source(node)) == "neg" and is_tensor(first(node)):
        table, sign = _without_sign(first(node))
        return table, -sign
    return node, 1


class _Probe:
    """Runs a region on the CPU in float64, with a few rows that share one row of each table."""

    def __init__(self, x: Node, region: list[Node]) -> None:
        self._x, self._region = x, region
        self._leading = _LEADING_SIZES[: rank(x) - 1]
        self._width = width(x) or 0
        self.tables: dict[Table, range] = {}  # the element numbers of each
        count = _FIRST_NUMBER
        for node in region:
            for operand in node.all_input_nodes:
                if operand is x or operand in region or not is_tensor(operand):
                    continue
                table = _without_sign(operand)[0], rank(node)
                if table not in self.tables and self._is_usable(table):
                    size = math.prod(self._row_shape(table))
                    self.tables[table] = range(count, count + size)
                    count += size
        self._numbers = torch.arange(count, dtype=torch.float64, device="cpu")

    def _is_usable(self, table: Table) -> bool:
        node = table[0]
        return (
            dtype(node) in _TABLE_DTYPES
            and value(node).device == value(self._x).device
            and None not in self._row_shape(table)
            and math.prod(self._row_shape(table)) <= 4 * self._width
        )

    def _row_shape(self, table: Table) -> tuple[int, ...]:
        node, axes = table
        sizes = ((1,) * (axes - rank(node)) + shape(node))[len(self._leading) :]
        return (*map(hint, sizes), *([2] if value(node).is_complex() else []))

    def fix_sizes(self) -> None:
        """The probe saw one value of each size along the channels, so the graph guards on those."""
        for node, axes in self.tables:
            list(map(int, shape(node)[max(len(self._leading) - axes + rank(node), 0) :]))
        for node in filter(is_tensor, self._region):
            list(map(int, shape(node)[len(self._leading) :]))

    def _run(self, end: Node, x: Tensor, entries: Tensor) -> Tensor:
        values: dict[Node, Any] = {self._x: x.expand(*self._leading, -1).contiguous()}
        for node in self._region:
            values[node] = self._step(node, values, entries)
            for got, example in zip(
                tree_leaves(values[node]), tree_leaves(node.meta.get(EXAMPLE)), strict=True
            ):
                if isinstance(got, Tensor) and got.shape != self._shape_for(example):
                    raise ValueError("the node does not treat all rows alike")
        return values[end]  # type: ignore[no-any-return]

    def _shape_for(self, example: Tensor) -> tuple[int, ...]:
        return (*self._leading, *map(hint, example.shape[len(self._leading) :]))

    def _step(self, node: Node, values: dict[Node, Any], entries: Tensor) -> Any:
        def look_up(operand: Node) -> Any:
            if operand in values:
                return values[operand]
            if isinstance(operand.meta.get(EXAMPLE), torch.SymInt):
                return hint(operand.meta[EXAMPLE])
            if not is_tensor(operand) or (_without_sign(operand)[0], rank(node)) not in self.tables:
                raise TypeError("the operand cannot be a table")
            base, sign = _without_sign(operand)
            numbers = self.tables[base, rank(node)]
            row = sign * entries[numbers.start : numbers.stop]
            row = row.view(self._row_shape((base, rank(node))))
            return torch.view_as_complex(row) if value(base).is_complex() else row

        kind = name(node)
        if kind in CASTS | RESHAPES:
            x, before = look_up(first(node)), value(first(node))
            changes_dtype = dtype(node) != before.dtype
            is_exact = dtype(node) in _TABLE_DTYPES and value(node).is_complex() == x.is_complex()
            if (
                not is_exact
                or value(node).device != before.device
                or (changes_dtype and kind in RESHAPES)
            ):
                raise TypeError("the node converts its input")
            # Later writes must reach the same tensors as in the model.
            if memory_of(node) != memory_of(first(node)):
                x = x.clone(memory_format=torch.contiguous_format)
            return x.view(self._shape_for(value(node)))
        if kind in ("empty_like", "zeros_like"):
            return torch.full_like(look_up(first(node)), math.nan if kind == "empty_like" else 0)
        args, kwargs = map_arg((node.args, node.kwargs), look_up)
        function: Any = (
            getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
        )
        return function(*args, **kwargs)

    def _response(self, end: Node, channels: Tensor) -> Tensor:
        """The signed element number that each channel gets, when these channels of x are 1."""
        x = torch.zeros(self._width, dtype=torch.float64, device="cpu")
        x[channels] = 1
        return self._run(end, x, self._numbers).flatten(0, -2)[0]

    def rotation(self, end: Node) -> tuple[bool, int, list[Entries], list[Entries]] | None:
        channels = torch.arange(self._width, device="cpu")
        reached = self._response(end, channels[:1]).nonzero().flatten().tolist()
        if len(reached) != 2 or reached[0] != 0:
            return None
        interleaved = reached[1] == 1
        # A channel that is not rotated passes a 1 through.
        size = 2 * (
            int((self._response(end, channels[::2])[::2] != 1).sum()) if interleaved else reached[1]
        )
        a, b = (channels[0:size:2], channels[1:size:2]) if interleaved else channels[:size].chunk(2)
        from_a, from_b = self._response(end, a), self._response(end, b)
        cos, sin = torch.empty(2, size, dtype=torch.float64, device="cpu")
        cos[a], cos[b], sin[a], sin[b] = from_a[a], from_b[b], -from_b[a], from_a[b]
        found = self._locate(cos, sin, a, b)
        if found is None or not self._confirm(end, cos, sin, interleaved):
            return None
        return interleaved, size, *found

    def _locate(
        self, cos: Tensor, sin: Tensor, a: Tensor, b: Tensor
    ) -> tuple[list[Entries], list[Entries]] | None:
        per_pair = torch.equal(cos[a], cos[b]) and torch.equal(sin[a], sin[b])
        found = []
        for numbers in (cos, sin):
            whole = self._entries(numbers[a] if per_pair else numbers)
            parts = [whole] if whole or per_pair else [self._entries(numbers[c]) for c in (a, b)]
            if None in parts:
                return None
            found.append([part for part in parts if part])
        return found[0], found[1]

    def _entries(self, signed: Tensor) -> Entries | None:
        sign = 1 if signed[0] > 0 else -1
        numbers = (signed * sign).tolist()
        step = numbers[1] - numbers[0] if len(numbers) > 1 else 1
        for table, own in self.tables.items():
            if own.start <= numbers[0] and numbers[-1] < own.stop and step >= 1:
                run = range(int(numbers[0]), int(numbers[-1]) + 1, int(step))
                if list(run) == numbers:
                    columns = range(run.start - own.start, run.stop - own.start, run.step)
                    return Entries(table, columns, sign)
        return None

    def _confirm(self, end: Node, cos: Tensor, sin: Tensor, interleaved: bool) -> bool:
        random: Any = {
            "generator": torch.Generator().manual_seed(0),
            "dtype": torch.float64,
            "device": "cpu",
        }
        x = torch.randn(*self._leading, self._width, **random)
        entries = torch.randn(len(self._numbers), **random)
        cos, sin = (entries[numbers.abs().long()] * numbers.sign() for numbers in (cos, sin))
        expected, _ = reference.qk_norm_rope(
            x,
            None,
            None,
            None,
            cos,
            sin,
            norm_type=None,
            interleaved=interleaved,
            rotary_dim=len(cos),
        )
        return torch.allclose(self._run(end, x, entries), expected, rtol=0, atol=1e-12)
