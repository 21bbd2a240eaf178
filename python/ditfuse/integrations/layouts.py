"""Moves images between layouts, and builds a convolution's padded input in place. For inference.

A padding is as `F.pad` takes it: the amounts before and after the last axis come first.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ditfuse._core.images import empty_channels_last
from ditfuse.ops.patch import transpose_images


def to_channels_last(x: Tensor) -> Tensor:
    if x.stride(1) == 1 or x.numel() == 0:
        return x
    return transpose_images(x).view(x.shape[0], *x.shape[2:], x.shape[1]).movedim(-1, 1)


def to_contiguous(x: Tensor) -> Tensor:
    """`x.contiguous()`, with a tiled transposition if x is channels-last."""
    rows = x.movedim(1, -1)
    if x.is_contiguous() or not rows.is_contiguous():
        return x.contiguous()
    # Seen as an image whose channels are x's positions, this is the same transposition.
    return transpose_images(rows.flatten(1, -2).unsqueeze(2)).view(x.shape)


def join_channels(*parts: Tensor) -> Tensor:
    """`cat` along axis 1, channels-last. PyTorch vectorises `cat` only for contiguous parts."""
    return torch.cat([to_channels_last(part).movedim(1, -1) for part in parts], -1).movedim(-1, 1)


def _padded_axes(rank: int, padding: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    return zip(range(rank - 1, 1, -1), padding[::2], padding[1::2], strict=False)


def empty_padded(x: Tensor, padding: Sequence[int]) -> Tensor:
    shape = list(x.shape)
    for axis, before, after in _padded_axes(x.dim(), padding):
        shape[axis] += before + after
    return empty_channels_last(x, shape)


def interior(padded: Tensor, padding: Sequence[int]) -> Tensor:
    for axis, before, after in _padded_axes(padded.dim(), padding):
        padded = padded.narrow(axis, before, padded.shape[axis] - before - after)
    return padded


def fill_padding(padded: Tensor, padding: Sequence[int], replicate: bool, filled: Tensor) -> Tensor:
    """Fills the margins with zeros or with the nearest values, and returns `padded`.

    `filled` is its interior. Naming that keeps this call behind the one that writes it.
    """
    for axis, before, after in _padded_axes(padded.dim(), padding):
        # A margin spans the other axes' margins too, so the last axis filled sets the corners.
        end = padded.shape[axis] - after
        for start, size, edge in ((0, before, before), (end, after, end - 1)):
            if size and replicate:
                padded.narrow(axis, start, size).copy_(padded.narrow(axis, edge, 1))
            elif size:
                padded.narrow(axis, start, size).zero_()
    return padded
