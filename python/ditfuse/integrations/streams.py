"""Pieces of a block: what happens to a stream of tokens between attention and the MLP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ditfuse.integrations import mlps
from ditfuse.integrations.formulas import LAYER_NORM, eps_of
from ditfuse.integrations.fp8_inputs import Fp8
from ditfuse.integrations.joins import is_plain_inference
from ditfuse.integrations.quantized import Fp8Activation
from ditfuse.ops import fp8 as fp8_ops
from ditfuse.ops.norm import fused_norm_scale_shift, fused_scale_residual_norm_scale_shift
from ditfuse.ops.residual import residual_gate_add

Maybe = Tensor | None

_HALF_MAX = torch.finfo(torch.float16).max


def norm(
    layer: Any, x: Tensor, scale: Maybe = None, shift: Maybe = None, fp8: Fp8 = None, **options: Any
) -> Any:
    """`layer(x) * (1 + scale) + shift`, for a layer that fits LAYER_NORM or RMS_NORM.

    `fp8` is what the result's readers want (see `fp8_inputs`), and may make it an Fp8Activation.
    """
    weight, bias, kind, eps = _settings(layer)
    if scale is not None and x.dim() == 3 and scale.shape[0] > x.shape[0]:  # one prompt for all
        x = x.expand(scale.shape[0], -1, -1)
    operands = x, weight, bias, scale, shift, kind, eps
    if fp8 is None:
        return fused_norm_scale_shift(*operands, **options)
    return Fp8Activation(
        *fp8_ops.fused_norm_scale_shift(*operands, **options, min_scale=fp8), x.dtype
    )


def add_and_norm(
    layer: Any,
    residual: Tensor,
    update: Tensor,
    gate: Maybe = None,
    scale: Maybe = None,
    shift: Maybe = None,
    fp8: Fp8 = None,
    **options: Any,
) -> tuple[Any, Tensor]:
    """`norm` of `residual + gate * update`, and that sum."""
    weight, bias, kind, eps = _settings(layer)
    residual, update = _summands(residual, update)
    operands = residual, update, gate, weight, bias, scale, shift, kind, eps
    if fp8 is None:
        return fused_scale_residual_norm_scale_shift(*operands, **options)
    normed, total = fp8_ops.fused_scale_residual_norm_scale_shift(
        *operands, **options, min_scale=fp8
    )
    return Fp8Activation(*normed, update.dtype), total


def add(residual: Tensor, update: Tensor, gate: Tensor, **options: Any) -> Tensor:
    return residual_gate_add(*_summands(residual, update), gate, **options)


def add_to_parts(parts: Sequence[Tensor], update: Tensor, gate: Tensor) -> Tensor:
    """`add` for a residual that is `cat(parts, 1)`, with a gate that all its tokens share."""
    if len(parts) == 1:
        return add(parts[0], update, gate)
    alike = all(part.dtype == update.dtype and len(part) == len(update) for part in parts)
    if not (alike and is_plain_inference(update, gate)):
        return add(torch.cat(tuple(parts), 1), update, gate)
    total, counts = update.new_empty(update.shape), [part.shape[1] for part in parts]
    for part, rows, out in zip(parts, update.split(counts, 1), total.split(counts, 1), strict=True):
        residual_gate_add(part, rows, gate, out=out)
    return total


def finish(
    layer: Any,
    mlp: Any,
    residual: Tensor,
    attended: Tensor,
    modulation: Sequence[Tensor],
    index: Maybe = None,
) -> Tensor:
    """What follows attention. `modulation` is its gate, then the MLP's shift, scale and gate."""
    return finish_next(layer, mlp, residual, [attended], modulation, index)


def finish_next(
    layer: Any,
    mlp: Any,
    residual: Tensor,
    attended: list[Tensor],
    modulation: Sequence[Tensor],
    index: Maybe = None,
) -> Tensor:
    """`finish` for the first of a joint attention's results.

    That one is removed from the list, so that it is freed before the MLP, where memory peaks.
    """
    gate, shift, scale, mlp_gate = modulation
    fp8, up, down = mlps.plan(mlp)
    update = attended.pop(0)
    x, residual = add_and_norm(layer, residual, update, gate, scale, shift, fp8, index=index)
    del update
    x = up(x)
    x = down(x)
    return add(residual, x, as_rows(mlp_gate), index=index)


def as_rows(modulation: Tensor) -> Tensor:
    """[B, D] as [B, 1, D]."""
    return modulation.unsqueeze(1) if modulation.dim() == 2 else modulation


def clip_half(x: Tensor) -> Tensor:
    return x.clamp(-_HALF_MAX, _HALF_MAX) if x.dtype == torch.float16 else x


def _settings(layer: Any) -> tuple[Maybe, Maybe, str, float]:
    if LAYER_NORM.is_computed_by(layer):
        return layer.weight, layer.bias, "layer", eps_of(layer)
    return layer.weight, None, "rms", eps_of(layer)


def _summands(residual: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
    """With the shape and dtype of their sum."""
    if residual.shape != update.shape:
        shape = torch.broadcast_shapes(residual.shape, update.shape)
        residual, update = residual.expand(shape), update.expand(shape)
    if residual.dtype == update.dtype:
        return residual, update
    dtype = torch.promote_types(residual.dtype, update.dtype)
    # The norm's result takes the update's dtype, to which autocast would round it anyway.
    autocasts = not update.is_meta and torch.is_autocast_enabled(update.device.type)
    return residual.to(dtype), update if autocasts else update.to(dtype)
