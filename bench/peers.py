"""SGLang's and Liger's kernels. Each is imported when used, and left out if that fails."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]
EPS = 1e-6


def sglang_rmsnorm(x: Tensor, weight: Tensor) -> Call:
    from sglang.kernels.ops.layernorm.norm import rmsnorm

    def call() -> Tensor:
        out = torch.empty_like(x)
        rmsnorm(x, weight, out)
        return out

    return call


def liger_rmsnorm(x: Tensor, weight: Tensor) -> Call:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return lambda: LigerRMSNormFunction.apply(x, weight, EPS, 0.0, "llama", False)  # not in place


def liger_modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Call:
    """Modulation that the whole batch shares is a LayerNorm's weight and bias."""
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    return lambda: LigerLayerNormFunction.apply(x, 1 + scale.flatten(), shift.flatten(), EPS)


def sglang_modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Call:
    from sglang.kernels.kda_kernels.layernorm_modulate_triton import fused_layernorm_modulate_raw

    scale, shift = scale[:, 0], shift[:, 0]
    return lambda: fused_layernorm_modulate_raw(x, scale, shift, EPS)


def sglang_gate_add(residual: Tensor, update: Tensor, gate: Tensor) -> Call:
    from sglang.kernels.kda_kernels.residual_gate_add_jit import residual_gate_add_cuda

    gate = gate.contiguous()
    return lambda: residual_gate_add_cuda(residual, update, gate)


def sglang_timestep(t: Tensor, dim: int) -> Call:
    from sglang.kernels.ops.diffusion.modulate.timestep_embedding_jit import timestep_embedding

    return lambda: timestep_embedding(t, dim, True)


def sglang_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor
) -> Call:
    from sglang.kernels.ops.diffusion.rope.qknorm_rope_jit import fused_qknorm_rope_out_of_place

    if cos.shape[-1] == q.shape[-1]:
        cos, sin = cos[:, ::2], sin[:, ::2]
    table = torch.cat([cos, sin], -1)
    positions = torch.arange(len(table), device=q.device)
    q, k = q[0], k[0]

    def call() -> tuple[Tensor, Tensor]:
        q_out, k_out = torch.empty_like(q), torch.empty_like(k)
        fused_qknorm_rope_out_of_place(
            q, k, q_out, k_out, q_weight, k_weight, table, positions, is_neox=False
        )
        return q_out, k_out

    return call
