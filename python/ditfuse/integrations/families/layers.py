"""Single layers that any model may hold. Each returns the dtype that its stock forward does."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ditfuse._core.images import is_channels_last
from ditfuse._core.torch_private import is_recording
from ditfuse.integrations import formulas, streams
from ditfuse.integrations.formulas import eps_of, has_bias, is_plain, spans_one_axis
from ditfuse.integrations.fusion import Declined, fuses
from ditfuse.integrations.joins import linear_tanh_gelu, would_have_gelu_epilogue
from ditfuse.integrations.mlps import PROJECTED_GELU
from ditfuse.integrations.outcomes import IN_PRODUCT, note_outcome
from ditfuse.integrations.sources import Source, TorchSource
from ditfuse.ops.channels import group_norm
from ditfuse.ops.norm import fused_norm_scale_shift, rmsnorm
from ditfuse.ops.patch import embeds_patches, patch_embed
from ditfuse.ops.timestep import timestep_embedding

_HALVES = (torch.float16, torch.bfloat16)
_UNUSUAL_NORM = {"it spans several axes, or has no eps": lambda norm: not spans_one_axis(norm)}
_UNUSUAL_RMS = _UNUSUAL_NORM | {"it has a bias": has_bias}
_AUTOCAST = "autocast gives it a dtype that depends on the device and on PyTorch's version"

_UNUSUAL_INPUT = Declined(
    "its input is a tensor subclass, nested, or of a dtype that ditfuse does not compute in"
)
_OTHER_SHAPE = Declined("its input does not have the shape that the layer was built for")
_NO_BATCH = Declined("its input has no batch axis")
_PERMUTED = Declined("its input has permuted axes, whose order the stock code keeps")
_RECORDED = Declined("it is left to whatever is tracing it")
_UNSAVEABLE = Declined("its input is an inference tensor, which cannot be saved for the backward")


def _is_unusual(x: Tensor) -> bool:
    return not is_plain(x) or x.is_nested or x.layout != torch.strided


def _refusal(norm: Any, x: Tensor) -> Declined | None:
    """Why our norm cannot take the place of one that is written as steps on the elements."""
    if _is_unusual(x):
        return _UNUSUAL_INPUT
    if x.dim() == 0 or (norm.weight is not None and norm.weight.shape != x.shape[-1:]):
        return _OTHER_SHAPE
    if not x.is_contiguous() and any(a < b for a, b in itertools.pairwise(x.stride())):
        return _PERMUTED
    if not is_dynamo_compiling() and torch.is_grad_enabled() and x.is_inference():
        return _UNSAVEABLE
    return None


def _rms_as(dtype: torch.dtype, norm: Any, x: Tensor) -> Any:
    refusal = _refusal(norm, x)
    if refusal is not None:
        return refusal
    if x.dtype == dtype:
        return rmsnorm(x, norm.weight, eps=eps_of(norm))
    wide = x.to(torch.promote_types(x.dtype, dtype))
    return rmsnorm(wide, norm.weight, eps=eps_of(norm)).to(dtype)


def _half_or_wide(weight: Tensor, x: Tensor) -> torch.dtype:
    if weight.dtype in _HALVES:
        return weight.dtype
    return torch.promote_types(weight.dtype, x.dtype)


def _autocasts(norm: Any) -> bool:
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")


@fuses(formulas.TORCH_RMS, unless=_UNUSUAL_RMS | {_AUTOCAST: _autocasts})
def torch_rms_norm(norm: Any, x: Tensor) -> Any:
    if not x.is_nested and x.shape[-1:] != norm.normalized_shape:
        return _OTHER_SHAPE
    return _rms_as(x.dtype, norm, x)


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
    refusal = _refusal(norm, x)
    if refusal is not None:
        return refusal
    return fused_norm_scale_shift(x, None, None, norm.weight, None, "rms", norm.eps)


@fuses(formulas.FP32_LAYER_NORM, unless=_UNUSUAL_NORM)
def fp32_layer_norm(norm: Any, inputs: Tensor) -> Any:
    refusal = _refusal(norm, inputs)
    if refusal is not None:
        return refusal
    fits = inputs.shape[-1:] == norm.normalized_shape
    return streams.norm(norm, inputs) if fits else _OTHER_SHAPE


@fuses(TorchSource(nn.GroupNorm), unless={_AUTOCAST: _autocasts})
def torch_group_norm(norm: Any, input: Tensor) -> Any:
    # Inductor chooses the layout around its convolutions, which our op would undo.
    if is_recording():
        return _RECORDED
    if _is_unusual(input):
        return _UNUSUAL_INPUT
    # PyTorch refuses groups of one value in a batch of one.
    if (
        not 3 <= input.dim() <= 5
        or input.shape[1] != norm.num_channels
        or input.numel() <= norm.num_groups
    ):
        return _OTHER_SHAPE
    if torch.is_grad_enabled() and input.is_inference():
        return _UNSAVEABLE
    # PyTorch keeps a channels-last layout only on the CPU.
    keeps_layout = input.device.type == "cpu" and input.dim() > 3 and is_channels_last(input)
    x = input if keeps_layout else input.contiguous()
    return group_norm(x, norm.num_groups, norm.weight, norm.bias, norm.eps)


@fuses(Source("Timesteps", "forward", "get_timestep_embedding"), takes_float64=True)
def timesteps(layer: Any, timesteps: Tensor) -> Any:
    if timesteps.dim() != 1:
        return _OTHER_SHAPE
    settings = (layer.flip_sin_to_cos, layer.downscale_freq_shift, layer.scale)
    return timestep_embedding(timesteps, layer.num_channels, *settings)


@fuses(
    PROJECTED_GELU,
    applies=lambda layer, parent: (
        getattr(layer, "approximate", "") == "tanh" and hasattr(layer, "proj")
    ),
    unless={"it is no longer the tanh approximation": lambda layer: layer.approximate != "tanh"},
    in_product=lambda layer: would_have_gelu_epilogue(layer.proj),
)
def projected_gelu(layer: Any, hidden_states: Tensor) -> Any:
    if _is_unusual(hidden_states):
        return _UNUSUAL_INPUT
    return linear_tanh_gelu(layer, layer.proj, hidden_states)


def _cuts_patches(conv: Any, parent: nn.Module | None = None) -> bool:
    # A kernel of one element is already a matrix product, on the input as it lies.
    return embeds_patches(conv) and math.prod(conv.kernel_size) > 1


def _convolve(conv: Any, x: Tensor) -> Any:
    """The convolution's result with its channels innermost."""
    if _is_unusual(x):
        return _UNUSUAL_INPUT
    if x.dim() != conv.weight.dim():
        return _NO_BATCH
    grid = [size // patch for size, patch in zip(x.shape[2:], conv.kernel_size, strict=True)]
    if x.shape[1:] == conv.weight.shape[1:]:  # Each sample is one patch, so nothing is gathered.
        note_outcome(conv, IN_PRODUCT)
        x = x.flatten(1)
    tokens = patch_embed(x, conv.weight, conv.bias)
    return tokens.view(x.shape[0], *grid, conv.out_channels).movedim(-1, 1)


def _is_read_as_tokens(conv: Any, parent: nn.Module | None) -> bool:
    """These owners transpose the result, which then needs no copy and leaves no strided stream."""
    owners = ("WanTransformer3DModel", "HunyuanVideoPatchEmbed")
    return _cuts_patches(conv) and type(parent).__name__ in owners


def _convolve_in_stock_layout(conv: Any, x: Tensor, channels_last: torch.memory_format) -> Any:
    result = _convolve(conv, x)
    if isinstance(result, Declined):
        return result
    if any(
        not t.is_contiguous() and t.is_contiguous(memory_format=channels_last)
        for t in (x, conv.weight)
    ):
        return result
    return result.contiguous()


_NO_LONGER_PATCHES = {"it no longer cuts its input into patches": lambda c: not _cuts_patches(c)}


@fuses(formulas.CONV3D, applies=_is_read_as_tokens, unless=_NO_LONGER_PATCHES)
def token_convolution(conv: Any, input: Tensor) -> Any:
    return _convolve(conv, input)


@fuses(formulas.CONV3D, applies=_cuts_patches, unless=_NO_LONGER_PATCHES)
def convolution_3d(conv: Any, input: Tensor) -> Any:
    return _convolve_in_stock_layout(conv, input, torch.channels_last_3d)


@fuses(formulas.CONV2D, applies=_cuts_patches, unless=_NO_LONGER_PATCHES)
def convolution_2d(conv: Any, input: Tensor) -> Any:
    return _convolve_in_stock_layout(conv, input, torch.channels_last)
