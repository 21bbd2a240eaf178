"""Single layers that any model may hold. Each returns the dtype that its stock forward does."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ditfuse.integrations import formulas, streams
from ditfuse.integrations.formulas import eps_of, has_bias, is_plain, spans_one_axis
from ditfuse.integrations.fusion import fuses
from ditfuse.integrations.joins import linear_tanh_gelu
from ditfuse.integrations.sources import Source, TorchSource
from ditfuse.ops.norm import fused_norm_scale_shift, rmsnorm
from ditfuse.ops.patch import embeds_patches, patch_embed
from ditfuse.ops.timestep import timestep_embedding

_HALVES = (torch.float16, torch.bfloat16)
_UNUSUAL_NORM = {"it spans several axes, or has no eps": lambda norm: not spans_one_axis(norm)}
_UNUSUAL_RMS = _UNUSUAL_NORM | {"it has a bias": has_bias}


def _suits(norm: Any, x: Tensor) -> bool:
    """Whether our norm can take the place of one that is written as steps on the elements."""
    if not is_plain(x) or x.dim() == 0:
        return False
    # Such steps keep the order of permuted axes, and save no input for the backward.
    is_permuted = not x.is_contiguous() and any(a < b for a, b in itertools.pairwise(x.stride()))
    cannot_be_saved = not is_compiling() and torch.is_grad_enabled() and x.is_inference()
    broadcasts = norm.weight is not None and norm.weight.shape != x.shape[-1:]
    return not (is_permuted or cannot_be_saved or broadcasts)


def _rms_as(dtype: torch.dtype, norm: Any, x: Tensor) -> Any:
    if not _suits(norm, x):
        return NotImplemented
    return rmsnorm(x.to(torch.promote_types(x.dtype, dtype)), norm.weight, eps=eps_of(norm)).to(
        dtype
    )


def _half_or_wide(weight: Tensor, x: Tensor) -> torch.dtype:
    if weight.dtype in _HALVES:
        return weight.dtype
    return torch.promote_types(weight.dtype, x.dtype)


@fuses(formulas.TORCH_RMS, unless=_UNUSUAL_RMS)
def torch_rms_norm(norm: Any, x: Tensor) -> Any:
    # Which dtype autocast gives it depends on the device and on PyTorch's version.
    if x.is_meta or torch.is_autocast_enabled(x.device.type):
        return NotImplemented
    return _rms_as(x.dtype, norm, x) if x.shape[-1:] == norm.normalized_shape else NotImplemented


@fuses(formulas.DIFFUSERS_RMS, unless=_UNUSUAL_RMS)
def diffusers_rms_norm(norm: Any, hidden_states: Tensor) -> Any:
    x = hidden_states
    return _rms_as(x.dtype if norm.weight is None else _half_or_wide(norm.weight, x), norm, x)


@fuses(formulas.LLAMA_RMS, unless=_UNUSUAL_RMS)
def llama_rms_norm(norm: Any, hidden_states: Tensor) -> Any:
    return _rms_as(torch.promote_types(norm.weight.dtype, hidden_states.dtype), norm, hidden_states)


@fuses(Source("T5LayerNorm", copies=["*T5LayerNorm"]), unless=_UNUSUAL_RMS)
def t5_rms_norm(norm: Any, hidden_states: Tensor) -> Any:
    return _rms_as(_half_or_wide(norm.weight, hidden_states), norm, hidden_states)


@fuses(Source("GemmaRMSNorm", "forward", "_norm", copies=["*RMSNorm"]))
def gemma_rms_norm(norm: Any, x: Tensor) -> Any:
    if not _suits(norm, x):
        return NotImplemented
    return fused_norm_scale_shift(x, None, None, norm.weight, None, "rms", norm.eps)


@fuses(formulas.FP32_LAYER_NORM, unless=_UNUSUAL_NORM)
def fp32_layer_norm(norm: Any, inputs: Tensor) -> Any:
    fits = _suits(norm, inputs) and inputs.shape[-1:] == norm.normalized_shape
    return streams.norm(norm, inputs) if fits else NotImplemented


@fuses(Source("Timesteps", "forward", "get_timestep_embedding"))
def timesteps(layer: Any, timesteps: Tensor) -> Any:
    if timesteps.dim() != 1:
        return NotImplemented
    settings = (layer.flip_sin_to_cos, layer.downscale_freq_shift, layer.scale)
    return timestep_embedding(timesteps, layer.num_channels, *settings)


@fuses(
    Source("GELU", "forward", "gelu"),
    applies=lambda layer, parent: (
        getattr(layer, "approximate", "") == "tanh" and hasattr(layer, "proj")
    ),
)
def projected_gelu(layer: Any, hidden_states: Tensor) -> Any:
    if layer.approximate != "tanh" or not is_plain(hidden_states):
        return NotImplemented
    return linear_tanh_gelu(layer.proj, hidden_states)


def _cuts_patches(conv: Any, parent: nn.Module | None = None) -> bool:
    # A kernel of one element is already a matrix product, on the input as it lies.
    return embeds_patches(conv) and math.prod(conv.kernel_size) > 1


def _convolve(conv: Any, x: Tensor) -> Any:
    """The convolution's result with its channels innermost."""
    if not (_cuts_patches(conv) and is_plain(x)) or x.dim() != conv.weight.dim():
        return NotImplemented
    grid = [size // patch for size, patch in zip(x.shape[2:], conv.kernel_size, strict=True)]
    rows = x.flatten(1) if x.shape[1:] == conv.weight.shape[1:] else x
    tokens = patch_embed(rows, conv.weight, conv.bias)
    return tokens.view(x.shape[0], *grid, conv.out_channels).movedim(-1, 1)


def _is_read_as_tokens(conv: Any, parent: nn.Module | None) -> bool:
    """These owners transpose the result, which then needs no copy and leaves no strided stream."""
    owners = ("WanTransformer3DModel", "HunyuanVideoPatchEmbed")
    return _cuts_patches(conv) and type(parent).__name__ in owners


def _convolve_in_stock_layout(conv: Any, x: Tensor, channels_last: torch.memory_format) -> Any:
    result = _convolve(conv, x)
    if result is NotImplemented:
        return result
    if any(
        not t.is_contiguous() and t.is_contiguous(memory_format=channels_last)
        for t in (x, conv.weight)
    ):
        return result
    return result.contiguous()


_CONV3D = TorchSource(nn.Conv3d, "forward", "_conv_forward")


@fuses(_CONV3D, applies=_is_read_as_tokens)
def token_convolution(conv: Any, input: Tensor) -> Any:
    return _convolve(conv, input)


@fuses(_CONV3D, applies=_cuts_patches)
def convolution_3d(conv: Any, input: Tensor) -> Any:
    return _convolve_in_stock_layout(conv, input, torch.channels_last_3d)


@fuses(TorchSource(nn.Conv2d, "forward", "_conv_forward"), applies=_cuts_patches)
def convolution_2d(conv: Any, input: Tensor) -> Any:
    return _convolve_in_stock_layout(conv, input, torch.channels_last)
