"""GELU, and the gated activations of SwiGLU and GEGLU."""

from functools import partial

from torch import Tensor

from ditfuse import reference
from ditfuse._core.checks import Checks, result_like
from ditfuse._core.define import define
from ditfuse._core.options import is_tanh
from ditfuse._core.spec import (
    FIRST,
    Gradient,
    Sharding,
    Spec,
    leading_axes,
)


def _approximation(tanh: bool) -> str:
    return "tanh" if tanh else "none"


def _gated_fake(a: Tensor, b: Tensor, tanh: bool = False, *, op: str) -> Tensor:
    checks = Checks(op, "a", a)
    checks.device("b", b)
    checks.floats(a=a, b=b)
    checks.shape("b", b, a.shape)
    return result_like(a)


def _gelu_fake(x: Tensor, tanh: bool, op: str = "gelu") -> Tensor:
    Checks(op, "x", x).floats(x=x)
    return result_like(x)


_SHARDING = Sharding(leading_axes(whole=1))

_silu_mul = define(
    Spec(
        name="silu_mul",
        fake=partial(_gated_fake, op="silu_mul"),
        reference=reference.silu_mul,
        sharding=_SHARDING,
        gradient=Gradient({"a": FIRST, "b": FIRST}),
    )
)
_gelu_mul = define(
    Spec(
        name="gelu_mul",
        fake=partial(_gated_fake, op="gelu_mul"),
        reference=lambda a, b, tanh: reference.gelu_mul(a, b, approximate=_approximation(tanh)),
        sharding=_SHARDING,
        gradient=Gradient({"a": FIRST, "b": FIRST}),
    )
)
_gelu = define(
    Spec(
        name="gelu",
        fake=_gelu_fake,
        reference=lambda x, tanh: reference.gelu(x, approximate=_approximation(tanh)),
        sharding=_SHARDING,
        gradient=Gradient({"x": FIRST}),
    )
)


def silu_mul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`silu(a) * b` for tensors of one shape, in a's dtype."""
    if out is None:
        return _silu_mul.call(a, b)
    _silu_mul.out.call(a, b, out)
    return out


def gelu_mul(
    a: Tensor, b: Tensor, *, approximate: str = "none", out: Tensor | None = None
) -> Tensor:
    """`gelu(a) * b` for tensors of one shape, in a's dtype."""
    tanh = is_tanh("gelu_mul", approximate)
    if out is None:
        return _gelu_mul.call(a, b, tanh)
    _gelu_mul.out.call(a, b, tanh, out)
    return out


def gelu(x: Tensor, *, approximate: str = "none", out: Tensor | None = None) -> Tensor:
    """`F.gelu`, with an `out` that may be a slice of a larger tensor."""
    tanh = is_tanh("gelu", approximate)
    if out is None:
        return _gelu.call(x, tanh)
    _gelu.out.call(x, tanh, out)
    return out
