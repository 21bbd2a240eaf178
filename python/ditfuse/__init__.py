"""Fused kernels for everything between the matrix products and convolutions of diffusion models."""

# This comes first, because it checks PyTorch's version before anything relies on it.
from ditfuse._core import extension as _extension  # isort: skip
from ditfuse import fp8, nn, reference
from ditfuse.integrations.api import accelerate, explain, restore
from ditfuse.integrations.compare import Comparison, compare
from ditfuse.ops.activation import gelu, gelu_mul, silu_mul
from ditfuse.ops.channels import bias_residual_add, channel_rmsnorm, group_norm, upsample_nearest
from ditfuse.ops.norm import fused_norm_scale_shift, fused_scale_residual_norm_scale_shift, rmsnorm
from ditfuse.ops.patch import patch_embed
from ditfuse.ops.residual import residual_gate_add
from ditfuse.ops.rope import qk_norm_rope
from ditfuse.ops.timestep import timestep_embedding

__version__: str = _extension.native.version

__all__ = [
    "Comparison",
    "accelerate",
    "bias_residual_add",
    "channel_rmsnorm",
    "compare",
    "explain",
    "fp8",
    "fused_norm_scale_shift",
    "fused_scale_residual_norm_scale_shift",
    "gelu",
    "gelu_mul",
    "group_norm",
    "nn",
    "patch_embed",
    "qk_norm_rope",
    "reference",
    "residual_gate_add",
    "restore",
    "rmsnorm",
    "silu_mul",
    "timestep_embedding",
    "upsample_nearest",
]
