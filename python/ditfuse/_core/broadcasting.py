"""How each kind of operand lines up with the activation, for the checks, reference and sharding.

A rule gives, for each axis of an operand, the activation's axis that it runs along. csrc has the
same rules for real tensors, and the property tests hold the two together.
"""

from collections.abc import Sequence

from torch import Tensor

Axes = list[int | None]
"""None marks an axis that has no counterpart in the activation."""


def trailing_axes(own_rank: int, rank: int) -> Axes:
    """PyTorch's broadcasting. An operand with too many axes gets negative ones, and never fits."""
    return list(range(rank - own_rank, rank))


def is_per_frame(own_rank: int, rank: int) -> bool:
    """Whether a modulation is [B, F, 1, D] beside [B, S, D], with one row for every S/F tokens."""
    return rank == 3 and own_rank == 4


def is_per_sample(own_rank: int, rank: int) -> bool:
    """Whether a modulation is [B, D] beside [B, S, D]."""
    return rank == 3 and own_rank == 2


def modulation_axes(own_rank: int, rank: int) -> Axes:
    if is_per_frame(own_rank, rank):
        return [0, None, None, 2]
    return [0, 2] if is_per_sample(own_rank, rank) else trailing_axes(own_rank, rank)


def choice_axes(own_rank: int, rank: int) -> Axes:
    """Of the rows that an index picks from, [..., R, D]."""
    return [None if axis == rank - 2 else axis for axis in trailing_axes(own_rank, rank)]


def index_axes(own_rank: int, rank: int) -> Axes:
    return trailing_axes(own_rank, rank - 1)


def rotary_axes(own_rank: int, rank: int) -> Axes:
    """Of cos and sin beside [..., S, H, d]. A matrix has one row a token, for all heads."""
    return [rank - 3, rank - 1] if own_rank == 2 else trailing_axes(own_rank, rank)


def fits(own: Sequence[int], axes: Axes, shape: Sequence[int]) -> bool:
    return all(
        axis is None or (axis >= 0 and (size == 1 or size == shape[axis]))
        for size, axis in zip(own, axes, strict=True)
    )


def align(operand: Tensor, axes: Axes, rank: int) -> Tensor:
    """Inserts the axes that the operand skips, after which PyTorch's broadcasting applies."""
    first = axes[0] if axes else None
    for axis in range(rank if first is None else first, rank):
        if axis not in axes:
            operand = operand.unsqueeze(axis - (first or 0))
    return operand
