"""The ops in plain PyTorch: what the kernels compute, and what runs where there is no kernel.

Arithmetic is float32, or float64 if an operand is, and for the timestep embedding. The arguments
are those of the top-level functions, without `out`, and are not checked here.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ditfuse._core.broadcasting import align, is_per_frame, modulation_axes, rotary_axes
from ditfuse._core.images import is_channels_last

__all__ = [
    "bias_residual_add",
    "channel_rmsnorm",
    "fp8_quantize",
    "fused_norm_scale_shift",
    "fused_scale_residual_norm_scale_shift",
    "gelu",
    "gelu_mul",
    "group_norm",
    "patch_embed",
    "patch_rows",
    "qk_norm_rope",
    "residual_gate_add",
    "rmsnorm",
    "silu_mul",
    "timestep_embedding",
    "upsample_nearest",
]


def _arithmetic_dtype(*operands: Tensor | float | None) -> torch.dtype:
    wide = any(isinstance(t, Tensor) and t.dtype == torch.float64 for t in operands)
    return torch.float64 if wide else torch.float32


def _has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type != "mps"


def _result(value: Tensor, like: Tensor) -> Tensor:
    return value.to(like.dtype).contiguous()


def _normalize(
    h: Tensor, weight: Tensor | None, bias: Tensor | None, norm_type: str, eps: float
) -> Tensor:
    if norm_type not in ("layer", "rms"):
        raise ValueError(
            f"ditfuse.reference: norm_type must be 'layer' or 'rms', got {norm_type!r}"
        )
    if norm_type == "layer":
        h = h - h.mean(-1, keepdim=True)
    h = h * torch.rsqrt((h * h).mean(-1, keepdim=True) + eps)
    if weight is not None:
        h = h * weight.to(h.dtype)
    if bias is not None and norm_type == "layer":
        h = h + bias.to(h.dtype)
    return h


def _spread(operand: Tensor, x: Tensor) -> Tensor:
    """Turns the per-sample and per-frame forms into ones that broadcast against x."""
    if is_per_frame(operand.dim(), x.dim()):
        per_frame = x.shape[1] // operand.shape[1] if operand.shape[1] != 0 else 0
        return operand.expand(-1, -1, per_frame, -1).flatten(1, 2)
    return align(operand, modulation_axes(operand.dim(), x.dim()), x.dim())


def _pick(rows: Tensor, index: Tensor, x: Tensor) -> Tensor:
    """rows[..., index, :] for every token, with a row of NaN for an index out of range."""
    count = rows.shape[-2]
    index = index.long()
    index = torch.where((index >= 0) & (index < count), index, count).expand(x.shape[:-1])
    rows = F.pad(rows, (0, 0, 0, 1), value=math.nan).expand(*x.shape[:-2], -1, -1)
    return rows.gather(-2, index.unsqueeze(-1).expand(*index.shape, rows.shape[-1]))


def _modulation(
    rows: Tensor | None,
    table: Tensor | None,
    index: Tensor | None,
    x: Tensor,
    dtype: torch.dtype | None = None,
) -> Tensor | None:
    """rows[index] + table, in `dtype` if one is given."""
    if rows is not None:
        rows = rows.to(dtype or rows.dtype)
        rows = _spread(rows, x) if index is None else _pick(rows, index, x)
    if table is None:
        return rows
    table = _spread(table.to(dtype or table.dtype), x)
    return table if rows is None else rows + table


def _modulate(y: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    if scale is not None:
        y = y * (1 + scale)
    return y if shift is None else y + shift


def rmsnorm(input: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6) -> Tensor:
    h = input.to(_arithmetic_dtype(input, weight))
    return _result(_normalize(h, weight, None, "rms", eps), input)


def fused_norm_scale_shift(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    norm_type: str,
    eps: float = 1e-5,
    *,
    scale_table: Tensor | None = None,
    shift_table: Tensor | None = None,
    index: Tensor | None = None,
) -> Tensor:
    dtype = _arithmetic_dtype(x, weight, bias, scale, shift, scale_table, shift_table)
    y = _modulate(
        _normalize(x.to(dtype), weight, bias, norm_type, eps),
        _modulation(scale, scale_table, index, x, dtype),
        _modulation(shift, shift_table, index, x, dtype),
    )
    return _result(y, x)


def fused_scale_residual_norm_scale_shift(
    residual: Tensor,
    x: Tensor,
    gate: Tensor | float | None,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    norm_type: str,
    eps: float = 1e-5,
    *,
    gate_table: Tensor | None = None,
    scale_table: Tensor | None = None,
    shift_table: Tensor | None = None,
    index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    dtype = _arithmetic_dtype(
        residual, x, gate, weight, bias, scale, shift, gate_table, scale_table, shift_table
    )
    rows = gate if isinstance(gate, Tensor) else None
    factor = _modulation(rows, gate_table, index, x, dtype)
    update = x.to(dtype)
    if factor is not None:
        update = factor * update
    elif gate is not None:
        update = update * gate
    h = residual.to(dtype) + update
    if index is not None and rows is None:
        # An index out of range spoils both results, whichever operand it was meant for.
        choices = scale if scale is not None else shift
        assert choices is not None
        h = h + _pick(h.new_zeros(choices.shape[-2], 1), index, x)
    y = fused_norm_scale_shift(
        h,
        weight,
        bias,
        scale,
        shift,
        norm_type,
        eps,
        scale_table=scale_table,
        shift_table=shift_table,
        index=index,
    )
    return _result(y, x), _result(h, residual)


def residual_gate_add(
    residual: Tensor,
    update: Tensor,
    gate: Tensor | None,
    *,
    gate_table: Tensor | None = None,
    index: Tensor | None = None,
) -> Tensor:
    factor = _modulation(gate, gate_table, index, residual)
    return _result(residual + (update if factor is None else update * factor), residual)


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
    # An angle of 1000 in float32 is already off by 3e-5, so the kernels form it in float64 too.
    dtype = torch.float64 if _has_float64(t.device) else torch.float32
    half = dim // 2
    columns = torch.arange(half, dtype=dtype, device=t.device)
    frequencies = torch.exp(columns * -math.log(max_period) / (half - downscale_freq_shift))
    angles = t.to(dtype).unsqueeze(-1) * (frequencies * scale)
    halves = [angles.cos(), angles.sin()] if flip_sin_to_cos else [angles.sin(), angles.cos()]
    return F.pad(torch.cat(halves, -1), (0, dim % 2)).to(out_dtype).contiguous()


def patch_rows(x: Tensor, patch: Sequence[int]) -> Tensor:
    """[B, C, *space] as [B, S, C * prod(patch)], one row a patch."""
    axes = len(patch)
    for axis, size in enumerate(patch):
        x = x.unfold(2 + axis, size, size)
    rows = x.movedim(1, 1 + axes).flatten(1 + axes).flatten(1, axes)
    return rows.clone(memory_format=torch.contiguous_format)


def patch_embed(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x if x.dim() == 2 else patch_rows(x, weight.shape[2:])
    return F.linear(rows, weight.flatten(1), bias)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, size: int) -> Tensor:
    def split(channels: Tensor) -> tuple[Tensor, Tensor]:
        if interleaved:
            return channels[..., 0::2], channels[..., 1::2]
        return channels[..., : size // 2], channels[..., size // 2 :]

    def per_channel(table: Tensor) -> tuple[Tensor, Tensor]:
        table = align(table, rotary_axes(table.dim(), x.dim()), x.dim()).to(x.dtype)
        return split(table) if table.shape[-1] == size else (table, table)

    a, b = split(x[..., :size])
    (cos_a, cos_b), (sin_a, sin_b) = per_channel(cos), per_channel(sin)
    pairs = torch.stack([a * cos_a - b * sin_a, b * cos_b + a * sin_b], -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), x[..., size:]], -1)


def qk_norm_rope(
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    *,
    norm_type: str | None = "rms",
    interleaved: bool = True,
    eps: float = 1e-6,
    rotary_dim: int | None = None,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    dtype = _arithmetic_dtype(q, k, q_weight, k_weight, cos, sin, q_bias, k_bias)

    def side(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        h = x.to(dtype)
        if norm_type is not None:
            given = weight if weight is not None else bias
            across_heads = given is not None and given.shape[0] != x.shape[-1]
            h = _normalize(h.flatten(-2) if across_heads else h, weight, bias, norm_type, eps)
            h = h.reshape(x.shape)
        if cos is not None and sin is not None:
            h = _rotate(h, cos, sin, interleaved, x.shape[-1] if rotary_dim is None else rotary_dim)
        return h.to(x.dtype, memory_format=torch.contiguous_format, copy=True)

    return side(q, q_weight, q_bias), None if k is None else side(k, k_weight, k_bias)


def silu_mul(a: Tensor, b: Tensor) -> Tensor:
    dtype = _arithmetic_dtype(a, b)
    return _result(F.silu(a.to(dtype)) * b.to(dtype), a)


def gelu_mul(a: Tensor, b: Tensor, *, approximate: str = "none") -> Tensor:
    dtype = _arithmetic_dtype(a, b)
    return _result(F.gelu(a.to(dtype), approximate=approximate) * b.to(dtype), a)


def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return _result(F.gelu(x.to(_arithmetic_dtype(x)), approximate=approximate), x)


def _along_channels(parameter: Tensor, h: Tensor) -> Tensor:
    """[C] or [N, C], in h's dtype and with the axes that make it broadcast over [N, C, *space]."""
    return parameter.to(h.dtype)[(..., *[None] * (h.dim() - 2))]


def _plus(h: Tensor, bias: Tensor | None) -> Tensor:
    return h if bias is None else h + _along_channels(bias, h)


def _affine_silu(h: Tensor, weight: Tensor | None, bias: Tensor | None, silu: bool) -> Tensor:
    h = _plus(h if weight is None else h * _along_channels(weight, h), bias)
    return F.silu(h) if silu else h


def _channels_last_result(value: Tensor, like: Tensor) -> Tensor:
    return _result(value.movedim(1, -1), like).movedim(-1, 1)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    silu: bool = False,
    input_bias: Tensor | None = None,
) -> Tensor:
    h = _plus(input.to(_arithmetic_dtype(input, weight, bias, input_bias)), input_bias)
    groups = h.reshape(h.shape[0], num_groups, math.prod(h.shape[1:]) // num_groups)
    h = _affine_silu(_normalize(groups, None, None, "layer", eps).view(h.shape), weight, bias, silu)
    return _channels_last_result(h, input) if is_channels_last(input) else _result(h, input)


def channel_rmsnorm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    silu: bool = False,
    input_bias: Tensor | None = None,
) -> Tensor:
    h = _plus(input.to(_arithmetic_dtype(input, weight, bias, input_bias)), input_bias)
    h = _normalize(h.movedim(1, -1), None, None, "rms", eps).movedim(-1, 1)
    return _channels_last_result(_affine_silu(h, weight, bias, silu), input)


def bias_residual_add(
    input: Tensor, bias: Tensor | None = None, residual: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    h = _plus(input.to(_arithmetic_dtype(input, bias, residual)), bias)
    return _channels_last_result((h if residual is None else h + residual) * scale, input)


def upsample_nearest(input: Tensor, height: int = 2, width: int = 2, frames: int = 1) -> Tensor:
    # Widened so that the gradient, which sums over the copies, is rounded once.
    h = input.to(_arithmetic_dtype(input))
    for axis, factor in zip(range(-1, 1 - input.dim(), -1), (width, height, frames), strict=False):
        h = h.repeat_interleave(factor, axis)
    return _channels_last_result(h, input)


def fp8_quantize(
    x: Tensor, *, min_scale: float = 0.0, prefix: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`ditfuse.fp8.quantize`. The other functions there are this of a plain op's result."""
    rows = (x if prefix is None else torch.cat([prefix, x], -1)).float()
    largest = F.pad(rows.abs(), (0, 1)).amax(-1, keepdim=True)  # A row may have no columns.
    # On CUDA, PyTorch divides by a Python number by multiplying with its reciprocal.
    scale = largest / torch.full_like(largest, torch.finfo(torch.float8_e4m3fn).max)
    scale = scale.clamp(min=max(min_scale, torch.finfo(torch.float32).tiny))
    scale = torch.where(scale.isfinite(), scale, math.nan)
    return (rows / scale).to(torch.float8_e4m3fn).contiguous(), scale.contiguous()
