"""Turns the Python functions' strings and `out` pairs into the ops' arguments."""

from numbers import Real

from torch import Tensor

from ditfuse._core.checks import result_like

OutPair = tuple[Tensor | None, Tensor | None]


def is_rms(op: str, norm_type: str) -> bool:
    if norm_type == "rms":
        return True
    if norm_type == "layer":
        return False
    raise ValueError(f"ditfuse.{op}: norm_type must be 'layer' or 'rms', got {norm_type!r}")


def norm_name(rms: bool) -> str:
    return "rms" if rms else "layer"


def is_tanh(op: str, approximate: str) -> bool:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"ditfuse.{op}: approximate must be 'none' or 'tanh', got {approximate!r}")
    return approximate == "tanh"


def split_gate(
    op: str, gate: Tensor | float | None, table: Tensor | None
) -> tuple[Tensor | None, float]:
    """The schema's `gate` and `gate_number`."""
    if gate is None or isinstance(gate, Tensor) or not isinstance(gate, Real):
        return gate, 1.0  # type: ignore[return-value]
    if table is not None:
        raise ValueError(f"ditfuse.{op}: gate_table needs a tensor as gate, got {gate}")
    return None, float(gate)


def complete_pair(op: str, out: OutPair, first: Tensor, second: Tensor | None) -> OutPair:
    """Allocates the results for which the caller passed None."""
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise ValueError(
            f"ditfuse.{op}: out must be a pair of tensors, either of which may be None, "
            f"got {type(out).__name__}"
        )
    return (
        result_like(first) if out[0] is None else out[0],
        result_like(second) if out[1] is None and second is not None else out[1],
    )
