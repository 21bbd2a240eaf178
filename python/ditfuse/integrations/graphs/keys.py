"""Describes a call by everything that selects its graph, apart from the model's own state."""

import enum
import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ditfuse._core.torch_private import attention_priorities
from ditfuse.integrations.graphs.refusal import NotCapturable

CONSTANTS = (type(None), int, float, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size)

# A tensor on the host is read while the graph is captured, so its values are part of the key.
_MAX_HOST_VALUES = 256


def describe(value: Any, device: torch.device, tensors: list[Tensor]) -> Hashable:
    """The key of nested arguments. Their distinct tensors on the device are added to `tensors`."""
    cls = type(value)
    if isinstance(value, Tensor):
        return _describe_tensor(value, device, tensors)
    if cls in (tuple, list):
        return cls, *[describe(item, device, tensors) for item in value]
    if cls is dict:
        return cls, *[(name, describe(item, device, tensors)) for name, item in value.items()]
    if isinstance(value, CONSTANTS):
        # As numbers, 0.0 would equal -0.0, and NaN would not equal itself.
        return cls.__name__, repr(value)
    raise NotCapturable(f"it is given a {cls.__name__}, whose changes a graph would miss")


def _describe_tensor(x: Tensor, device: torch.device, tensors: list[Tensor]) -> Hashable:
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
    if not is_plain or x.is_nested or x.is_conj() or x.is_neg():
        raise NotCapturable("one of its inputs is not an ordinary tensor")
    if x.device != device:
        if not x.is_cpu or x.numel() > _MAX_HOST_VALUES:
            raise NotCapturable("its inputs are on several devices")
        return x.dtype, x.shape, repr(x.tolist())
    # Models ask whether two of their inputs are the same object.
    place = next((i for i, earlier in enumerate(tensors) if earlier is x), len(tensors))
    tensors[place : place + 1] = [x]
    return place, x.dtype, x.shape, x.stride()


def settings(device: torch.device) -> Hashable:
    """The global switches that choose a step's kernels."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    return (
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_fp16_accumulation,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        cudnn.enabled,
        cudnn.benchmark,
        cudnn.deterministic,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
        attention_priorities(),
        torch.nn.functional.scaled_dot_product_attention,  # which attention libraries replace
        dispatch and dispatch._AttentionBackendRegistry.get_active_backend(),
    )
