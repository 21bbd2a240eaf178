"""Every op in float64, with the size of the terms that bounds its error.

Written apart from ditfuse.reference, which supplies the gradients and so is under test too.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from support.call import assert_same_bits, launches

MULTIPLE = 4  # of 2^-23 times the terms, as docs/numerics.md states


class Exact(NamedTuple):
    value: torch.Tensor
    terms: torch.Tensor
    dtype: torch.dtype


def _per_token(operand, x, index=None):
    if index is not None:
        count = operand.shape[-2]
        picked = torch.full(x.shape, math.nan, dtype=operand.dtype, device=x.device)
        for choice in range(count):
            chosen = (index.long() == choice)[..., None]
            picked = torch.where(chosen, operand[..., choice : choice + 1, :], picked)
        return picked
    if x.dim() == 3 and operand.dim() == 2:
        return operand[:, None]
    if x.dim() == 3 and operand.dim() == 4:
        return operand[:, :, 0].repeat_interleave(x.shape[1] // max(operand.shape[1], 1), 1)
    return operand


def _modulation(name, x, arguments, absent=0.0):
    rows, table = arguments.get(name), arguments.get(f"{name}_table")
    if not isinstance(rows, torch.Tensor) and table is None:
        return (absent if rows is None else rows), abs(absent if rows is None else rows)
    parts = [] if rows is None else [_per_token(rows.double(), x, arguments.get("index"))]
    parts += [] if table is None else [_per_token(table.double(), x)]
    return sum(parts), sum(part.abs() for part in parts)


def _norm(h, terms, weight, bias, norm_type, eps):
    if norm_type == "layer":
        h = h - h.mean(-1, keepdim=True)
        terms = terms + terms.mean(-1, keepdim=True)
    deviation = (h.square().mean(-1, keepdim=True) + eps).sqrt()
    h, terms = h / deviation, terms / deviation
    if weight is not None:
        h, terms = h * weight.double(), terms * weight.double().abs()
    if bias is not None and norm_type == "layer":
        h, terms = h + bias.double(), terms + bias.double().abs()
    return h, terms


def _modulated(h, terms, x, weight, bias, norm_type, eps=1e-5, **modulation):
    y, terms = _norm(h, terms, weight, bias, norm_type, eps)
    scale, scale_terms = _modulation("scale", x, modulation)
    shift, shift_terms = _modulation("shift", x, modulation)
    return Exact(y * (1 + scale) + shift, terms * (1 + scale_terms) + shift_terms, x.dtype)


def rmsnorm(input, weight=None, eps=1e-6):
    return [
        Exact(*_norm(input.double(), input.double().abs(), weight, None, "rms", eps), input.dtype)
    ]


def fused_norm_scale_shift(x, **rest):
    return [_modulated(x.double(), x.double().abs(), x, **rest)]


def fused_scale_residual_norm_scale_shift(residual, x, **rest):
    gate, gate_terms = _modulation("gate", x, rest, absent=1.0)
    h = residual.double() + gate * x.double()
    terms = residual.double().abs() + gate_terms * x.double().abs()
    if rest.get("index") is not None:
        rows = next(rest[n] for n in ("gate", "scale", "shift") if torch.is_tensor(rest[n]))
        index = rest["index"].long()[..., None]
        h = torch.where((index >= 0) & (index < rows.shape[-2]), h, math.nan)
    return [_modulated(h, terms, x, **rest), Exact(h, terms, residual.dtype)]


def eager_gate_add(residual, update, gate, gate_table=None, index=None):
    parts = [] if gate is None else [_per_token(gate, residual, index)]
    parts += [] if gate_table is None else [_per_token(gate_table, residual)]
    if parts:
        update = update * (parts[0] + parts[1] if len(parts) == 2 else parts[0])
    return (residual + update).to(residual.dtype)


def residual_gate_add(residual, update, **rest):
    """Eager rounds three times on the way; `verify` also demands its very bits."""
    gate, gate_terms = _modulation("gate", residual, rest, absent=1.0)
    floats = [t for t in (update, *rest.values()) if t is not None and t.is_floating_point()]
    coarsest = max(torch.finfo(t.dtype).eps for t in floats) * 2**23
    terms = residual.double().abs() + (gate_terms * update.double().abs() + 2**-14) * coarsest
    return [Exact(residual.double() + gate * update.double(), terms, residual.dtype)]


def timestep_embedding(
    t,
    dim,
    flip_sin_to_cos=False,
    downscale_freq_shift=0.0,
    scale=1.0,
    max_period=10000,
    out_dtype=torch.float32,
):
    half = dim // 2
    periods = [max_period ** (i / (half - downscale_freq_shift)) for i in range(half)]
    angles = scale * t.double()[..., None] / torch.tensor(periods, dtype=torch.float64).to(t.device)
    first, second = (torch.cos, torch.sin) if flip_sin_to_cos else (torch.sin, torch.cos)
    zeros = angles.new_zeros(*t.shape, dim % 2)
    size = angles.abs().clamp(max=1) + angles.abs() * 2**-26
    # A 16-bit cosine near 1 is rounded from a float32 that is itself 2^-25 off, at any angle.
    sizes = (size, size if out_dtype == torch.float32 else size + 2**-25 / (MULTIPLE * 2**-23))
    terms = torch.cat([*(sizes[::-1] if flip_sin_to_cos else sizes), zeros], -1)
    return [Exact(torch.cat([first(angles), second(angles), zeros], -1), terms, out_dtype)]


def patch_rows(x, frames, height, width):
    video = x if x.dim() == 5 else x[:, :, None]
    b, c, t, h, w = video.shape
    t, h, w = t // frames, h // height, w // width
    cells = video[:, :, : t * frames, : h * height, : w * width].double()
    cells = cells.reshape(b, c, t, frames, h, height, w, width).permute(0, 2, 4, 6, 1, 3, 5, 7)
    rows = cells.reshape(b, t * h * w, c * frames * height * width)
    return [Exact(rows, torch.zeros_like(rows), x.dtype)]


def patch_embed(x, weight, bias=None):
    """The product is F.linear's, which may round its terms in x's dtype."""

    def convolve(x, weight, bias):
        images = x.reshape(len(x), *weight.shape[1:]) if x.dim() == 2 else x
        convolution = F.conv3d if weight.dim() == 5 else F.conv2d
        tokens = convolution(images, weight, bias, weight.shape[2:]).flatten(2).mT
        return tokens[:, 0] if x.dim() == 2 else tokens

    wide = [None if t is None else t.double() for t in (x, weight, bias)]
    terms = convolve(*(None if t is None else t.abs() for t in wide))
    return [Exact(convolve(*wide), terms * max(torch.finfo(x.dtype).eps * 2**21, 1), x.dtype)]


def qk_norm_rope(
    q,
    k,
    q_weight,
    k_weight,
    cos,
    sin,
    norm_type="rms",
    interleaved=True,
    eps=1e-6,
    rotary_dim=None,
    q_bias=None,
    k_bias=None,
):
    def side(x, weight, bias):
        h, terms = x.double(), x.double().abs()
        if norm_type is not None:
            span = next((len(p) for p in (weight, bias) if p is not None), x.shape[-1])
            if span != x.shape[-1]:
                h, terms = h.flatten(-2), terms.flatten(-2)
            h, terms = (t.reshape(x.shape) for t in _norm(h, terms, weight, bias, norm_type, eps))
        if cos is None:
            return Exact(h, terms, x.dtype)
        size = x.shape[-1] if rotary_dim is None else rotary_dim
        channel = torch.arange(size, device=x.device)
        half = max(size // 2, 1)
        pair, second = (
            (channel // 2, channel % 2) if interleaved else (channel % half, channel // half)
        )
        partner = channel + (1 - 2 * second) * (1 if interleaved else half)
        c, s = (t.double()[..., channel if t.shape[-1] == size else pair] for t in (cos, sin))
        c, s = (c[:, None], s[:, None]) if cos.dim() == 2 else (c, s)
        turned = h[..., :size] * c + (2 * second - 1) * h[..., partner] * s
        turned_terms = terms[..., :size] * c.abs() + terms[..., partner] * s.abs()
        return Exact(
            torch.cat([turned, h[..., size:]], -1),
            torch.cat([turned_terms, terms[..., size:]], -1),
            x.dtype,
        )

    return [side(q, q_weight, q_bias)] + ([] if k is None else [side(k, k_weight, k_bias)])


def _gelu(x, approximate):
    if approximate == "tanh":
        return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * torch.erfc(-x / math.sqrt(2)) / 2


def gelu(x, approximate="none"):
    return [Exact(_gelu(x.double(), approximate), x.double().abs(), x.dtype)]


def gelu_mul(a, b, approximate="none"):
    return [Exact(_gelu(a.double(), approximate) * b, (a.double() * b).abs(), a.dtype)]


def silu_mul(a, b):
    return [Exact(a.double() * a.double().sigmoid() * b, (a.double() * b).abs(), a.dtype)]


def exact(call):
    return globals()[call.op](**call.arguments)


def excess(got, expected):
    """Each element's error beyond half an ulp, in units of 2^-23 times its terms."""
    value, terms, dtype = expected
    info = torch.finfo(dtype)
    size = torch.maximum(value.abs(), got.double().abs()).clamp(info.tiny, info.max)
    half_ulp = torch.exp2(size.log2().floor()) * info.eps / 2
    # The smallest normal float32 covers results that the kernels flush to zero.
    error = (got.double() - value).abs() - half_ulp - 2.0**-126
    same = (got == value.to(dtype)) | (got.isnan() & value.isnan())
    return torch.where(same | (error <= 0), 0.0, error / (terms * 2.0**-23)).nan_to_num(math.inf)


def assert_exact(results, expected, label=""):
    for got, want in zip(results, expected, strict=True):
        assert (got.shape, got.dtype) == (want.value.shape, want.dtype), label
        worst = float(excess(got.detach(), want).max()) if got.numel() else 0.0
        assert worst <= MULTIPLE, f"{worst:.3g} x 2^-23 of the terms beyond half an ulp: {label}"


def verify(call, run=None):
    """Makes the call, proves that a native kernel ran, and holds the results against float64."""
    with torch.no_grad():
        expected = exact(call)
        eager = eager_gate_add(**call.arguments) if call.op == "residual_gate_add" else None
    with launches() as ran:
        results = call.function() if run is None else run()
    only_a_product = call.op == "patch_embed" and call.lead.dim() == 2
    if any(result.numel() for result in results) and not only_a_product:
        assert ran, f"no native kernel ran: {call}"
    assert all(name.startswith(call.lead.device.type) for name in ran), ran
    assert_exact(results, expected, call)
    if eager is not None:
        assert_same_bits(results, eager)
    return results
