"""The FP8 ops, each of which quantises the first result of a plain op."""

import math

import torch
import torch.nn.functional as F

from specs import activation, norm
from support.call import Call
from support.spec import MULTIPLE, B, D, Exact, OpSpec

FP8, LARGEST, TINY = torch.float8_e4m3fn, 448.0, 2.0**-126

_PLAIN = {op.name: op for op in (*norm.OPS, *activation.OPS)}
_TAKE_A_PREFIX = ("quantize", "gelu", "silu_mul", "gelu_mul")


def as_fp8(call, **options):
    return Call(f"fp8_{call.op}", **call.arguments, **options)


def _row_maximum(values):
    return F.pad(values, (0, 1)).amax(-1, keepdim=True)  # A row may have no columns.


def quantize_in_float64(x, min_scale=0.0):
    """Rounding a float64 quotient of two float32 numbers gives exactly their float32 quotient."""
    scale = (_row_maximum(x.double().abs()) / LARGEST).float().clamp(min=max(min_scale, TINY))
    scale = torch.where(scale.isfinite(), scale, math.nan)
    return (x.double() / scale.double()).float().to(FP8), scale


def _oracle(plain):
    def oracle(min_scale=0.0, prefix=None, **arguments):
        (y, terms, dtype), *others = plain(**arguments)
        # The plain result is rounded to its own dtype before it is quantised.
        info = torch.finfo(dtype)
        terms = terms + y.abs().clamp(min=info.tiny) * info.eps / 2 * 2**23 / MULTIPLE
        if prefix is not None:
            y, terms = torch.cat([prefix, y], -1), torch.cat([torch.zeros_like(prefix), terms], -1)
        scale = (_row_maximum(y.abs()) / LARGEST).clamp(min=max(min_scale, TINY))
        scale_terms = _row_maximum(terms) / LARGEST + scale
        data = y / scale
        return [
            Exact(data, (terms + data.abs() * scale_terms) / scale, FP8),
            Exact(scale, scale_terms, torch.float32),
            *others,
        ]

    return oracle


def _in_two_steps(name):
    def run(min_scale=0.0, prefix=None, **arguments):
        y, *others = (arguments["x"],) if name == "quantize" else Call(name, **arguments).function()
        rows = y if prefix is None else torch.cat([prefix, y], -1)
        return *quantize_in_float64(rows, min_scale), *others

    return run


def _spec(name, cases):
    def draw(d):
        call = Call(name, x=d.tensor(d.shape())) if name == "quantize" else _PLAIN[name].draw(d)
        if call.first.dim() == 0:
            call = call.map(lambda t: t[None])
        options = {"min_scale": d.pick(0.0, 0.0, 1e-12, 2.0**-7)}
        if name in _TAKE_A_PREFIX and d.pick(True, False):
            shape = (*call.first.shape[:-1], d.shape()[-1])
            options["prefix"] = d.tensor(shape, [call.first.dtype])
        return as_fp8(call, **options)

    def unchanged(x):
        return [Exact(x.double(), x.double().abs(), x.dtype)]

    oracle = _oracle(unchanged if name == "quantize" else _PLAIN[name].oracle)
    return OpSpec(f"fp8_{name}", oracle, cases, draw, same_bits_as=_in_two_steps(name))


def _spec_with_plain_cases(name, *cases):
    def converted(case):
        return lambda make, s: as_fp8(_PLAIN[name].cases[case](make, s))

    return _spec(name, {f"fp8_{case}": converted(case) for case in cases})


def _joined_gelu(make, s):
    return Call("fp8_gelu", x=make(B, s, 4 * D), prefix=make(B, s, D), approximate="tanh")


def _bounded(make, s):
    return Call("fp8_quantize", x=make(B, s, 200), min_scale=2.0**-7)


OPS = [
    _spec("quantize", {"fp8_quantize": _bounded}),
    _spec("gelu", {"fp8_gelu": _joined_gelu}),
    _spec_with_plain_cases("silu_mul", "silu_mul"),
    _spec_with_plain_cases("gelu_mul", "gelu_mul"),
    _spec_with_plain_cases("rmsnorm", "rmsnorm"),
    _spec_with_plain_cases("fused_norm_scale_shift", "norm"),
    _spec_with_plain_cases(
        "fused_scale_residual_norm_scale_shift", "residual_norm", "residual_norm-options"
    ),
]


def activation_calls(make, width, seam=0, rows=3):
    """Both programs of the activations, on rows with gaps between them."""
    a, b = make(2, rows, 2 * width).chunk(2, -1)
    options = {"prefix": make(2, rows, seam)} if seam else {}
    yield Call("fp8_quantize", x=a, **options)
    yield Call("fp8_gelu", x=a, **options)
    yield Call("fp8_silu_mul", a=a, b=b, **options)


def norm_calls(make, width, rows=3):
    for calls in (norm.row_calls, norm.specialized_calls, norm.weighted_calls):
        yield from map(as_fp8, calls(make, width, rows))


def paired_calls(make):
    return (as_fp8(call) for call in norm.paired_calls(make) if call.op == "rmsnorm")


def persistent_calls(make):
    return map(as_fp8, norm.persistent_calls(make, (torch.float32, make.dtype)))


def variant_calls(make):
    per_vector = 16 // make.dtype.itemsize
    for width in (*(vectors * per_vector for vectors in norm.PACKED_VECTORS), *norm.DENSE_WIDTHS):
        yield from norm_calls(make, width)
        yield from activation_calls(make, width)
    yield from paired_calls(make)
    yield from persistent_calls(make)
    for width, seam in ((40, 8), (12288, 3072), (65, 8), (64, 3)):
        yield from activation_calls(make, width, seam)
    if make.dtype == torch.bfloat16:  # The remaining kernels are the same for every dtype.
        yield from map(as_fp8, norm.row_calls(make, 2**16 + 1, rows=1))
        yield from activation_calls(make, 2**16 + 1, rows=1)
