"""QK-norm with rotary embedding, as each family of models calls it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.case import BACKWARD, EPS, FROZEN, Call, Case, Inputs, Training, random


def sglang_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor
) -> Call:
    from sglang.kernels.ops.diffusion.rope.qknorm_rope_jit import fused_qknorm_rope_out_of_place

    if cos.shape[-1] == q.shape[-1]:
        cos, sin = cos[:, ::2], sin[:, ::2]
    table = torch.cat([cos, sin], -1)
    positions = torch.arange(len(table), device=q.device)
    q, k = q[0], k[0]

    def call() -> tuple[Tensor, Tensor]:
        q_out, k_out = torch.empty_like(q), torch.empty_like(k)
        fused_qknorm_rope_out_of_place(
            q, k, q_out, k_out, q_weight, k_weight, table, positions, is_neox=False
        )
        return q_out, k_out

    return call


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
            x = F.rms_norm(rows, weight.shape, weight, EPS).view_as(x)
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
    others = {"sglang": sglang_rope} if comparable else {}
    form = f"d={size} {form}"
    return Case("qk_norm_rope", form, tokens, heads * size, inputs, fused, eager, others)


def cases() -> Iterator[Case]:
    backward, frozen = Training(BACKWARD, (0, 1, 2, 3)), Training(FROZEN, (0, 1))
    flux, long_flux = _case("FLUX", 4608, 24, 128), _case("FLUX", 118800, 24, 128)
    yield from (replace(flux, headline=True), flux.trained(backward), flux.trained(frozen))
    yield from (long_flux, long_flux.trained(backward))
    for tokens in (4608, 118800):
        yield _case("pair table", tokens, 24, 128, table="pairs")
    yield _case("Qwen-Image", 4096, 24, 128, table="complex")
    yield _case("FLUX.2 packed", 4608, 48, 128, packed=True)
    wan = _case("Wan", 32760, 12, 128, norm="token")
    yield from (wan, wan.trained(backward), wan.trained(frozen))
    large_wan = _case("Wan", 75600, 40, 128, norm="token")
    yield from (large_wan, large_wan.trained(backward))
    yield _case("LTX", 7392, 32, 64, norm="token", table="heads")
    yield _case("per head", 17550, 48, 64)
    yield _case("per head", 16384, 12, 256)
    for heads, size in ((12, 128), (16, 80), (16, 72)):
        tower = _case("tower", 16384, heads, size, norm=None, interleaved=False, packed=True)
        yield tower
        if size == 80:
            # Without a norm, the backward reads neither q nor k.
            yield tower.trained(replace(frozen, unread=(0, 1)))
        yield _case("halves", 16384, heads, size, interleaved=False)
