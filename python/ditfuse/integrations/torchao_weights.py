"""Recognises torchao's FP8 weights and reads their settings. torchao itself is never imported."""

import functools
import re
import sys
from typing import Any

import torch

from ditfuse._core.torch_private import constant_while_tracing

OLDEST, NEWEST = (0, 16), (0, 18)
"""The releases whose Float8Tensor was compared with this file."""

_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


@constant_while_tracing
def is_float8_class(cls: type) -> bool:
    return cls.__name__ == "Float8Tensor" and cls.__module__.startswith("torchao.")


@constant_while_tracing
def _release_problem() -> str | None:
    return _problem_with(sys.modules["torchao"].__version__)


@functools.cache
def _problem_with(version: str) -> str | None:
    if OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        return None
    return f"ditfuse was not tested against torchao {version}"


def obstacle(weight: Any) -> str | None:
    """Why torchao has to compute a Linear with this weight, if it has."""
    if not is_float8_class(type(weight)):
        return "its weight is not one of torchao's Float8Tensors"
    problem = _release_problem()
    if problem is not None:
        return problem
    # These are plain attributes. The weight's shape or dtype would call `__torch_function__`.
    settings, data, scale = weight.act_quant_kwargs, weight.qdata, weight.scale
    if settings is None:
        return "only its weight is quantised, and not its input"
    if settings.float8_dtype != torch.float8_e4m3fn or data.dtype != torch.float8_e4m3fn:
        return "it uses another FP8 format than e4m3fn"
    granularity = settings.granularity
    if type(granularity).__name__ != "PerRow" or granularity.dim != -1:
        return "it does not scale its input by row; quantise it with granularity=PerRow()"
    if data.dim() != 2 or scale.shape not in ((data.shape[0], 1), (1, 1)):
        return "its weight has neither a scale for each row nor one in all"
    if settings.hp_value_ub is not None:
        return "it clips its input at activation_value_ub"
    if not 0 <= (settings.hp_value_lb or 0) <= _FP8_MAX:
        return f"its activation_value_lb is not from 0 to {_FP8_MAX:.0f}"
    if weight.kernel_preference not in ("auto", "torch"):
        return "it asks for the kernels of another library"
    return "it has no mm_config" if weight.mm_config is None else None


def min_scale(weight: Any) -> float:
    """torchao bounds a row's largest magnitude from below, and we bound its scale."""
    return (weight.act_quant_kwargs.hp_value_lb or 0.0) / _FP8_MAX
