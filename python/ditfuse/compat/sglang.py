"""SGLang's names and quirks, so that its callers switch by changing an import."""

import torch
from torch import Tensor

import ditfuse
from ditfuse import fused_norm_scale_shift, fused_scale_residual_norm_scale_shift

__all__ = [
    "Glm4vVisionPatchEmbed",
    "can_use_residual_gate_add_cuda",
    "fused_norm_scale_shift",
    "fused_scale_residual_norm_scale_shift",
    "residual_gate_add_cuda",
    "rmsnorm",
    "timestep_embedding",
]

_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def rmsnorm(input: Tensor, weight: Tensor, out: Tensor | None = None, eps: float = 1e-6) -> None:
    """Writes into `out`, or without one over `input`."""
    ditfuse.rmsnorm(input, weight, eps=eps, out=input if out is None else out)


def timestep_embedding(
    t: Tensor,
    dim: int,
    flip_sin_to_cos: bool = False,
    downscale_freq_shift: float = 0.0,
    scale: float = 1.0,
    max_period: float = 10000,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The result is float32 whatever `dtype` says, as SGLang's is."""
    return ditfuse.timestep_embedding(
        t, dim, flip_sin_to_cos, downscale_freq_shift, scale, max_period
    )


def residual_gate_add_cuda(residual: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    return ditfuse.residual_gate_add(residual, update, gate)


def can_use_residual_gate_add_cuda(residual: Tensor, update: Tensor, gate: Tensor) -> bool:
    """SGLang's narrow answer. `residual_gate_add_cuda` itself takes much more."""
    alike = all(
        t.is_contiguous() and t.device == residual.device and t.dtype == residual.dtype
        for t in (residual, update, gate)
    )
    one_row = (*(1 for _ in residual.shape[:-1]), *residual.shape[-1:])
    return (
        alike
        and residual.is_cuda
        and residual.dtype in _KERNEL_DTYPES
        and residual.dim() >= 2
        and update.shape == residual.shape
        and gate.shape in (residual.shape, one_row)
    )


class Glm4vVisionPatchEmbed(ditfuse.nn.PatchEmbed):
    def __init__(
        self,
        patch_size: int = 14,
        temporal_patch_size: int = 2,
        in_channels: int = 3,
        hidden_size: int = 1536,
    ) -> None:
        super().__init__(in_channels, hidden_size, (temporal_patch_size, patch_size, patch_size))
        self.patch_size = patch_size
        self.temporal_patch_size = temporal_patch_size
        self.in_channels = in_channels
        self.hidden_size = hidden_size

    def copy_conv3d_weight_to_linear(self) -> None:
        """Does nothing: the product reads the convolution's live weight."""

    def forward(self, x: Tensor) -> Tensor:
        width = self.in_channels * self.temporal_patch_size * self.patch_size**2
        return super().forward(x.reshape(-1, width))


def _is_supported_rmsnorm_hidden_size(hidden_size: int) -> bool:
    """SGLang's callers ask before they call `rmsnorm`, which here takes every width."""
    return hidden_size > 0


def _rmsnorm_kernel_class(hidden_size: int) -> str:
    """The name of the kernel that SGLang would pick. It has no bearing on what runs here."""
    if hidden_size <= 256:
        return "RMSNormWarpKernel"
    is_half = hidden_size == 512 or (hidden_size >= 2048 and hidden_size % 512 == 0)
    return "RMSNormHalfKernel" if is_half else "RMSNormKernel"
