"""Everything that Python has to know about one native op."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor

from ditfuse._core import broadcasting
from ditfuse._core.broadcasting import Axes
from ditfuse._core.checks import result_like

Results = TypeVar("Results")

Arguments = Mapping[str, Any]
"""One call's arguments, under the names that the schema gives them."""

# An operand's gradient names the forward results that depend on the operand.
FIRST: tuple[int, ...] = (0,)
SECOND: tuple[int, ...] = (1,)
BOTH = FIRST + SECOND


@dataclass(frozen=True)
class Gradient:
    """Describes the native op `<name>_backward`."""

    operands: Mapping[str, tuple[int, ...]]
    """The arguments that it returns a gradient for, in order."""
    ignored: Callable[[Arguments], Collection[str]] = lambda call: ()
    """The operands that a call does not use at all."""
    unread: Callable[[Arguments, set[str]], Collection[str]] = lambda call, wanted: ()
    """The operands that the wanted gradients do not depend on, and that need not be saved."""
    identity: str | None = None
    """An operand whose gradient is the incoming one, so that no kernel has to copy it."""
    empty: Callable[[str, Tensor], Tensor] = lambda name, operand: result_like(operand)
    """Given an operand and its name, a tensor with the strides that its gradient has."""


def _broadcast_axes(call: Arguments, name: str, rank: int, axis: int) -> Axes | None:
    return broadcasting.trailing_axes(len(call[name].shape), rank)


@dataclass(frozen=True)
class Sharding:
    """How the op runs on shards of its first argument, with no communication."""

    axes: Callable[[Arguments, int], Iterable[int]]
    """Given the call and the first argument's rank, the axes that may be sharded."""
    operand_axes: Callable[[Arguments, str, int, int], Axes | None] = _broadcast_axes
    """Given the call, an operand's name, that rank and the sharded axis, the axes that the operand
    runs along, or None if the operand rules this sharding out."""


def leading_axes(whole: int) -> Callable[[Arguments, int], range]:
    """Every axis but the last `whole`, which the op reduces or rotates along."""
    return lambda call, rank: range(rank - whole)


def modulated_axes(call: Arguments, name: str, rank: int, axis: int) -> Axes | None:
    """`Sharding.operand_axes` for an op with a gate, scale or shift, their tables and an index."""
    shape = call[name].shape
    if name == "index":
        return broadcasting.index_axes(len(shape), rank)
    if name.removesuffix("_table") not in ("gate", "scale", "shift"):
        return broadcasting.trailing_axes(len(shape), rank)
    if call["index"] is not None and not name.endswith("_table"):
        return broadcasting.choice_axes(len(shape), rank)
    if broadcasting.is_per_frame(len(shape), rank) and axis == 1 and shape[1] > 1:
        return None  # Shards of the tokens need not end where frames do.
    return broadcasting.modulation_axes(len(shape), rank)


@dataclass(frozen=True, kw_only=True)
class Spec(Generic[Results]):
    """`fake` and `reference` are called with the schema's arguments as keywords."""

    name: str
    fake: Callable[..., Results]
    """Checks the arguments and returns empty results."""
    reference: Callable[..., Any]
    """Computes the results in plain PyTorch."""
    sharding: Sharding
    gradient: Gradient | None = None
    """Without one, gradients come from differentiating the reference."""
    takes_float64: bool = False
    inference_only: bool = False
    """Whether the op refuses an argument that needs a gradient."""
