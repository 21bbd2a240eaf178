"""The FP8 forms of the norms and activations, each made from the plain op's Spec."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ditfuse import reference
from ditfuse._core.autograd import as_tuple
from ditfuse._core.checks import Checks, same_shape
from ditfuse._core.define import define
from ditfuse._core.operator import OPERATORS, Operator
from ditfuse._core.options import is_rms, is_tanh, split_gate
from ditfuse._core.spec import Sharding, Spec, leading_axes
from ditfuse.ops import activation, norm  # noqa: F401  (they define the plain ops)

Maybe = Tensor | None


class Quantized(NamedTuple):
    """`data * scale` is close to the tensor that this stands for."""

    data: Tensor
    """float8_e4m3fn."""
    scale: Tensor
    """float32, with a last axis of size 1."""


def _fp8_form(plain: Spec[Any]) -> Operator[Any]:
    """The op that quantises the first result of `plain`, whose fake must take `op`, its name."""
    op = f"fp8.{plain.name}"

    def fake(min_scale: float, prefix: Maybe = None, **arguments: Any) -> tuple[Tensor, ...]:
        result, *others = as_tuple(plain.fake(**arguments, op=op))
        name = "a" if "a" in arguments else "x"
        checks = Checks(op, name, result)
        if not 0 <= min_scale <= 1:
            checks.fail(f"min_scale must be from 0 to 1, got {min_scale}")
        if result.dim() == 0:
            checks.fail(f"{name} must have at least one axis, got []")
        *rows, width = result.shape
        if prefix is not None:
            _check_prefix(checks, prefix, result)
            width = width + prefix.shape[-1]
        data = result.new_empty((*rows, width), dtype=torch.float8_e4m3fn)
        return data, result.new_empty((*rows, 1), dtype=torch.float32), *others

    def definition(min_scale: float, prefix: Maybe = None, **arguments: Any) -> tuple[Tensor, ...]:
        result, *others = as_tuple(plain.reference(**arguments))
        return *reference.fp8_quantize(result, min_scale=min_scale, prefix=prefix), *others

    changes: dict[str, Any] = {"fake": fake, "reference": definition, "gradient": None}
    return define(
        dataclasses.replace(plain, name=f"fp8_{plain.name}", inference_only=True, **changes)
    )


def _check_prefix(checks: Checks, prefix: Tensor, result: Tensor) -> None:
    name = checks.anchor_name
    checks.floats(prefix=prefix)
    if prefix.dtype != result.dtype:
        checks.fail(f"prefix must have {name}'s dtype, {result.dtype}, got {prefix.dtype}")
    if prefix.dim() != result.dim() or not same_shape(prefix.shape[:-1], result.shape[:-1]):
        checks.fail(
            f"prefix must have {name}'s shape {list(result.shape)} but for the last axis, "
            f"got {list(prefix.shape)}"
        )


def _checked(x: Tensor, op: str) -> Tensor:
    Checks(op, "x", x).floats(x=x)
    return x


_PLAIN = {operator.name: operator.spec for operator in OPERATORS}
_NORM = "fp8.fused_norm_scale_shift"
_GATED = "fp8.fused_scale_residual_norm_scale_shift"

_quantize = _fp8_form(
    Spec(
        name="quantize",
        fake=_checked,
        reference=lambda x: x,
        sharding=Sharding(leading_axes(whole=1)),
    )
)
_rmsnorm = _fp8_form(_PLAIN["rmsnorm"])
_norm = _fp8_form(_PLAIN["fused_norm_scale_shift"])
_gated = _fp8_form(_PLAIN["fused_scale_residual_norm_scale_shift"])
_gelu = _fp8_form(_PLAIN["gelu"])
_silu_mul = _fp8_form(_PLAIN["silu_mul"])
_gelu_mul = _fp8_form(_PLAIN["gelu_mul"])


def quantize(x: Tensor, *, min_scale: float = 0.0, prefix: Maybe = None) -> Quantized:
    """x in FP8, with a scale for each row: its largest magnitude over 448, or else `min_scale`.

    With a `prefix`, the rows are those of `torch.cat([prefix, x], -1)`. The other functions take
    both options too, except that a norm has no prefix.
    """
    return Quantized(*_quantize.call(x, min_scale, prefix))


def rmsnorm(
    input: Tensor, weight: Maybe = None, *, eps: float = 1e-6, min_scale: float = 0.0
) -> Quantized:
    """`quantize(ditfuse.rmsnorm(...))` in one kernel."""
    return Quantized(*_rmsnorm.call(input, weight, eps, min_scale))


def fused_norm_scale_shift(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    scale: Maybe,
    shift: Maybe,
    norm_type: str,
    eps: float = 1e-5,
    *,
    scale_table: Maybe = None,
    shift_table: Maybe = None,
    index: Maybe = None,
    min_scale: float = 0.0,
) -> Quantized:
    """`quantize(ditfuse.fused_norm_scale_shift(...))` in one kernel."""
    operands = (x, weight, bias, scale, shift, is_rms(_NORM, norm_type), eps, min_scale)
    if scale_table is None and shift_table is None and index is None:
        return Quantized(*_norm.call(*operands))
    return Quantized(*_norm.call(*operands, scale_table, shift_table, index))


def fused_scale_residual_norm_scale_shift(
    residual: Tensor,
    x: Tensor,
    gate: Tensor | float | None,
    weight: Maybe,
    bias: Maybe,
    scale: Maybe,
    shift: Maybe,
    norm_type: str,
    eps: float = 1e-5,
    *,
    gate_table: Maybe = None,
    scale_table: Maybe = None,
    shift_table: Maybe = None,
    index: Maybe = None,
    min_scale: float = 0.0,
) -> tuple[Quantized, Tensor]:
    """`(quantize(y), h)` for the `(y, h)` of the plain op, in one kernel."""
    gate, gate_number = split_gate(_GATED, gate, gate_table)
    operands = (residual, x, gate, weight, bias, scale, shift, is_rms(_GATED, norm_type), eps)
    has_tables = gate_table is not None or scale_table is not None or shift_table is not None
    if index is None and gate_number == 1.0 and not has_tables:
        data, scales, total = _gated.call(*operands, min_scale)
    else:
        options = (gate_number, gate_table, scale_table, shift_table, index)
        data, scales, total = _gated.call(*operands, min_scale, *options)
    return Quantized(data, scales), total


def gelu(
    x: Tensor, *, approximate: str = "none", min_scale: float = 0.0, prefix: Maybe = None
) -> Quantized:
    """`quantize(ditfuse.gelu(...))` in one kernel. The prefix is not activated."""
    return Quantized(*_gelu.call(x, is_tanh("fp8.gelu", approximate), min_scale, prefix))


def silu_mul(a: Tensor, b: Tensor, *, min_scale: float = 0.0, prefix: Maybe = None) -> Quantized:
    """`quantize(ditfuse.silu_mul(...))` in one kernel."""
    return Quantized(*_silu_mul.call(a, b, min_scale, prefix))


def gelu_mul(
    a: Tensor, b: Tensor, *, approximate: str = "none", min_scale: float = 0.0, prefix: Maybe = None
) -> Quantized:
    """`quantize(ditfuse.gelu_mul(...))` in one kernel."""
    tanh = is_tanh("fp8.gelu_mul", approximate)
    return Quantized(*_gelu_mul.call(a, b, tanh, min_scale, prefix))
