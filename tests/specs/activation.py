"""GELU, and the gated activations."""

import math

import torch

from support.call import Call
from support.spec import ELEMENTWISE_WIDTHS, B, D, Exact, OpSpec, magnitude, with_derivative


def _gelu(x, approximate):
    if approximate == "tanh":
        return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * torch.erfc(-x / math.sqrt(2)) / 2


def _terms(x):
    """A sigmoid's derivative contains 1 - s, which cancels, and x multiplies that error."""
    size = x.detach().double().abs()
    return with_derivative(size, x.double(), 1 + size)


def _gelu_oracle(x, approximate="none"):
    return [Exact(_gelu(x.double(), approximate), _terms(x), x.dtype)]


def _gelu_mul_oracle(a, b, approximate="none"):
    return [Exact(_gelu(a.double(), approximate) * b, _terms(a) * magnitude(b), a.dtype)]


def _silu_mul_oracle(a, b):
    return [Exact(a.double() * a.double().sigmoid() * b, _terms(a) * magnitude(b), a.dtype)]


def _spec(op, operands, oracle, case):
    def draw(d):
        shape = d.pick(*[d.shape()] * 9, ())
        options = {} if op == "silu_mul" else {"approximate": d.pick("none", "tanh")}
        return Call(op, **{name: d.tensor(shape) for name in operands}, **options)

    return OpSpec(op, oracle, {op: lambda make, s: Call(op, **case(make, s))}, draw, operands)


def _halves(make, s):
    a, b = make(B, s, 120).chunk(2, -1)
    return {"a": a, "b": b}


OPS = [
    _spec("silu_mul", ["a", "b"], _silu_mul_oracle, _halves),
    _spec(
        "gelu_mul",
        ["a", "b"],
        _gelu_mul_oracle,
        lambda make, s: {"a": make(B, s, 65), "b": make.fp32(B, s, 65)},
    ),
    _spec("gelu", ["x"], _gelu_oracle, lambda make, s: {"x": make(B, s, D), "approximate": "tanh"}),
]


def activation_calls(make, width, rows=3):
    """Plain and gated activations, on rows with gaps between them."""
    a, b = make(2, rows, 2 * width).chunk(2, -1)
    yield Call("gelu", x=a)
    yield Call("gelu", x=a, approximate="tanh")
    yield Call("silu_mul", a=a, b=b)


def variant_calls(make):
    for width in ELEMENTWISE_WIDTHS:
        yield from activation_calls(make, width)
