"""Which layers a fused forward may compute itself, without calling them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ditfuse._core.torch_private import (
    ORDINARY_TENSOR_TYPES,
    attribute,
    constant_while_tracing,
    has_hooks,
)
from ditfuse.integrations.slots import is_wrapped
from ditfuse.integrations.sources import Source, TorchSource, recognises

TORCH_RMS = TorchSource(nn.RMSNorm)
DIFFUSERS_RMS = Source("RMSNorm")
LLAMA_RMS = Source("LlamaRMSNorm", copies=["*RMSNorm"])
FP32_LAYER_NORM = Source("FP32LayerNorm")
CONV2D = TorchSource(nn.Conv2d, "forward", "_conv_forward")
CONV3D = TorchSource(nn.Conv3d, "forward", "_conv_forward")

_KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_FLOAT32_EPS = torch.finfo(torch.float32).eps

UNUSUAL_WEIGHTS = "has weights of a tensor subclass, or of a dtype that ditfuse does not compute in"


@dataclass(frozen=True)
class Formula:
    description: str
    sources: tuple[Source, ...]
    settings_fit: Callable[[Any], bool] = lambda module: True
    optional: bool = False  # the fused forward also serves a module without this child

    def is_computed_by(self, module: Any) -> bool:
        for source in self.sources:  # noqa: SIM110, as a generator would cost more than the test
            if recognises(source.name, type(module)):
                return True
        return False

    def obstacle(self, module: Any, weights: bool = True) -> str | None:
        """Why the module has to be called, if it has. `weights=False` overlooks their type."""
        if module is None and self.optional:
            return None
        if not self.is_computed_by(module) or not self.settings_fit(module):
            return f"is not {self.description}"
        if has_hooks(module) or is_wrapped(module):
            return "has hooks"
        return None if not weights or has_plain_weights(module) else UNUSUAL_WEIGHTS

    def fits(self, module: Any) -> bool:
        return self.obstacle(module) is None


def is_plain(tensor: Tensor | None) -> bool:
    """False for quantised and distributed tensors, which give operations their own meaning."""
    if tensor is None:
        return True
    return type(tensor) in ORDINARY_TENSOR_TYPES and tensor.dtype in _KERNEL_DTYPES


def has_plain_weights(module: nn.Module) -> bool:
    bias = attribute(module, "bias")  # Some norms hold a 0.0 where they have none.
    return is_plain(attribute(module, "weight")) and (type(bias) is float or is_plain(bias))


@constant_while_tracing
def _reads(cls: Any, setting: str) -> bool:
    """Asks a recognised class's code, because a module may also hold settings that it ignores."""
    return setting in cls.forward.__code__.co_names


def eps_of(norm: Any) -> Any:
    eps = norm.variance_epsilon if _reads(type(norm), "variance_epsilon") else norm.eps
    # PyTorch's default is the epsilon of the type that it computes in.
    return _FLOAT32_EPS if eps is None and isinstance(norm, nn.RMSNorm) else eps


def spans_one_axis(norm: Any) -> bool:
    one_axis = not _reads(type(norm), "normalized_shape") or len(norm.normalized_shape) == 1
    weight = attribute(norm, "weight")
    return one_axis and (weight is None or weight.dim() == 1) and eps_of(norm) is not None


def has_bias(norm: Any) -> bool:
    return attribute(norm, "bias") is not None


def _is_weighted_rms(norm: Any) -> bool:
    return spans_one_axis(norm) and attribute(norm, "weight") is not None and not has_bias(norm)


LAYER_NORM = Formula(
    "a LayerNorm over one axis", (TorchSource(nn.LayerNorm), FP32_LAYER_NORM), spans_one_axis
)
RMS_NORM = Formula(
    "an RMSNorm with a weight and no bias", (TORCH_RMS, DIFFUSERS_RMS, LLAMA_RMS), _is_weighted_rms
)
LINEAR = Formula("a plain Linear", (TorchSource(nn.Linear),))
SILU = Formula("SiLU", (TorchSource(nn.SiLU), Source("SiLUActivation")))
TANH_GELU = Formula(
    "tanh-GELU",
    (TorchSource(nn.GELU), Source("GELUTanh", "forward", "__init__", "_gelu_tanh_python")),
    lambda module: getattr(module, "approximate", "tanh") == "tanh",
)
