"""QK-norm with rotary embedding, as each family of models calls it."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench import peers
from bench.case import Case, Inputs, random


def _case(
    form: str,
    tokens: int,
    heads: int,
    size: int,
    *,
    norm: str | None = "head",
    interleaved: bool = True,
    table: str = "channels",
    packed: bool = False,
) -> Case:
    def inputs(count: int) -> Inputs:
        if packed:
            q, k, _ = random(1, count, 3, heads, size).unbind(2)
        else:
            q, k = random(1, count, heads, size), random(1, count, heads, size)
        span = size * heads if norm == "token" else size
        weights = (random(span), random(span)) if norm else (None, None)
        rows = (1, count, heads) if table == "heads" else (count,)
        angles = random(*rows, size // 2, dtype=torch.float32)
        if table == "complex":
            turns = torch.polar(torch.ones_like(angles), angles)
            return (q, k, *weights, turns.real, turns.imag)
        if table != "pairs":
            angles = angles.repeat_interleave(2, -1) if interleaved else angles.tile(2)
        return (q, k, *weights, angles.cos(), angles.sin())

    def side(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor) -> Tensor:
        if weight is not None:
            rows = x.flatten(2) if norm == "token" else x
            x = F.rms_norm(rows, weight.shape, weight, peers.EPS).view_as(x)
        if cos.dim() == 2:
            cos, sin = cos[:, None], sin[:, None]
        if cos.shape[-1] != size:
            cos, sin = cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
        if interleaved:
            turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
        else:
            turned = torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1)
        return (x.float() * cos + turned.float() * sin).type_as(x)

    def eager(q: Tensor, k: Tensor, q_weight: Any, k_weight: Any, *tables: Tensor) -> Any:
        return side(q, q_weight, *tables), side(k, k_weight, *tables)

    def fused(ops: Any, *operands: Any) -> Any:
        return ops.qk_norm_rope(*operands, norm_type=norm and "rms", interleaved=interleaved)

    comparable = norm == "head" and interleaved and size == 128 and not packed
    others = {"sglang": peers.sglang_rope} if comparable else {}
    form = f"d={size} {form}"
    return Case("qk_norm_rope", form, tokens, heads * size, inputs, fused, eager, others)


def cases() -> Iterator[Case]:
    for tokens in (4608, 118800):
        yield _case("FLUX", tokens, 24, 128)
        yield _case("pair table", tokens, 24, 128, table="pairs")
    yield _case("Qwen-Image", 4096, 24, 128, table="complex")
    yield _case("FLUX.2 packed", 4608, 48, 128, packed=True)
    yield _case("Wan", 32760, 12, 128, norm="token")
    yield _case("Wan", 75600, 40, 128, norm="token")
    yield _case("LTX", 7392, 32, 64, norm="token", table="heads")
    yield _case("per head", 17550, 48, 64)
    yield _case("per head", 16384, 12, 256)
    for heads, size in ((12, 128), (16, 80), (16, 72)):
        yield _case("tower", 16384, heads, size, norm=None, interleaved=False, packed=True)
        yield _case("halves", 16384, heads, size, interleaved=False)
