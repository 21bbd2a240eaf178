"""Decides which activations a hand-written forward produces as FP8.

It does so only where nothing but our FP8 Linear will read one. Hooks, adapters and stock code get
the plain tensor, and then each FP8 Linear quantises its own input. The functions here answer with
the `min_scale` that the readers want, or with None for a plain tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ditfuse._core.torch_private import attribute, has_hooks
from ditfuse.integrations import slots, torchao_weights
from ditfuse.integrations.formulas import is_plain
from ditfuse.integrations.quantized import Activation, Fp8Activation
from ditfuse.ops import activation, fp8, norm

Fp8 = float | None
"""The `min_scale` that an FP8 activation is to have, usually 0.0, or None for a plain tensor."""

FP8_FORMS: dict[Any, Callable[..., Any]] = {
    norm.rmsnorm: fp8.rmsnorm,
    norm.fused_norm_scale_shift: fp8.fused_norm_scale_shift,
    activation.gelu: fp8.gelu,
    activation.silu_mul: fp8.silu_mul,
    activation.gelu_mul: fp8.gelu_mul,
}
"""For each op with one result, the function that returns it as FP8."""


def takes_fp8(module: Any) -> bool:
    """Whether calling the module now leads straight to a forward that takes an Fp8Activation."""
    return runs_fused(module) and getattr(module, slots.MARK).fusion.takes_fp8


def runs_fused(module: Any) -> bool:
    """Whether calling the module now runs a hand-written forward, and nothing else."""
    if not slots.has_our_forward(module) or has_hooks(module):
        return False
    fusion = getattr(module, slots.MARK).fusion
    return fusion.is_hand_written and fusion.obstacle(module) is None


def is_fp8(linear: Any) -> bool:
    """Whether its weight is one of torchao's FP8 tensors. Other models pay only for this test."""
    return linear is not None and torchao_weights.is_float8_class(type(attribute(linear, "weight")))


def wanted_by(*linears: Any) -> Fp8:
    if len(linears) == 0 or torch.is_grad_enabled():
        return None
    scales = []
    for linear in linears:
        weight = None if linear is None else attribute(linear, "weight")
        if not (torchao_weights.is_float8_class(type(weight)) and takes_fp8(linear)):
            return None
        scales.append(torchao_weights.min_scale(weight))
    return agreed(*scales)


def wanted_by_children(module: Any, names: Sequence[str]) -> Fp8:
    """For those of the named children that the module has."""
    linears = []
    for name in names:
        linear = attribute(module, name)
        if linear is not None:
            if not is_fp8(linear):
                return None
            linears.append(linear)
    return wanted_by(*linears)


def wanted_through(module: Any, names: Sequence[str]) -> Fp8:
    """For an argument that the module's fused forward passes only to these children."""
    wanted = wanted_by_children(module, names)
    return wanted if wanted is not None and takes_fp8(module) else None


def agreed(first: Fp8, *others: Fp8) -> Fp8:
    return first if others == (first,) * len(others) else None


def shared(x: Activation, min_scale: Fp8) -> Activation:
    """Quantises the input of several layers once, if they want that and its producer has not."""
    if min_scale is None or not isinstance(x, Tensor) or not is_plain(x):
        return x
    return Fp8Activation(*fp8.quantize(x, min_scale=min_scale), x.dtype)


def activate_for(
    linear: Any, function: Callable[..., Tensor], *operands: Tensor, **settings: Any
) -> Activation:
    """`function(*operands, **settings)` as the Linear wants it, for a function in FP8_FORMS.

    The caller calls the Linear, so that the operands are freed before its result is allocated.
    """
    min_scale = wanted_by(linear)
    if min_scale is None or not is_plain(operands[0]):
        return function(*operands, **settings)
    data, scale = FP8_FORMS[function](*operands, **settings, min_scale=min_scale)
    return Fp8Activation(data, scale, operands[0].dtype)
