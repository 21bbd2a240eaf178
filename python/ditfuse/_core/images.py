"""The layouts of images and videos, [N, C, *space], as in csrc/binding/channels.cpp."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def is_channels_last(x: Tensor) -> bool:
    """False with one channel or one position, where the two layouts are the same in memory."""
    return x.stride(1) == 1 and x.shape[1] > 1 and math.prod(x.shape[2:]) > 1


def empty_channels_last(like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    shape = like.shape if shape is None else shape
    order = (0, *range(2, len(shape)), 1)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def empty_images_like(x: Tensor) -> Tensor:
    return empty_channels_last(x) if is_channels_last(x) else x.new_empty(x.shape)
