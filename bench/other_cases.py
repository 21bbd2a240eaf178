"""Activations, the timestep embedding and patch embedding."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ditfuse
from bench import peers
from bench.case import Case, Inputs, random


def _gelu(approximate: str, rows: int, width: int) -> Case:
    return Case(
        "gelu",
        approximate,
        rows,
        width,
        lambda count: (random(1, count, width),),
        lambda ops, x: ops.gelu(x, approximate=approximate),
        partial(F.gelu, approximate=approximate),
    )


def _gelu_into_join(rows: int, width: int) -> Case:
    """A FLUX single block appends the activation to the attention output."""

    def joined(x: Tensor) -> Tensor:
        return x.new_empty(1, x.shape[1], width + width // 4)[..., width // 4 :]

    def fused(ops: Any, x: Tensor) -> Any:
        options = {"out": joined(x)} if ops is ditfuse else {}
        return ops.gelu(x, approximate="tanh", **options)

    def eager(x: Tensor) -> Tensor:
        return joined(x).copy_(F.gelu(x, approximate="tanh"))

    return Case("gelu", "out=", rows, width, lambda count: (random(1, count, width),), fused, eager)


def _gated(op: str, rows: int, width: int, halves: bool) -> Case:
    def inputs(count: int) -> Inputs:
        if halves:
            return random(count, 2 * width).chunk(2, -1)
        return random(count, width), random(count, width)

    activation = F.silu if op == "silu_mul" else F.gelu
    return Case(
        op,
        "halves" if halves else "",
        rows,
        width,
        inputs,
        lambda ops, a, b: getattr(ops, op)(a, b),
        lambda a, b: activation(a) * b,
    )


def _eager_timestep(t: Tensor, dim: int) -> Tensor:
    frequencies = torch.exp(-math.log(10000) * torch.arange(dim // 2, device=t.device) / (dim // 2))
    angles = t[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1)


def _timestep(rows: int, dim: int) -> Case:
    return Case(
        "timestep",
        "",
        rows,
        dim,
        lambda count: (torch.rand(count) * 1000, dim),
        lambda ops, t, dim: ops.timestep_embedding(t, dim, True),
        _eager_timestep,
        {"sglang": peers.sglang_timestep},
        writes_only=True,
    )


def _patch(form: str, rows: int, patch: tuple[int, ...], grid: tuple[int, int] | None) -> Case:
    """Eager is the convolution. `grid` is a frame's size in patches; None passes patch rows."""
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
    yield _gelu("tanh", 32760, 8960)
    yield _gelu("tanh", 4608, 12288)
    yield _gelu("none", 32760, 8960)
    yield _gelu_into_join(4608, 12288)
    yield _gated("silu_mul", 4608, 18432, halves=True)
    yield _gated("silu_mul", 4224, 10240, halves=False)
    yield _gated("silu_mul", 4096, 3420, halves=False)
    yield _gated("silu_mul", 4096, 3420, halves=True)
    yield _gated("gelu_mul", 4608, 18432, halves=True)
    yield _timestep(16384, 8192)
    yield _timestep(27280, 256)
    yield _timestep(1, 256)
    yield _patch("GLM-4V rows", 4096, (3, 2, 14, 14), None)
    yield _patch("Wan latent", 32760, (16, 1, 2, 2), (30, 52))
