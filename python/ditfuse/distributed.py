"""DTensor sharding rules. `import ditfuse.distributed` registers them.

An op runs with no communication on shards of the axes that its spec names. An operand that is
broadcast along the sharded axis is replicated, and its gradient is partial.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from ditfuse._core.backward import BackwardOperator
from ditfuse._core.broadcasting import Axes
from ditfuse._core.operator import OPERATORS, Operator
from ditfuse._core.spec import Arguments, Sharding

Strategy = tuple[list[Placement], list[Placement | None]]


def _placement(axes: Axes, shape: Sequence[int], axis: int) -> Placement:
    if axis in axes and shape[axes.index(axis)] > 1:
        return Shard(axes.index(axis))
    return Replicate()


def _forward_placements(
    sharding: Sharding, call: Arguments
) -> Iterator[tuple[Placement, dict[str, Any]]]:
    """The results' placement and the tensor arguments', for each way to run the op."""
    tensors = [name for name, argument in call.items() if hasattr(argument, "placements")]
    yield Replicate(), dict.fromkeys(tensors, Replicate())
    shape = tuple(call[tensors[0]].shape)
    for axis in sharding.axes(call, len(shape)):
        placements = {
            name: _placement(axes, call[name].shape, axis)
            for name in tensors
            if (axes := sharding.operand_axes(call, name, len(shape), axis)) is not None
        }
        if shape[axis] > 1 and len(placements) == len(tensors):
            yield Shard(axis), placements


def _results(
    operator: Operator[Any], placement: Placement, arguments: Arguments
) -> list[Placement]:
    results = [placement] * operator.result_count
    if "k" in arguments and arguments["k"] is None:  # An empty tensor stands for its result.
        results[1] = Replicate()
    return results


def _forward(operator: Operator[Any], *given: Any) -> list[Strategy]:
    arguments = operator.named(operator.with_defaults(given))
    return [
        (
            _results(operator, result, arguments),
            [inputs.get(name) for name in arguments][: len(given)],
        )
        for result, inputs in _forward_placements(operator.spec.sharding, arguments)
    ]


def _backward(operator: BackwardOperator, *given: Any) -> list[Strategy]:
    gradients, mask, arguments = operator.split(operator.named(operator.with_defaults(given)))
    selected = operator.selected(mask, arguments)
    strategies: list[Strategy] = []
    for result, inputs in _forward_placements(operator.spec.sharding, arguments):
        summed = {
            name: Partial() if result.is_shard() and not p.is_shard() else p
            for name, p in inputs.items()
        }
        outputs = [summed[name] if name in selected else Replicate() for name in operator.operands]
        pairs = zip(gradients, _results(operator.forward, result, arguments), strict=True)
        incoming = [None if gradient is None else placement for gradient, placement in pairs]
        everything = [*incoming, None, *(inputs.get(name) for name in arguments)]
        strategies.append((outputs, everything[: len(given)]))
    return strategies


for _operator in OPERATORS:
    _rule: Any = _backward if isinstance(_operator, BackwardOperator) else _forward
    for _name in (_operator.name, f"_{_operator.name}"):
        register_sharding(getattr(torch.ops.ditfuse, _name).default)(partial(_rule, _operator))
