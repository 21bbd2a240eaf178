"""RMSNorm and the fused norms."""

from typing import Any

from torch import Tensor

from ditfuse import reference
from ditfuse._core.checks import Checks, result_like
from ditfuse._core.define import define
from ditfuse._core.options import OutPair, complete_pair, is_rms, norm_name, split_gate
from ditfuse._core.spec import (
    BOTH,
    FIRST,
    Arguments,
    Gradient,
    Sharding,
    Spec,
    leading_axes,
    modulated_axes,
)

Maybe = Tensor | None

_PLAIN = "fused_norm_scale_shift"
_GATED = "fused_scale_residual_norm_scale_shift"
_PARAMETERS = dict.fromkeys(("weight", "bias", "scale", "shift"), FIRST)
_TABLES = dict.fromkeys(("scale_table", "shift_table"), FIRST)


def _ignored(arguments: Arguments) -> list[str]:
    return ["bias"] if arguments["rms"] else []


def _check_norm(op: str, name: str, x: Tensor, weight: Maybe, bias: Maybe, eps: float) -> Checks:
    checks = Checks(op, name, x)
    checks.floats(**{name: x}, weight=weight, bias=bias)
    if x.dim() == 0:
        checks.fail(f"{name} must have at least one axis, got []")
    checks.eps(eps)
    checks.shape("weight", weight, x.shape[-1:])
    checks.shape("bias", bias, x.shape[-1:])
    return checks


def _rmsnorm_fake(input: Tensor, weight: Maybe, eps: float, op: str = "rmsnorm") -> Tensor:
    _check_norm(op, "input", input, weight, None, eps)
    return result_like(input)


_rmsnorm = define(
    Spec(
        name="rmsnorm",
        fake=_rmsnorm_fake,
        reference=reference.rmsnorm,
        sharding=Sharding(leading_axes(whole=1)),
        gradient=Gradient({"input": FIRST, "weight": FIRST}),
    )
)


def rmsnorm(input: Tensor, weight: Maybe = None, *, eps: float = 1e-6, out: Maybe = None) -> Tensor:
    """`input / sqrt(mean(input²) + eps) * weight` over the last axis, in input's dtype."""
    if out is None:
        return _rmsnorm.call(input, weight, eps)
    _rmsnorm.out.call(input, weight, eps, out)
    return out


def _plain_fake(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    rms: bool,
    eps: float,
    op: str = _PLAIN,
    **modulation: Any,
) -> Tensor:
    checks = _check_norm(op, "x", x, weight, None if rms else bias, eps)
    checks.modulation(modulation, matrix_per_sample=True)
    return result_like(x)


def _plain_reference(rms: bool, **others: Any) -> Tensor:
    return reference.fused_norm_scale_shift(norm_type=norm_name(rms), **others)


_plain = define(
    Spec(
        name=_PLAIN,
        fake=_plain_fake,
        reference=_plain_reference,
        sharding=Sharding(leading_axes(whole=1), modulated_axes),
        gradient=Gradient({"x": FIRST} | _PARAMETERS | _TABLES, _ignored),
    )
)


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
    out: Maybe = None,
) -> Tensor:
    """`(norm(x) * weight + bias) * (1 + scale) + shift` over the last axis, in x's dtype.

    `norm_type` is "layer" or "rms", which ignores `bias`. Beside x of [B, S, D], scale and shift
    may broadcast, or be [B, D] (one row a sample) or [B, F, 1, D] (one row a frame).

    Each of them is `rows[index] + table`: its `_table` is added to it in the kernel, and with
    `index` of [B, S] it is [B, R, D] or [R, D], of which each token takes the row it names.
    """
    rms = is_rms(_PLAIN, norm_type)
    if out is None:
        return _plain.call(x, weight, bias, scale, shift, rms, eps, scale_table, shift_table, index)
    _plain.out.call(x, weight, bias, scale, shift, rms, eps, out, scale_table, shift_table, index)
    return out


def _gated_fake(
    residual: Tensor,
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    rms: bool,
    eps: float,
    op: str = _GATED,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    checks = _check_norm(op, "x", x, weight, None if rms else bias, eps)
    checks.device("residual", residual)
    checks.floats(residual=residual)
    checks.shape("residual", residual, x.shape)
    number = others["gate_number"]
    if number != 1 and (others["gate"] is not None or others["gate_table"] is not None):
        checks.fail(f"gate_number must be 1 beside a gate or gate_table, got {number}")
    checks.modulation(others, matrix_per_sample=True)
    return result_like(x), result_like(residual)


def _gated_reference(
    gate: Maybe, gate_number: float, rms: bool, **others: Any
) -> tuple[Tensor, Tensor]:
    return reference.fused_scale_residual_norm_scale_shift(
        gate=gate if gate_number == 1 else gate_number, norm_type=norm_name(rms), **others
    )


_SUMMANDS = dict.fromkeys(("residual", "x", "gate"), BOTH)
_gated = define(
    Spec(
        name=_GATED,
        fake=_gated_fake,
        reference=_gated_reference,
        sharding=Sharding(leading_axes(whole=1), modulated_axes),
        gradient=Gradient(_SUMMANDS | _PARAMETERS | {"gate_table": BOTH} | _TABLES, _ignored),
    )
)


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
    out: OutPair | None = None,
) -> tuple[Tensor, Tensor]:
    """`fused_norm_scale_shift` of `h = residual + gate * x`; returns `(y, h)`.

    y has x's dtype and h residual's. `gate` takes the forms and options that `scale` does, or is a
    number. `out` is a pair `(y, h)`, either of which may be None.
    """
    gate, gate_number = split_gate(_GATED, gate, gate_table)
    operands = (residual, x, gate, weight, bias, scale, shift, is_rms(_GATED, norm_type), eps)
    has_tables = gate_table is not None or scale_table is not None or shift_table is not None
    if out is None and index is None and gate_number == 1.0 and not has_tables:
        return _gated.call(*operands)
    options = (gate_number, gate_table, scale_table, shift_table, index)
    if out is None:
        return _gated.call(*operands, *options)
    out = complete_pair(_GATED, out, x, residual)
    _gated.out.call(*operands, *out, *options)
    return out  # type: ignore[return-value]
