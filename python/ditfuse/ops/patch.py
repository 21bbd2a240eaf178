"""Patch embedding: our gather, then PyTorch's matrix product."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ditfuse import reference
from ditfuse._core.checks import FLOATS, Checks
from ditfuse._core.define import define
from ditfuse._core.operator import LIBRARY
from ditfuse._core.spec import (
    Sharding,
    Spec,
)


def _rows_fake(x: Tensor, frames: int, height: int, width: int) -> Tensor:
    checks = Checks("patch_rows", "x", x)
    checks.floats(x=x)
    if x.dim() not in (4, 5):
        checks.fail(f"x must be [B, C, H, W] or [B, C, T, H, W], got {list(x.shape)}")
    patch = [frames, height, width]
    space = [x.shape[2] if x.dim() == 5 else 1, x.shape[-2], x.shape[-1]]
    if not all(1 <= size <= full for size, full in zip(patch, space, strict=True)):
        checks.fail(
            f"x must hold at least one patch of frames, height and width {patch}, "
            f"each 1 or more, got {list(x.shape)}"
        )
    tokens = math.prod(full // size for size, full in zip(patch, space, strict=True))
    return x.new_empty((x.shape[0], tokens, x.shape[1] * frames * height * width))


def _rows_reference(x: Tensor, frames: int, height: int, width: int) -> Tensor:
    return reference.patch_rows(x, (frames, height, width)[5 - x.dim() :])


_rows = define(
    Spec(
        name="patch_rows",
        fake=_rows_fake,
        reference=_rows_reference,
        # Shards of space need not end where patches do, which leaves only the batch.
        sharding=Sharding(lambda call, rank: [0]),
    )
)


def transpose_images(x: Tensor) -> Tensor:
    """[B, C, *space] as a contiguous [B, positions, C]: the rows of patches of one pixel."""
    return _rows.call(x.unsqueeze(2) if x.dim() == 3 else x, 1, 1, 1)


def _are_alike(x: Tensor, other: Tensor) -> bool:
    return isinstance(other, Tensor) and other.dtype == x.dtype and other.device == x.device


def _check_kinds(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    # The full checks take half as long as the product's launch.
    is_usual = isinstance(x, Tensor) and x.dtype in FLOATS and _are_alike(x, weight)
    if is_usual and (bias is None or _are_alike(x, bias)):
        return
    checks = Checks("patch_embed", "x", x)
    checks.device("weight", weight)
    checks.floats(x=x, weight=weight, bias=bias)
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and other.dtype != x.dtype and not _autocasts(x):
            checks.fail(f"{name} must have x's dtype, {x.dtype}, got {other.dtype}")


def _shape_problem(x: torch.Size, weight: torch.Size, bias: Tensor | None) -> str | None:
    if len(weight) not in (4, 5):
        return f"weight must be a Conv2d's or a Conv3d's, of 4 or 5 axes, got {list(weight)}"
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != weight[0]):
        return f"bias must have shape [{weight[0]}], got {list(bias.shape)}"
    if len(x) == 2:
        fits = x[1] == math.prod(weight[1:])
    else:
        fits = len(x) == len(weight) and x[1] == weight[1]
        fits = fits and x[2] >= weight[2] and x[3] >= weight[3] and x[-1] >= weight[-1]
    if fits:
        return None
    return (
        f"x must be patch rows [N, {math.prod(weight[1:])}], or [B, {weight[1]}, ...] of "
        f"{len(weight)} axes and at least one patch {list(weight[2:])}, got {list(x)}"
    )


def _autocasts(x: Tensor) -> bool:
    kind = x.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def embeds_patches(conv: torch.nn.Conv2d | torch.nn.Conv3d) -> bool:
    """Whether the convolution's settings are the ones that `patch_embed` stands for."""
    return (
        conv.stride == conv.kernel_size
        and conv.padding in ("valid", (0,) * len(conv.stride))
        and conv.dilation == (1,) * len(conv.stride)
        and conv.groups == 1
    )


def patch_embed(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A convolution whose stride equals its kernel, as a matrix product on the live weight.

    Patch rows [N, C·t·p·p] give [N, D]. Images [B, C, H, W] and videos [B, C, T, H, W] give tokens
    [B, S, D], dropping any remainder as the convolution does.
    """
    _check_kinds(x, weight, bias)
    kernel = weight.shape
    problem = _shape_problem(x.shape, kernel, bias)
    if problem is not None:
        Checks("patch_embed", "x", x).fail(problem)
    if x.dim() != 2:
        x = _rows.call(x, kernel[2] if len(kernel) == 5 else 1, kernel[-2], kernel[-1])
    return F.linear(x, weight.flatten(1), bias)


LIBRARY.define("patch_embed(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor")
LIBRARY.impl("patch_embed", patch_embed, "CompositeImplicitAutograd")
