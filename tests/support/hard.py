"""Inputs with known results, and calls of several ops on one given tensor."""

import pytest
import torch

from specs.norm import (
    gated_norm,
    plain_norm,
)
from specs.residual import gate_add
from specs.rope import rope
from support.call import Call

BF16 = torch.bfloat16
each_norm = pytest.mark.parametrize("norm_type", ["layer", "rms"])


def alt(a, device, *rows, width=64, dtype=BF16):
    """Rows that alternate between +a and -a. Both norms turn them into alt(1)."""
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
