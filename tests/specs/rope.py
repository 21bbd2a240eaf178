"""QK-norm with rotary embedding."""

import itertools

import torch

from specs.norm import normalize
from support.call import Call
from support.spec import B, D, Exact, OpSpec, magnitude
from support.strategies import SIZES


def rope(q, k=None, q_weight=None, k_weight=None, cos=None, sin=None, **options):
    return Call(
        "qk_norm_rope", q=q, k=k, q_weight=q_weight, k_weight=k_weight, cos=cos, sin=sin, **options
    )


def _oracle(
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
        h, terms = x.double(), magnitude(x)
        if norm_type is not None:
            span = next((len(p) for p in (weight, bias) if p is not None), x.shape[-1])
            if span != x.shape[-1]:
                h, terms = h.flatten(-2), terms.flatten(-2)
            h, terms = normalize(h, terms, weight, bias, norm_type, eps)
            h, terms = h.reshape(x.shape), terms.reshape(x.shape)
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
        turned_terms = terms[..., :size] * magnitude(c) + terms[..., partner] * magnitude(s)
        return Exact(
            torch.cat([turned, h[..., size:]], -1),
            torch.cat([turned_terms, terms[..., size:]], -1),
            x.dtype,
        )

    return [side(q, q_weight, q_bias)] + ([] if k is None else [side(k, k_weight, k_bias)])


def _draw(d):
    size = d.pick(128, 64, 72, 80, 256, 8, 2, 6, 20, 264, 1030)
    tokens = [d.draw(SIZES) for _ in range(d.pick(2, 1))]
    rotates, norm_type = d.pick(True, True, False), d.pick("rms", "layer", None)
    heads = {"q": d.draw(SIZES), "k": d.maybe(lambda: d.draw(SIZES))}
    across = d.pick(False, True)
    arguments = {"norm_type": norm_type, "interleaved": d.pick(True, False)}
    for side, count in heads.items():
        if count is None:
            continue
        own = tokens if rotates else [*tokens[:-1], d.draw(SIZES)]
        arguments[side] = d.tensor((*own, count, size))
        span = size * count if (across if d.vectorizable else d.pick(False, True)) else size
        if norm_type is not None and d.pick(True, True, True, False):
            arguments[f"{side}_weight"] = d.parameter([span])
        if norm_type == "layer" and d.pick(True, False):
            arguments[f"{side}_bias"] = d.parameter([span])
    if rotates:
        rotary = d.pick(size, size, size // 16 * 8, size // 4 * 2)
        table_heads = heads["q"] if heads["k"] in (None, heads["q"]) else 1
        rows = d.pick(tokens[-1:], [d.pick(n, 1) for n in (*tokens, table_heads)])
        shape = (*rows, d.pick(rotary, rotary // 2))
        if d.pick(False, False, True):
            turns = torch.randn(shape, dtype=torch.complex64, generator=d.generator).to(d.device)
            arguments |= {"cos": turns.real, "sin": turns.imag}
        else:
            arguments |= {"cos": d.parameter(shape), "sin": d.parameter(shape)}
        arguments["rotary_dim"] = None if rotary == size else rotary
    return rope(**arguments)


def _packed_rope(make, s):
    q, k, _ = make(B, s, 3, 5, D).unbind(2)
    return rope(q, k, make(D), make(D), make.fp32(s, D), make.fp32(s, D))


def _odd_rope(make, s):
    return rope(
        make(B, s, 3, 10),
        make(B, s, 1, 10),
        make.fp32(30),
        make(10),
        make(B, s, 1, 3),
        make(B, s, 1, 3),
        norm_type="layer",
        interleaved=False,
        rotary_dim=6,
        q_bias=make(30),
    )


OPS = [
    OpSpec(
        "qk_norm_rope",
        oracle=_oracle,
        cases={
            "rope": _packed_rope,
            "rope-odd": _odd_rope,
            "rope-q_alone": lambda make, s: rope(make(B, s, 4, 32), q_weight=make(128)),
        },
        draw=_draw,
        gradients=["q", "k", "q_weight", "k_weight", "q_bias", "k_bias"],
    )
]


def rope_calls(make, size, heads=5):
    for interleaved, span in itertools.product((True, False), (size, size * heads)):
        q, k = make(2, 3, heads, size), make(2, 3, heads, size)
        tables = make.fp32(3, size), make.fp32(3, size)
        options = {"interleaved": interleaved, "norm_type": "layer", "q_bias": make(span)}
        yield rope(q, k, make(span), make(span), *tables, **options)
        # Per-head tables, or the absence of a norm, change how heads are assigned to threads.
        tables = make.fp32(3, heads, size), make.fp32(3, heads, size)
        norm_type = None if span == size else "rms"
        options = {"interleaved": interleaved, "norm_type": norm_type}
        yield rope(q, k, make(span), make(span), *tables, **options)


def variant_calls(make):
    for size in (6, 72, 128):
        yield from rope_calls(make, size)
    # A backward across these heads takes part of a warp, and then several warps.
    for heads in (2, 12):
        yield from rope_calls(make, 128, heads)
