"""RMSNorm, and the norm with modulation, alone or after a gated residual."""

import itertools
import math

import torch

from specs.residual import gate_add, modulation
from support.call import Call
from support.spec import B, D, Exact, OpSpec, magnitude


def plain_norm(x, scale=None, shift=None, norm_type="layer", weight=None, bias=None, **options):
    return Call(
        "fused_norm_scale_shift",
        x=x,
        weight=weight,
        bias=bias,
        scale=scale,
        shift=shift,
        norm_type=norm_type,
        **options,
    )


def gated_norm(
    residual,
    x,
    gate=None,
    scale=None,
    shift=None,
    norm_type="layer",
    weight=None,
    bias=None,
    **options,
):
    return Call(
        "fused_scale_residual_norm_scale_shift",
        residual=residual,
        x=x,
        gate=gate,
        weight=weight,
        bias=bias,
        scale=scale,
        shift=shift,
        norm_type=norm_type,
        **options,
    )


def normalize(h, terms, weight, bias, norm_type, eps):
    """Returns the value and the terms of a norm over the last axis, given those of its input."""
    if norm_type == "layer":
        h = h - h.mean(-1, keepdim=True)
        terms = terms + terms.mean(-1, keepdim=True)
    deviation = (h.square().mean(-1, keepdim=True) + eps).sqrt()
    h, terms = h / deviation, terms / deviation.detach()
    if terms.requires_grad:
        # If u is the gradient of the normalised row n, the deviation contributes -n * mean(u * n)
        # to the input's gradient. This adds that summand's magnitude, and changes no value.
        projection = (terms.detach() * terms).mean(-1, keepdim=True)
        terms = terms + terms.detach() * (projection - projection.detach())
    if weight is not None:
        h, terms = h * weight.double(), terms * magnitude(weight)
    if bias is not None and norm_type == "layer":
        h, terms = h + bias.double(), terms + magnitude(bias)
    return h, terms


def _modulated(h, terms, x, weight, bias, norm_type, eps=1e-5, **rest):
    y, terms = normalize(h, terms, weight, bias, norm_type, eps)
    scale, scale_terms = modulation("scale", x, rest)
    shift, shift_terms = modulation("shift", x, rest)
    return Exact(y * (1 + scale) + shift, terms * (1 + scale_terms) + shift_terms, x.dtype)


def _rmsnorm_oracle(input, weight=None, eps=1e-6):
    y, terms = normalize(input.double(), magnitude(input), weight, None, "rms", eps)
    return [Exact(y, terms, input.dtype)]


def _plain_oracle(x, **rest):
    return [_modulated(x.double(), magnitude(x), x, **rest)]


def _gated_oracle(residual, x, **rest):
    gate, gate_terms = modulation("gate", x, rest, absent=1.0)
    h = residual.double() + gate * x.double()
    terms = magnitude(residual) + gate_terms * magnitude(x)
    if rest.get("index") is not None:
        rows = next(rest[n] for n in ("gate", "scale", "shift") if torch.is_tensor(rest[n]))
        index = rest["index"].long()[..., None]
        h = torch.where((index >= 0) & (index < rows.shape[-2]), h, math.nan)
    return [_modulated(h, terms, x, **rest), Exact(h, terms, residual.dtype)]


def _draw_affine(d, width):
    norm_type = d.pick("layer", "rms")
    return {
        "norm_type": norm_type,
        "weight": d.maybe(lambda: d.parameter([width])),
        "bias": d.maybe(lambda: d.parameter([width])) if norm_type == "layer" else None,
        "eps": d.pick(1e-5, 1e-6, 1e-2),
    }


def _draw_rmsnorm(d):
    shape = d.shape()
    return Call("rmsnorm", input=d.tensor(shape), weight=d.maybe(lambda: d.parameter(shape[-1:])))


def _draw_plain(d):
    shape = d.shape()
    return plain_norm(
        d.tensor(shape), **_draw_affine(d, shape[-1]), **d.modulation(shape, ["scale", "shift"])
    )


def _draw_gated(d):
    shape = d.shape()
    drawn = d.modulation(shape, ["gate", "scale", "shift"])
    if drawn["gate"] is None and "gate_table" not in drawn:
        drawn["gate"] = d.pick(None, 1, -0.75)
    return gated_norm(d.tensor(shape), d.tensor(shape), **_draw_affine(d, shape[-1]), **drawn)


def _indexed_with_tables(make, s):
    return gated_norm(
        make(B, s, D),
        make(B, s, D),
        *make(B, 3, 3 * D).chunk(3, -1),
        gate_table=make.fp32(D),
        scale_table=make.fp32(1, 1, D),
        shift_table=make.fp32(B, 1, D),
        index=make.integers(3, B, s),
    )


_PARAMETERS, _TABLES = ["weight", "bias", "scale", "shift"], ["scale_table", "shift_table"]

OPS = [
    OpSpec(
        "rmsnorm",
        oracle=_rmsnorm_oracle,
        cases={
            "rmsnorm": lambda make, s: Call(
                "rmsnorm", input=make(B, s, 1536), weight=make.fp32(1536)
            ),
            "rmsnorm-odd": lambda make, s: Call("rmsnorm", input=make(B, s, 1031), eps=1e-3),
        },
        draw=_draw_rmsnorm,
        gradients=["input", "weight"],
    ),
    OpSpec(
        "fused_norm_scale_shift",
        oracle=_plain_oracle,
        cases={
            "norm": lambda make, s: plain_norm(
                make(B, s, 1024), *make.fp32(B, 1, 2048).chunk(2, -1)
            ),
            "norm-frames": lambda make, s: plain_norm(
                make(B, s, D), make(B, 3, 1, D), make(B, D), weight=make(D), bias=make(D)
            ),
            "norm-transposed": lambda make, s: plain_norm(
                make(B, D, s).mT, make(B, s, 1), None, "rms"
            ),
            "norm-table": lambda make, s: plain_norm(
                make(B, s, D), *make(B, s, 2 * D).chunk(2, -1), scale_table=make.fp32(D)
            ),
        },
        draw=_draw_plain,
        gradients=["x", *_PARAMETERS, *_TABLES],
    ),
    OpSpec(
        "fused_scale_residual_norm_scale_shift",
        oracle=_gated_oracle,
        cases={
            "residual_norm": lambda make, s: gated_norm(
                make(B, s, D), make(B, s, D), *make.fp32(B, 3, D).chunk(3, 1)
            ),
            "residual_norm-number": lambda make, s: gated_norm(
                make.fp32(B, s, 65), make(B, s, 65), 0.5, weight=make(65), norm_type="rms"
            ),
            "residual_norm-options": _indexed_with_tables,
        },
        draw=_draw_gated,
        gradients=["residual", "x", "gate", *_PARAMETERS, "gate_table", *_TABLES],
    ),
]


def row_calls(make, width, rows=3):
    """One call for each of the general norm kernels."""
    x, per_token, per_sample = make(2, rows, width), make(2, rows, width), make.fp32(2, 1, width)
    options = {"scale_table": make.fp32(width), "index": make.integers(rows, 2, rows)}
    yield Call("rmsnorm", input=x, weight=make(width)[:1].expand(width))
    yield plain_norm(x, per_token, per_sample, weight=make(width))
    yield plain_norm(x, per_token, None, "rms", **options)
    yield gated_norm(make(2, rows, width), x, per_sample, per_token, make(1), bias=make(width))
    yield gated_norm(make(2, rows, width), x, per_token, per_token, **options)


def specialized_calls(make, width, rows=3):
    """One call for each specialized kernel, whose parameters are float32 or of x's dtype."""
    x, (gate, scale) = make(2, rows, width), make(2, 1, 2 * width).chunk(2, -1)
    yield Call("rmsnorm", input=x, weight=make(width))
    yield plain_norm(x, scale, make(width))
    yield gated_norm(make(2, rows, width), x, gate, scale, make(2, 1, width))
    wide = make.fp32(2, 3, width).chunk(3, 1)
    yield plain_norm(x, *wide[1:], "rms")
    yield gated_norm(make(2, rows, width), x, *wide)


def weighted_calls(make, width, rows=3):
    """The forms of the specialized kernel for a weight and a scale. The second is a sandwich."""
    x, scale, weight = make(2, rows, width), make(2, 1, width), make(width)
    yield plain_norm(x, scale, None, "rms", weight)
    yield plain_norm(x, scale, make(2, rows, width), "rms", weight, scale_table=make.fp32(1))
    yield plain_norm(x, make(2, rows, width), make(width), "layer", weight)


def paired_calls(make):
    """An odd number of narrow rows, enough for the CUDA kernels whose blocks take two each."""
    if make.device == "cpu" or make.dtype == torch.float32:
        return
    for width in (1016, 1152):
        x = make(3, 344, width)[:, 1:]
        yield Call("rmsnorm", input=x, weight=make(width))
        yield plain_norm(x, make(3, 1, width), make(width))


def persistent_calls(make, parameter_dtypes=(torch.float32,)):
    """Enough rows for the CUDA kernels whose blocks stride through them, in two samples."""
    if make.device == "cpu" or make.dtype == torch.float32:
        return
    elements = 10 * 2**20
    values = make(elements)
    for width, dtype in itertools.product((1024, 1528, 5120), parameter_dtypes):
        x = values[: elements // width // 2 * width * 2].view(2, -1, width)[:, 1:]
        yield plain_norm(x, make.fp32(2, 2, width).to(dtype)[:, 1:], make.fp32(width).to(dtype))


def specialized_backward_calls(make, width, rows=3):
    """The specialized backward kernels also take mixed dtypes, scalars, a weight or an index."""
    yield from specialized_calls(make, width, rows)
    x, affine = make(2, rows, width), {"weight": make.fp32(width), "bias": make(width)}
    yield plain_norm(x, make.fp32(2, 1, width), make(1), "rms")
    yield plain_norm(x, **affine)
    yield plain_norm(x, *make(2, 2, 2 * width).chunk(2, -1), index=make.integers(2, 2, rows))
    yield gated_norm(make(2, rows, width), x, make(2, 1, 1), make.fp32(width), make.fp32(width))
    yield gated_norm(make(2, rows, width), x, make.fp32(width), **affine)


def indexed_calls(make, width, choices, tokens):
    """Each op that takes an index, with choices that are shared, per sample, or both."""
    x, index = make(2, tokens, width), make.integers(choices, 2, tokens)
    shared, own = make(choices, width), make.fp32(2, choices, width)
    yield plain_norm(x, shared, make(1, choices, 1), weight=make(width), index=index)
    yield plain_norm(x, own, shared, index=index)
    options = {"scale_table": make.fp32(width), "index": index[0].long()}
    yield gated_norm(make(2, tokens, width), x, shared, own, make(2, choices, width), **options)
    yield gate_add(make(2, tokens, width), x, own, gate_table=make(width), index=index)
    # Here the tokens that use one sample's choices are not consecutive in memory.
    yield gate_add(*make(2, 3, 2, tokens, width), own, index=make.integers(choices, 3, 1, tokens))


# Rows of 2, 3 and 4 vectors a thread: within a warp, across warps, and with idle threads.
PACKED_VECTORS = (5, 48, 128, 191, 256, 640, 2048)
DENSE_WIDTHS = (65, 101, 301, 2501, 8195)


def variant_calls(make):
    per_vector = 16 // make.dtype.itemsize
    for vectors in PACKED_VECTORS:
        yield from row_calls(make, vectors * per_vector)
        yield from specialized_backward_calls(make, vectors * per_vector)
        yield from weighted_calls(make, vectors * per_vector)
    yield from paired_calls(make)
    yield from persistent_calls(make)
    # With this many rows, the thread groups of a backward block combine their partial sums.
    for vectors in (5, 128):
        yield from specialized_calls(make, vectors * per_vector, rows=1024 // vectors + 56)
    # With up to four choices, each of those groups sums every choice in turn.
    for width, choices in ((40, 2), (1024, 3)):
        yield from indexed_calls(make, width, choices, tokens=300)
    # With more than 32 choices, the backward sorts the rows by their index.
    for width in (64, 65):
        yield from indexed_calls(make, width, choices=33, tokens=70)
    for width in DENSE_WIDTHS:
        yield from row_calls(make, width)
    if make.dtype == torch.bfloat16:  # The remaining kernels are the same for every dtype.
        yield from row_calls(make, 2**16 + 1, rows=1)
        # These gradients have more rows than the scratch buffer, and one is summed over columns.
        for width in (2048, 2047):
            yield plain_norm(make(2, 1030, width), make(1, 1030, width), make(1, 1030, 1))
