"""The gated residual."""

from torch import Tensor

from ditfuse import reference
from ditfuse._backward import FIRST, Arguments, BackwardOperator
from ditfuse._checks import Checks, result_like
from ditfuse._operator import Operator, OutOperator

Maybe = Tensor | None


def _fake(residual: Tensor, update: Tensor, gate: Maybe, gate_table: Maybe, index: Maybe) -> Tensor:
    checks = Checks("residual_gate_add", "residual", residual)
    checks.device("update", update)
    checks.floats(residual=residual, update=update)
    checks.shape("update", update, residual.shape)
    checks.modulation(index, matrix_per_sample=False, gate=(gate, gate_table))
    if gate is not None and gate_table is not None and 0 in (gate.dim(), gate_table.dim()):
        checks.fail("gate and gate_table together must each have at least one axis, got []")
    return result_like(residual)


def _reference(
    residual: Tensor, update: Tensor, gate: Maybe, gate_table: Maybe, index: Maybe
) -> Tensor:
    return reference.residual_gate_add(residual, update, gate, gate_table=gate_table, index=index)


def _unread(arguments: Arguments, wanted: set[str]) -> list[str]:
    return ["residual"] if wanted & {"gate", "gate_table"} else ["residual", "update"]


_add = Operator("residual_gate_add", _fake, _reference)
_add_out = OutOperator(_add)
BackwardOperator(
    _add,
    dict.fromkeys(("update", "gate", "gate_table"), FIRST),
    unread=_unread,
    identity="residual",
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
    _add_out.call(residual, update, gate, out, gate_table, index)
    return out
