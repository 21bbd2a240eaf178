"""Which layers a fused forward may compute itself, without calling them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ditfuse._checks import FLOATS
from ditfuse._hooks import has_hooks
from ditfuse.integrations.slots import is_wrapped
from ditfuse.integrations.sources import Source, TorchSource, recognises

TORCH_RMS = TorchSource(nn.RMSNorm)
DIFFUSERS_RMS = Source("RMSNorm")
LLAMA_RMS = Source("LlamaRMSNorm", copies=["*RMSNorm"])
FP32_LAYER_NORM = Source("FP32LayerNorm")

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

    def obstacle(self, module: Any) -> str | None:
        """Why the module has to be called, if it has."""
        if module is None and self.optional:
            return None
        if not self.is_computed_by(module) or not self.settings_fit(module):
            return f"is not {self.description}"
        if has_hooks(module) or is_wrapped(module):
            return "has hooks"
        return None if has_plain_weights(module) else UNUSUAL_WEIGHTS

    def fits(self, module: Any) -> bool:
        return self.obstacle(module) is None


def is_plain(tensor: Tensor | None) -> bool:
    """False for quantised and distributed tensors, which give operations their own meaning."""
    return tensor is None or (type(tensor) in (nn.Parameter, Tensor) and tensor.dtype in FLOATS)


def has_plain_weights(module: nn.Module) -> bool:
    return is_plain(getattr(module, "weight", None)) and is_plain(getattr(module, "bias", None))


def _reads(cls: Any, setting: str) -> bool:
    """Asks a recognised class's code, because a module may also hold settings that it ignores."""
    return setting in cls.forward.__code__.co_names


_reads._dynamo_marked_constant = True  # type: ignore[attr-defined]


def eps_of(norm: Any) -> Any:
    return norm.variance_epsilon if _reads(type(norm), "variance_epsilon") else norm.eps


def spans_one_axis(norm: Any) -> bool:
    one_axis = not _reads(type(norm), "normalized_shape") or len(norm.normalized_shape) == 1
    weight = norm.weight
    return one_axis and (weight is None or weight.dim() == 1) and eps_of(norm) is not None


def has_bias(norm: Any) -> bool:
    return getattr(norm, "bias", None) is not None


def _is_weighted_rms(norm: Any) -> bool:
    return spans_one_axis(norm) and norm.weight is not None and not has_bias(norm)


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
