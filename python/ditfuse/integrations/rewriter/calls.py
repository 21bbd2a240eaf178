"""The functions that a rewritten graph calls, beside the ops themselves."""

import functools
from typing import Any

import torch
from torch import Tensor

from ditfuse._core.dynamo_private import IS_TRANSFORMED
from ditfuse._core.torch_private import is_recording
from ditfuse.integrations import layouts, products
from ditfuse.integrations.joins import is_plain_inference
from ditfuse.ops import fp8
from ditfuse.ops.activation import gelu, gelu_mul, silu_mul
from ditfuse.ops.channels import bias_residual_add, channel_rmsnorm, group_norm, upsample_nearest
from ditfuse.ops.norm import fused_norm_scale_shift, fused_scale_residual_norm_scale_shift, rmsnorm
from ditfuse.ops.residual import residual_gate_add
from ditfuse.ops.rope import qk_norm_rope

Maybe = Tensor | None

QUANTIZE = torch.ops.ditfuse.fp8_quantize.default
"""What the forward of an FP8 Linear leaves in a captured graph, ahead of its product."""


def norm_heads(x: Tensor, weight: Maybe, bias: Maybe, out: Maybe = None, **settings: Any) -> Tensor:
    """`qk_norm_rope` of one tensor."""
    pair = None if out is None else (out, None)
    return qk_norm_rope(x, None, weight, None, q_bias=bias, out=pair, **settings)[0]


def joined(whole: Tensor, *parts: Tensor) -> Tensor:
    """Returns `whole`. Naming the parts that were written into it keeps them ahead of its users."""
    return whole


def in_order(x: Tensor, order: list[int]) -> Tensor:
    """x, with its axes in this order in memory."""
    if x.dim() in (4, 5) and order == sorted(order) and is_plain_inference(x):
        return layouts.to_contiguous(x)
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])


def power(base: Any, exponent: Any) -> Any:
    return base**exponent


def minus_one(device: torch.device) -> Tensor:
    """A constant that eager calls share, to save a launch. A recorded graph makes its own."""
    return _minus_one.__wrapped__(device) if is_recording() else _minus_one(device)


@functools.cache
def _minus_one(device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # Training may have to save it later.
        return torch.full((1,), -1.0, dtype=torch.float32, device=device)


def outer_and(queries: Tensor, keys: Tensor) -> Tensor:
    """`queries[..., :, None] & keys[..., None, :]`, with its rows padded.

    PyTorch broadcasts one element at a time, so this packs eight booleans into each element.
    """
    count = keys.shape[-1]
    padded = keys.new_zeros((*keys.shape[:-1], (count + 7) // 8 * 8))
    padded[..., :count] = keys
    product = queries.long().unsqueeze(-1) * padded.view(torch.int64).unsqueeze(-2)
    return product.contiguous().view(torch.bool)[..., :count]


KERNELS: dict[Any, str] = {
    rmsnorm: "norm",
    fused_norm_scale_shift: "norm",
    fused_scale_residual_norm_scale_shift: "residual with norm",
    residual_gate_add: "gated residual",
    norm_heads: "QK-norm or rotation",
    qk_norm_rope: "QK-norm or rotation",
    silu_mul: "activation",
    gelu_mul: "activation",
    gelu: "activation",
    group_norm: "norm",
    channel_rmsnorm: "norm",
    bias_residual_add: "bias or residual",
    upsample_nearest: "upsampling",
    fp8.quantize: "quantisation",
    fp8.rmsnorm: "norm to FP8",
    fp8.fused_norm_scale_shift: "norm to FP8",
    fp8.fused_scale_residual_norm_scale_shift: "residual with norm to FP8",
    fp8.silu_mul: "activation to FP8",
    fp8.gelu_mul: "activation to FP8",
    fp8.gelu: "activation to FP8",
}
"""The calls that launch a kernel of ours, and what `explain` names them."""

PURE = {
    *KERNELS,
    joined,
    in_order,
    layouts.to_channels_last,
    layouts.join_channels,
    outer_and,
    torch.ops.ditfuse.rmsnorm.default,
    products.linear_gelu,
    QUANTIZE,
    IS_TRANSFORMED,
}
