"""The gated residual."""

from typing import Any

from torch import Tensor

from ditfuse import reference
from ditfuse._core.checks import Checks, result_like
from ditfuse._core.define import define
from ditfuse._core.spec import (
    FIRST,
    Arguments,
    Gradient,
    Sharding,
    Spec,
    leading_axes,
    modulated_axes,
)

Maybe = Tensor | None


def _fake(residual: Tensor, update: Tensor, **modulation: Any) -> Tensor:
    checks = Checks("residual_gate_add", "residual", residual)
    checks.device("update", update)
    checks.floats(residual=residual, update=update)
    checks.shape("update", update, residual.shape)
    checks.modulation(modulation, matrix_per_sample=False)
    gate, table = modulation["gate"], modulation["gate_table"]
    if gate is not None and table is not None and 0 in (gate.dim(), table.dim()):
        checks.fail("gate and gate_table together must each have at least one axis, got []")
    return result_like(residual)


def _unread(call: Arguments, wanted: set[str]) -> list[str]:
    return ["residual"] if wanted & {"gate", "gate_table"} else ["residual", "update"]


_add = define(
    Spec(
        name="residual_gate_add",
        fake=_fake,
        reference=reference.residual_gate_add,
        sharding=Sharding(leading_axes(whole=1), modulated_axes),
        gradient=Gradient(
            dict.fromkeys(("update", "gate", "gate_table"), FIRST),
            unread=_unread,
            identity="residual",
        ),
    )
)


def residual_gate_add(
    residual: Tensor,
    update: Tensor,
    gate: Maybe,
    *,
    gate_table: Maybe = None,
    index: Maybe = None,
    out: Maybe = None,
) -> Tensor:
    """`(residual + update * gate).to(residual.dtype)`, bit for bit as eager PyTorch computes it.

    `gate` broadcasts, or is [B, F, 1, D] (one row a frame) beside [B, S, D]. With `gate_table` and
    `index` it stands for `gate[index] + gate_table`, as in `fused_norm_scale_shift`.
    """
    if out is None:
        return _add.call(residual, update, gate, gate_table, index)
    _add.out.call(residual, update, gate, out, gate_table, index)
    return out
