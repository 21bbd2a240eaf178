"""GELU, and the gated activations."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import ditfuse
from bench.case import FROZEN, Case, Inputs, Training, random


def _gelu(approximate: str, rows: int, width: int) -> Case:
    return Case(
        "gelu",
        approximate,
        rows,
        width,
        lambda count: (random(1, count, width),),
        lambda ops, x: ops.gelu(x, approximate=approximate),
        partial(F.gelu, approximate=approximate),
    )


def _gelu_into_join(rows: int, width: int) -> Case:
    """A FLUX single block appends the activation to the attention output."""

    def joined(x: Tensor) -> Tensor:
        return x.new_empty(1, x.shape[1], width + width // 4)[..., width // 4 :]

    def fused(ops: Any, x: Tensor) -> Any:
        options = {"out": joined(x)} if ops is ditfuse else {}
        return ops.gelu(x, approximate="tanh", **options)

    def eager(x: Tensor) -> Tensor:
        return joined(x).copy_(F.gelu(x, approximate="tanh"))

    return Case("gelu", "out=", rows, width, lambda count: (random(1, count, width),), fused, eager)


def _gated(op: str, rows: int, width: int, halves: bool) -> Case:
    def inputs(count: int) -> Inputs:
        if halves:
            return random(count, 2 * width).chunk(2, -1)
        return random(count, width), random(count, width)

    activation = F.silu if op == "silu_mul" else F.gelu
    return Case(
        op,
        "halves" if halves else "",
        rows,
        width,
        inputs,
        lambda ops, a, b: getattr(ops, op)(a, b),
        lambda a, b: activation(a) * b,
    )


def _and_backward(case: Case, *operands: int) -> tuple[Case, Case]:
    return case, case.trained(Training(FROZEN, operands))


def cases() -> Iterator[Case]:
    yield from _and_backward(_gelu("tanh", 32760, 8960), 0)
    yield _gelu("tanh", 4608, 12288)
    yield from _and_backward(_gelu("none", 32760, 8960), 0)
    yield _gelu_into_join(4608, 12288)
    yield from _and_backward(_gated("silu_mul", 4608, 18432, halves=True), 0, 1)
    yield _gated("silu_mul", 4224, 10240, halves=False)
    yield from _and_backward(_gated("silu_mul", 4096, 3420, halves=False), 0, 1)
    yield _gated("silu_mul", 4096, 3420, halves=True)
    yield _gated("gelu_mul", 4608, 18432, halves=True)
