"""The ops between the convolutions of VAEs and UNets. A row is one position of one sample."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from bench.case import BACKWARD, EPS, Case, Inputs, Training, random

GROUPS = 32
# The channels and sides in FLUX.1's decoder and SDXL's UNet at 1024², and in SD 1.5's at 512².
_DECODER = ((128, 1024), (256, 1024), (256, 512), (512, 256))
_SDXL = ((320, 128), (960, 128), (640, 64), (1920, 64), (1280, 32), (2560, 32))
_SD = ((320, 64), (640, 32), (1280, 16), (1920, 16), (1280, 8))


def _images(count: int, batch: int, channels: int, side: int, planar: bool = False) -> Tensor:
    """Of `side` columns, and with as many lines as make about `count` positions."""
    shape = (max(count // (batch * side), 1), min(count, side))
    if planar:
        return random(batch, channels, *shape)
    return random(batch, *shape, channels).movedim(-1, 1)


def _group_norm(batch: int, channels: int, side: int, planar: bool = False) -> Case:
    def inputs(count: int) -> Inputs:
        return _images(count, batch, channels, side, planar), random(channels), random(channels)

    return Case(
        "group_norm",
        f"silu, {'planar' if planar else 'channels-last'}, batch {batch}",
        batch * side * side,
        channels,
        inputs,
        lambda ops, x, weight, bias: ops.group_norm(x, GROUPS, weight, bias, EPS, silu=True),
        lambda x, weight, bias: F.silu(F.group_norm(x, GROUPS, weight, bias, EPS)),
        reads_twice=True,
    )


def _rmsnorm(frames: int, channels: int, height: int, width: int) -> Case:
    def eager(x: Tensor, weight: Tensor) -> Tensor:
        normed = F.normalize(x.float(), dim=1).to(x.dtype)
        return F.silu(normed * channels**0.5 * weight[:, None, None])

    return Case(
        "channel_rmsnorm",
        "silu",
        frames * height * width,
        channels,
        lambda count: (_images(count, frames, channels, width), random(channels)),
        lambda ops, x, weight: ops.channel_rmsnorm(x, weight, eps=0.0, silu=True),
        eager,
    )


def _residual(channels: int, side: int) -> Case:
    def inputs(count: int) -> Inputs:
        x, residual = (_images(count, 1, channels, side) for _ in range(2))
        return x, random(channels), residual

    def fused(ops: Any, *operands: Tensor) -> Any:
        return ops.bias_residual_add(*operands)

    def eager(x: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return x + bias[:, None, None] + residual

    return Case("bias_residual_add", "", side * side, channels, inputs, fused, eager)


def _upsample(channels: int, side: int) -> Case:
    return Case(
        "upsample_nearest",
        "2x2",
        side * side,
        channels,
        lambda count: (_images(count, 1, channels, side),),
        lambda ops, x: ops.upsample_nearest(x),
        lambda x: F.interpolate(x, scale_factor=2.0),
    )


def cases() -> Iterator[Case]:
    for planar in (False, True):
        for channels, side in _DECODER:
            yield _group_norm(1, channels, side, planar)
        for channels, side in (*_SDXL, *_SD):
            yield _group_norm(2, channels, side, planar)
        yield _group_norm(8, 320, 128, planar).trained(Training(BACKWARD, (0, 1, 2)))
    # The three upper levels of Wan's decoder at 480p.
    yield from (_rmsnorm(4, 96, 480, 832), _rmsnorm(4, 192, 240, 416), _rmsnorm(2, 384, 120, 208))
    yield from (_residual(128, 1024), _residual(96, 1024), _upsample(256, 512))
