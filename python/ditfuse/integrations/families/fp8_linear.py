"""A Linear layer whose weight torchao has quantised to FP8."""

from typing import Any

from torch import Tensor

from ditfuse._core.autograd import needs_gradient
from ditfuse._core.scaled_product import choose_method
from ditfuse._core.torch_private import attribute
from ditfuse.integrations import torchao_weights
from ditfuse.integrations.formulas import LINEAR, is_plain
from ditfuse.integrations.fp8_inputs import is_fp8
from ditfuse.integrations.fusion import Declined, fuses
from ditfuse.integrations.outcomes import IN_PRODUCT, note_outcome
from ditfuse.integrations.quantized import Activation
from ditfuse.ops.fp8 import quantize
from ditfuse.ops.fp8_linear import unchecked_linear

_UNUSUAL_INPUT = Declined("its input is a tensor subclass, nested, or does not fit its weight")
_TRAINED = Declined("its input or its bias needs a gradient, and ditfuse's FP8 is for inference")


def _weights_obstacle(layer: Any) -> str | None:
    if not is_plain(attribute(layer, "bias")):
        return "its bias is a tensor subclass, or of a dtype that ditfuse does not compute in"
    return torchao_weights.obstacle(attribute(layer, "weight"))


def _fits(x: Activation, weight: Tensor) -> bool:
    rows = x if isinstance(x, Tensor) else x.data
    if rows is x and (not is_plain(rows) or rows.is_nested or rows.is_sparse):
        return False
    return rows.dim() > 0 and rows.shape[-1] == weight.shape[1] and rows.device == weight.device


@fuses(
    LINEAR.sources[0],
    applies=lambda layer, parent: is_fp8(layer),
    weights_obstacle=_weights_obstacle,
    takes_fp8=True,
    is_captured=True,
)
def linear(layer: Any, input: Activation) -> Any:
    weight, bias = attribute(layer, "weight"), attribute(layer, "bias")
    if not _fits(input, weight.qdata):
        return _UNUSUAL_INPUT
    if isinstance(input, Tensor):
        if needs_gradient((input, bias)):
            return _TRAINED
        data, scale = quantize(input, min_scale=torchao_weights.min_scale(weight))
    else:
        data, scale = input.data, input.scale
        note_outcome(layer, IN_PRODUCT)
    fast_accum = weight.mm_config.use_fast_accum
    return unchecked_linear(data, scale, weight.qdata, weight.scale, bias, input.dtype, fast_accum)


def product_drawback(layer: Any) -> str | None:
    """Why the layer's product is slower than it could be, if it is."""
    weight = layer.weight
    if torchao_weights.obstacle(weight) or weight.qdata.is_meta:  # as it is between offloaded calls
        return None
    return choose_method(weight.qdata, weight.dtype, layer.bias is not None).drawback
