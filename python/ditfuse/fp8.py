"""Ops that return FP8 with a scale for each row, and the product that reads it. For inference."""

from ditfuse.ops.fp8 import (
    Quantized,
    fused_norm_scale_shift,
    fused_scale_residual_norm_scale_shift,
    gelu,
    gelu_mul,
    quantize,
    rmsnorm,
    silu_mul,
)
from ditfuse.ops.fp8_linear import linear

__all__ = [
    "Quantized",
    "fused_norm_scale_shift",
    "fused_scale_residual_norm_scale_shift",
    "gelu",
    "gelu_mul",
    "linear",
    "quantize",
    "rmsnorm",
    "silu_mul",
]
