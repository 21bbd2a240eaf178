"""The sinusoidal timestep embedding."""

import math
from typing import Any

import torch
from torch import Tensor

from ditfuse import reference
from ditfuse._core.checks import FLOATS, Checks, is_integer
from ditfuse._core.define import define
from ditfuse._core.spec import (
    Sharding,
    Spec,
    leading_axes,
)


def _fake(
    t: Tensor, dim: int, max_period: float, out_dtype: torch.dtype | None, **others: Any
) -> Tensor:
    shift = others["downscale_freq_shift"]
    checks = Checks("timestep_embedding", "t", t)
    if t.dtype not in FLOATS and not is_integer(t.dtype):
        checks.fail(f"t must hold integers or floats of 16 bits or more, got {t.dtype}")
    if not 0 <= dim < 2**31:
        checks.fail(f"dim must be from 0 to 2^31 - 1, got {dim}")
    if not 0 < max_period < math.inf:
        checks.fail(f"max_period must be positive and finite, got {max_period}")
    if dim > 1 and dim // 2 == shift:
        checks.fail(f"downscale_freq_shift must differ from dim // 2, got {shift} for dim {dim}")
    if out_dtype is not None and out_dtype not in FLOATS:
        checks.fail(f"out_dtype must be float16, bfloat16 or float32, got {out_dtype}")
    return t.new_empty((*t.shape, dim), dtype=out_dtype or torch.float32)


def _reference(out_dtype: torch.dtype | None, **others: Any) -> Tensor:
    return reference.timestep_embedding(out_dtype=out_dtype or torch.float32, **others)


_embed = define(
    Spec(
        name="timestep_embedding",
        fake=_fake,
        reference=_reference,
        sharding=Sharding(leading_axes(whole=0)),
        takes_float64=True,
    )
)

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def timestep_embedding(
    t: Tensor,
    dim: int,
    flip_sin_to_cos: bool = False,
    downscale_freq_shift: float = 0.0,
    scale: float = 1.0,
    max_period: float = 10000,
    *,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Sines, then cosines, of `scale * t * max_period ** (-i / (dim // 2 - downscale_freq_shift))`.

    `t` has any shape and any integer or floating dtype. The result is `[*t.shape, dim]`; an odd
    `dim` ends in a column of zeros.
    """
    if isinstance(t, Tensor) and t.dtype in _FLOAT8:
        t = t.float()
    return _embed.call(t, dim, flip_sin_to_cos, downscale_freq_shift, scale, max_period, out_dtype)
