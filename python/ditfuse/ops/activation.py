"""GELU, and the gated activations of SwiGLU and GEGLU."""

from torch import Tensor

from ditfuse import reference
from ditfuse._backward import FIRST, BackwardOperator
from ditfuse._checks import Checks, result_like
from ditfuse._operator import Operator, OutOperator


def _is_tanh(op: str, approximate: str) -> bool:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"ditfuse.{op}: approximate must be 'none' or 'tanh', got {approximate!r}")
    return approximate == "tanh"


def _approximation(tanh: bool) -> str:
    return "tanh" if tanh else "none"


def _gated_fake(op: str, a: Tensor, b: Tensor) -> Tensor:
    checks = Checks(op, "a", a)
    checks.device("b", b)
    checks.floats(a=a, b=b)
    checks.shape("b", b, a.shape)
    return result_like(a)


def _gelu_fake(x: Tensor, tanh: bool) -> Tensor:
    Checks("gelu", "x", x).floats(x=x)
    return result_like(x)


_silu_mul = Operator("silu_mul", lambda a, b: _gated_fake("silu_mul", a, b), reference.silu_mul)
_silu_mul_out = OutOperator(_silu_mul)
_gelu_mul = Operator(
    "gelu_mul",
    lambda a, b, tanh: _gated_fake("gelu_mul", a, b),
    lambda a, b, tanh: reference.gelu_mul(a, b, approximate=_approximation(tanh)),
)
_gelu_mul_out = OutOperator(_gelu_mul)
_gelu = Operator(
    "gelu", _gelu_fake, lambda x, tanh: reference.gelu(x, approximate=_approximation(tanh))
)
_gelu_out = OutOperator(_gelu)
BackwardOperator(_silu_mul, {"a": FIRST, "b": FIRST})
BackwardOperator(_gelu_mul, {"a": FIRST, "b": FIRST})
BackwardOperator(_gelu, {"x": FIRST})


def silu_mul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`silu(a) * b` for tensors of one shape, in a's dtype."""
    if out is None:
        return _silu_mul.call(a, b)
    _silu_mul_out.call(a, b, out)
    return out


def gelu_mul(
    a: Tensor, b: Tensor, *, approximate: str = "none", out: Tensor | None = None
) -> Tensor:
    """`gelu(a) * b` for tensors of one shape, in a's dtype."""
    tanh = _is_tanh("gelu_mul", approximate)
    if out is None:
        return _gelu_mul.call(a, b, tanh)
    _gelu_mul_out.call(a, b, tanh, out)
    return out


def gelu(x: Tensor, *, approximate: str = "none", out: Tensor | None = None) -> Tensor:
    """`F.gelu`, with an `out` that may be a slice of a larger tensor."""
    tanh = _is_tanh("gelu", approximate)
    if out is None:
        return _gelu.call(x, tanh)
    _gelu_out.call(x, tanh, out)
    return out
