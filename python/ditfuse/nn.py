"""Modules that load the state dicts of the ones they replace."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ditfuse._core.torch_private import has_hooks
from ditfuse.ops.channels import group_norm
from ditfuse.ops.norm import rmsnorm
from ditfuse.ops.patch import embeds_patches, patch_embed
from ditfuse.ops.timestep import timestep_embedding

__all__ = ["GroupNorm", "PatchEmbed", "RMSNorm", "Timesteps"]


class RMSNorm(nn.Module):
    """Replaces `torch.nn.RMSNorm` over one axis, and its namesakes in diffusers and transformers.

    `eps=None` means float32's machine epsilon, as it does to PyTorch for these dtypes.
    """

    def __init__(
        self,
        dim: int | Sequence[int],
        eps: float | None = 1e-6,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shape = (dim,) if isinstance(dim, int) else tuple(dim)
        if len(shape) != 1:
            raise ValueError(f"ditfuse.nn.RMSNorm: dim must be one axis, got {list(shape)}")
        self.dim = shape[0]
        self.eps = torch.finfo(torch.float32).eps if eps is None else eps
        weight = torch.ones(shape, device=device, dtype=dtype)
        self.weight: nn.Parameter | None
        self.register_parameter("weight", nn.Parameter(weight) if elementwise_affine else None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        if self.weight is None and x.shape[-1] != self.dim:
            raise ValueError(f"ditfuse.nn.RMSNorm: x must end in {self.dim}, got {list(x.shape)}")
        return rmsnorm(x, self.weight, eps=self.eps)

    def extra_repr(self) -> str:
        return f"{self.dim}, eps={self.eps}, elementwise_affine={self.weight is not None}"


class GroupNorm(nn.GroupNorm):
    """Replaces `torch.nn.GroupNorm`, and with `silu=True` also the SiLU that follows it."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        silu: bool = False,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self.silu = silu

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps, silu=self.silu)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, silu={self.silu}"


class Timesteps(nn.Module):
    """Replaces diffusers' `Timesteps`."""

    def __init__(
        self,
        num_channels: int,
        flip_sin_to_cos: bool = False,
        downscale_freq_shift: float = 0.0,
        scale: float = 1.0,
        max_period: float = 10000,
    ) -> None:
        super().__init__()
        self.num_channels = num_channels
        self.flip_sin_to_cos = flip_sin_to_cos
        self.downscale_freq_shift = downscale_freq_shift
        self.scale = scale
        self.max_period = max_period

    def forward(self, timesteps: Tensor) -> Tensor:
        return timestep_embedding(
            timesteps,
            self.num_channels,
            self.flip_sin_to_cos,
            self.downscale_freq_shift,
            self.scale,
            self.max_period,
        )

    def extra_repr(self) -> str:
        return f"{self.num_channels}, flip_sin_to_cos={self.flip_sin_to_cos}"


def _is_plain(module: nn.Conv2d | nn.Conv3d) -> bool:
    """Whether calling the module would do no more than embed patches with its weight and bias."""
    return (
        type(module) in (nn.Conv2d, nn.Conv3d)
        and embeds_patches(module)
        and "forward" not in module.__dict__
        and not has_hooks(module)
    )


class PatchEmbed(nn.Module):
    """Patch rows, images or videos to tokens, with the convolution held as `proj`.

    A `patch_size` of one or two numbers makes `proj` a Conv2d, and one of three a Conv3d. Once
    `proj` is wrapped or hooked (LoRA, offloading), it is called, as the convolution that it is.
    """

    def __init__(
        self,
        in_channels: int,
        embed_dim: int,
        patch_size: int | Sequence[int],
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        patch = (patch_size,) * 2 if isinstance(patch_size, int) else tuple(patch_size)
        if len(patch) not in (2, 3):
            raise ValueError(
                f"ditfuse.nn.PatchEmbed: patch_size must have 2 or 3 axes, got {list(patch)}"
            )
        self.patch_shape = (in_channels, *patch)
        convolution = nn.Conv2d if len(patch) == 2 else nn.Conv3d
        self.proj: nn.Conv2d | nn.Conv3d = convolution(
            in_channels,
            embed_dim,
            patch,  # type: ignore[arg-type]
            stride=patch,  # type: ignore[arg-type]
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self.register_load_state_dict_pre_hook(_accept_bare_convolution)  # type: ignore[no-untyped-call]

    def forward(self, x: Tensor) -> Tensor:
        if _is_plain(self.proj):
            return patch_embed(x, self.proj.weight, self.proj.bias)
        images = x.unflatten(1, self.patch_shape) if x.dim() == 2 else x
        tokens: Tensor = self.proj(images).flatten(2).transpose(1, 2).contiguous()
        return tokens.squeeze(1) if x.dim() == 2 else tokens


def _accept_bare_convolution(
    module: nn.Module, state: dict[str, Tensor], prefix: str, *unused: object
) -> None:
    """Wan's patch embedding is the convolution itself, so its keys have no `proj.`."""
    for name in ("weight", "bias"):
        if prefix + name in state and f"{prefix}proj.{name}" not in state:
            state[f"{prefix}proj.{name}"] = state.pop(prefix + name)
