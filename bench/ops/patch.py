"""Patch embedding, beside the convolution that models use and a plain `F.linear`."""

import math
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import ditfuse
from bench.case import Case, Inputs, random


def _patch(form: str, rows: int, patch: tuple[int, ...], grid: tuple[int, int] | None) -> Case:
    """`grid` is a frame's size in patches. If it is None, the input is already cut into rows."""
    width = 1536

    def inputs(count: int) -> Inputs:
        if grid is None:
            x = random(count, math.prod(patch))
        elif count < math.prod(grid):
            x = random(1, *patch[:-1], patch[-1] * count)
        else:
            x = random(1, patch[0], count // math.prod(grid), *(2 * side for side in grid))
        return x, random(width, *patch) / math.sqrt(math.prod(patch)), random(width)

    def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if grid is None:
            return F.conv3d(x.view(-1, *patch), weight, bias, patch[1:]).view(-1, width)
        return F.conv3d(x, weight, bias, patch[1:]).flatten(2).transpose(1, 2).contiguous()

    def linear(*operands: Tensor) -> Any:
        return lambda: ditfuse.reference.patch_embed(*operands)

    def fused(ops: Any, *operands: Tensor) -> Any:
        return ops.patch_embed(*operands)

    return Case("patch_embed", form, rows, width, inputs, fused, convolve, {"linear": linear})


def cases() -> Iterator[Case]:
    yield _patch("GLM-4V rows", 4096, (3, 2, 14, 14), None)
    yield _patch("Wan latent", 32760, (16, 1, 2, 2), (30, 52))
