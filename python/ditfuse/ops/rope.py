"""QK-norm with rotary embedding."""

from typing import Any

from torch import Tensor

from ditfuse import reference
from ditfuse._core.broadcasting import Axes, fits, rotary_axes, trailing_axes
from ditfuse._core.checks import Checks, result_like, same_shape
from ditfuse._core.define import define
from ditfuse._core.options import OutPair, complete_pair, is_rms, norm_name
from ditfuse._core.spec import (
    FIRST,
    SECOND,
    Arguments,
    Gradient,
    Sharding,
    Spec,
)

Maybe = Tensor | None

_NAME = "qk_norm_rope"


def _check_heads(checks: Checks, q: Tensor, k: Maybe, rotates: bool) -> None:
    if q.dim() not in (3, 4):
        checks.fail(f"q must be [B, S, H, d] or [S, H, d], got {list(q.shape)}")
    shared = -2 if rotates else -3
    if k is not None and not (
        k.dim() == q.dim()
        and k.shape[-1] == q.shape[-1]
        and same_shape(k.shape[:shared], q.shape[:shared])
    ):
        checks.fail(
            f"k must match q's shape {list(q.shape)} but for the heads"
            f"{'' if rotates else ' and tokens'}, got {list(k.shape)}"
        )


def _check_affine(
    checks: Checks, side: str, x: Tensor, weight: Maybe, bias: Maybe, rms: bool
) -> None:
    checks.floats(**{f"{side}_weight": weight, f"{side}_bias": bias})
    if rms and bias is not None:
        checks.fail(f"{side}_bias needs the layer norm, got the RMS norm")
    name, given = (f"{side}_weight", weight) if weight is not None else (f"{side}_bias", bias)
    if given is None:
        return
    head, token = x.shape[-1], x.shape[-2] * x.shape[-1]
    if given.dim() != 1 or (given.shape[0] != head and given.shape[0] != token):
        checks.fail(
            f"{name} must have shape [{head}], for each head, or [{token}], for the whole token, "
            f"got {list(given.shape)}"
        )
    checks.shape(f"{side}_bias", bias, given.shape)


def _check_tables(
    checks: Checks, x: Tensor, cos: Tensor, sin: Maybe, rotary_dim: int | None
) -> None:
    size = x.shape[-1] if rotary_dim is None else rotary_dim
    if not 0 <= size <= x.shape[-1] or size % 2 != 0:
        checks.fail(
            "rotary_dim, by default q's head size, must be even and "
            f"from 0 to {x.shape[-1]}, got {size}"
        )
    own = list(cos.shape)
    if not own or (own[-1] != size and own[-1] != size // 2):
        checks.fail(
            f"cos must end in {size // 2} values, one a pair, or {size}, one a channel, got {own}"
        )
    if sin is not None and not same_shape(sin.shape, own):
        checks.fail(f"sin must have cos's shape {own}, got {list(sin.shape)}")
    full = [*x.shape[:-1], own[-1]]
    if not fits(own, rotary_axes(len(own), len(full)), full):
        checks.fail(
            f"cos must be [S, {own[-1]}] or broadcast to {full} "
            f"(one a sample is [B, S, 1, {own[-1]}]), got {own}"
        )


def _fake(
    q: Tensor, k: Maybe, cos: Maybe, sin: Maybe, rms: bool | None, **others: Any
) -> tuple[Tensor, Tensor]:
    checks = Checks(_NAME, "q", q)
    checks.floats(q=q, k=k, cos=cos, sin=sin)
    checks.eps(others["eps"])
    if (cos is None) != (sin is None):
        given = "sin" if cos is None else "cos"
        checks.fail(f"cos and sin must both be tensors or both be None, got only {given}")
    _check_heads(checks, q, k, rotates=cos is not None)
    for side, x in (("q", q), ("k", k)):
        if x is not None and rms is not None:
            _check_affine(checks, side, x, others[f"{side}_weight"], others[f"{side}_bias"], rms)
        if x is not None and cos is not None:
            _check_tables(checks, x, cos, sin, others["rotary_dim"])
    return result_like(q), q.new_empty(0) if k is None else result_like(k)


def _reference(rms: bool | None, **others: Any) -> tuple[Tensor, Tensor]:
    q, k = reference.qk_norm_rope(norm_type=None if rms is None else norm_name(rms), **others)
    return q, q.new_empty(0) if k is None else k


def _ignored(call: Arguments) -> list[str]:
    sides = "qk" if call["rms"] is None else "k" if call["k"] is None else ""
    return [f"{side}_{parameter}" for side in sides for parameter in ("weight", "bias")]


def _shardable_axes(call: Arguments, rank: int) -> list[int]:
    """The heads stay together, because a norm may span them."""
    return [axis for axis in range(rank - 2) if call["k"] is None or call["k"].shape[axis] > 1]


def _operand_axes(call: Arguments, name: str, rank: int, axis: int) -> Axes:
    rule = rotary_axes if name in ("cos", "sin") else trailing_axes
    return rule(len(call[name].shape), rank)


_rope = define(
    Spec(
        name=_NAME,
        fake=_fake,
        reference=_reference,
        sharding=Sharding(_shardable_axes, _operand_axes),
        gradient=Gradient(
            {
                "q": FIRST,
                "k": SECOND,
                "q_weight": FIRST,
                "k_weight": SECOND,
                "q_bias": FIRST,
                "k_bias": SECOND,
            },
            _ignored,
            unread=lambda call, wanted: ["q", "k"] if call["rms"] is None else [],
        ),
    )
)


def qk_norm_rope(
    q: Tensor,
    k: Maybe,
    q_weight: Maybe,
    k_weight: Maybe,
    cos: Maybe,
    sin: Maybe,
    *,
    norm_type: str | None = "rms",
    interleaved: bool = True,
    eps: float = 1e-6,
    rotary_dim: int | None = None,
    q_bias: Maybe = None,
    k_bias: Maybe = None,
    out: OutPair | None = None,
) -> tuple[Tensor, Maybe]:
    """Normalises q and k, of [B, S, H, d] or [S, H, d], and rotates their first channels.

    A weight of d values normalises each head, one of H·d values the whole token; `norm_type=None`
    skips the norm with its weights. `cos` and `sin` end in one value a pair or one a channel of the
    `rotary_dim` rotated ones, and are [S, ·] or broadcast against q; None skips the rotation.
    `interleaved` pairs neighbours, otherwise the two halves. `k=None` returns `(q, None)`. `out` is
    a pair, either of which may be None.
    """
    rms = None if norm_type is None else is_rms(_NAME, norm_type)
    arguments: tuple[object, ...] = (q, k, q_weight, k_weight, cos, sin, rms, interleaved, eps)
    if out is not None or rotary_dim is not None or q_bias is not None or k_bias is not None:
        arguments += (rotary_dim, q_bias, k_bias)
    if out is None:
        q_out, k_out = _rope.call(*arguments)
        return q_out, None if k is None else k_out
    out = complete_pair(_NAME, out, q, k)
    _rope.out.call(*arguments, *out)
    return out  # type: ignore[return-value]
