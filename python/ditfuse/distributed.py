"""DTensor sharding rules. `import ditfuse.distributed` registers them.

Every op works on the shards of any axis that it does not reduce or rotate along, with no
communication. An operand that is broadcast along that axis is replicated, and its gradient partial.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from ditfuse._backward import Arguments, BackwardOperator
from ditfuse._operator import OPERATORS, Operator

Strategy = tuple[list[Placement], list[Placement | None]]

_MODULATIONS = ("gate", "scale", "shift")
# How many of the first argument's last axes must stay whole; the usual answer is one.
_WHOLE_AXES = {"qk_norm_rope": 2, "timestep_embedding": 0}


def _shardable_axes(op: str, shape: tuple[int, ...]) -> list[int]:
    count = 1 if op == "patch_rows" else len(shape) - _WHOLE_AXES.get(op, 1)
    return [axis for axis in range(count) if shape[axis] > 1]


def _placement(name: str, arguments: Arguments, rank: int, axis: int) -> Placement | None:
    """Of one argument, when the activation is sharded along `axis`; None if it cannot be."""
    shape = arguments[name].shape
    # For each of the argument's axes, the activation's axis that it runs along.
    along: list[int | None] = list(range(rank - len(shape), rank))
    if name == "index":
        along = list(range(rank - 1 - len(shape), rank - 1))
    elif name in ("cos", "sin") and len(shape) == 2:
        along = [rank - 3, None]
    elif name in _MODULATIONS and arguments["index"] is not None:
        along[-2] = None
    elif name.removesuffix("_table") in _MODULATIONS and rank == 3 and len(shape) in (2, 4):
        if len(shape) == 4 and axis == 1 and shape[1] > 1:  # shards need not end where frames do
            return None
        along = [0]
    if axis in along and shape[along.index(axis)] > 1:
        return Shard(along.index(axis))
    return Replicate()


def _forward_placements(
    op: str, arguments: Arguments
) -> Iterator[tuple[Placement, dict[str, Any]]]:
    """The results' placement and the tensor arguments', for each way to run the op."""
    tensors = [name for name, argument in arguments.items() if hasattr(argument, "placements")]
    yield Replicate(), dict.fromkeys(tensors, Replicate())
    shape = tuple(arguments[tensors[0]].shape)
    k = arguments.get("k")
    for axis in _shardable_axes(op, shape):
        placements = {name: _placement(name, arguments, len(shape), axis) for name in tensors}
        if None not in placements.values() and (k is None or k.shape[axis] > 1):
            yield Shard(axis), placements


def _results(
    operator: Operator[Any], placement: Placement, arguments: Arguments
) -> list[Placement]:
    results = [placement] * operator.result_count
    if "k" in arguments and arguments["k"] is None:  # an empty tensor stands for it
        results[1] = Replicate()
    return results


def _forward(operator: Operator[Any], *given: Any) -> list[Strategy]:
    arguments = dict(zip(operator.names, operator.with_defaults(given), strict=True))
    return [
        (
            _results(operator, result, arguments),
            [inputs.get(name) for name in arguments][: len(given)],
        )
        for result, inputs in _forward_placements(operator.name, arguments)
    ]


def _backward(operator: BackwardOperator, *given: Any) -> list[Strategy]:
    gradients, mask, arguments = operator.split(operator.with_defaults(given))
    selected = operator.selected(mask, arguments)
    strategies: list[Strategy] = []
    for result, inputs in _forward_placements(operator.forward.name, arguments):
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
