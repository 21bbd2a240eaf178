"""Patch embedding: our gather, then PyTorch's matrix product."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ditfuse import reference
from ditfuse._checks import Checks
from ditfuse._operator import LIBRARY, Operator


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


_rows = Operator("patch_rows", _rows_fake, _rows_reference)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    checks = Checks("patch_embed", "x", x)
    checks.device("weight", weight)
    checks.floats(x=x, weight=weight, bias=bias)
    shape = weight.shape
    if len(shape) not in (4, 5):
        checks.fail(f"weight must be a Conv2d's or a Conv3d's, of 4 or 5 axes, got {list(shape)}")
    checks.shape("bias", bias, shape[:1])
    if x.dim() == 2:
        fits = x.shape[1] == math.prod(shape[1:])
    else:
        fits = x.dim() == len(shape) and x.shape[1] == shape[1]
        fits = fits and all(x.shape[i] >= shape[i] for i in range(2, len(shape)))
    if not fits:
        checks.fail(
            f"x must be patch rows [N, {math.prod(shape[1:])}], or [B, {shape[1]}, ...] of "
            f"{len(shape)} axes and at least one patch {list(shape[2:])}, got {list(x.shape)}"
        )
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and other.dtype != x.dtype and not _autocasts(x):
            checks.fail(f"{name} must have x's dtype, {x.dtype}, got {other.dtype}")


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
    _check(x, weight, bias)
    if x.dim() != 2:
        frames = weight.shape[2] if weight.dim() == 5 else 1
        x = _rows.call(x, frames, weight.shape[-2], weight.shape[-1])
    return F.linear(x, weight.flatten(1), bias)


LIBRARY.define("patch_embed(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor")
LIBRARY.impl("patch_embed", patch_embed, "CompositeImplicitAutograd")
