"""Gives models torchao's FP8 weights, on any device."""

import contextlib
from unittest import mock

from torch import nn
from torchao.float8.inference import Float8MMConfig
from torchao.quantization import Float8Tensor, PerRow
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs


def fp8_weight(weight, granularity=None, fast_accum=True, **activation):
    """What `quantize_` makes of a weight, which it refuses to do on the CPU."""
    quantized = Float8Tensor.from_hp(
        weight.detach(),
        granularity=granularity or PerRow(),
        mm_config=Float8MMConfig(use_fast_accum=fast_accum),
        act_quant_kwargs=QuantizeTensorToFloat8Kwargs(**activation),
    )
    return nn.Parameter(quantized, requires_grad=False)


def quantize_weights(model, **settings):
    """As torchao does, this skips the layers whose sizes its product cannot take."""
    for path, layer in model.named_modules():
        is_wanted = type(layer) is nn.Linear and "lora_" not in path
        if is_wanted and layer.in_features % 16 == layer.out_features % 16 == 0:
            layer.weight = fp8_weight(layer.weight, **settings)
    return model


def fp8_layers(model):
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    return [layer for layer in layers if isinstance(layer.weight, Float8Tensor)]


@contextlib.contextmanager
def torchao_forbidden():
    """Fails if torchao quantises an activation."""
    with mock.patch.object(Float8Tensor, "from_hp", side_effect=AssertionError("torchao ran")):
        yield
