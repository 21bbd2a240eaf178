"""What the tests of hard inputs share."""

import pytest
import torch

from support.call import Call
from support.cases import gate_add, gated_norm, plain_norm, rope

BF16 = torch.bfloat16
each_norm = pytest.mark.parametrize("norm_type", ["layer", "rms"])


def alt(a, device, *rows, width=64, dtype=BF16):
    """Rows of +a, -a, +a, ..., which both norms turn into alt(1)."""
    return torch.tensor([a, -a], dtype=dtype, device=device).repeat(*rows, width // 2)


def norms_of(x, eps=1e-6):
    """Every op that normalises, on x of [rows, width]."""
    yield Call("rmsnorm", input=x, eps=eps)
    for norm_type in ("layer", "rms"):
        yield plain_norm(x, norm_type=norm_type, eps=eps)
        yield gated_norm(torch.zeros_like(x), x, norm_type=norm_type, eps=eps)
        yield rope(x[:, None], norm_type=norm_type, eps=eps)


def calls_on(x, make):
    """Every op that takes activations, on x of [B, S, D]."""
    width = x.shape[-1]
    yield Call("rmsnorm", input=x, weight=make(width))
    yield plain_norm(x, make(width), make(width), weight=make(width), bias=make(width))
    yield gated_norm(x, x, make(width), make(width), make(width), "rms", make(width))
    yield gate_add(x, x, make(width))
    yield rope(x, x, make(width), make(width))
    yield Call("gelu", x=x)
    yield Call("silu_mul", a=x, b=x)
    yield Call("gelu_mul", a=x, b=x, approximate="tanh")
