"""The ops that return FP8, beside a plain op followed by PyTorch's own quantising."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ditfuse
from bench.case import Case, Inputs, random, tensors
from bench.ops import activation, norm

# A peer that skips or adds one rounding to bfloat16 moves some values by a whole step of FP8.
PEER_TOLERANCE = 4e-2

_PLAIN_CASES = (
    "rmsnorm 32760x1536",
    "norm 4608x3072 bf16",
    "norm 32760x1536 bf16",
    "norm 32760x1536 fp32",
    "residual_norm 4608x3072 bf16",
    "residual_norm 32760x1536 fp32",
    "gelu 32760x8960 tanh",
    "gelu 4608x12288 tanh",
    "silu_mul 4608x18432 halves",
    "silu_mul 4224x10240",
)


def _eager_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True).float() / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _then(quantize: Callable[[Tensor], Any], results: Any) -> Any:
    first, *others = tensors(results)
    return quantize(first), others


def _fp8_form(plain: Case) -> Case:
    def fused(ops: Any, *inputs: Any) -> Any:
        if ops is ditfuse:
            return plain.fused(ditfuse.fp8, *inputs)
        return _then(ops.fp8_quantize, plain.fused(ops, *inputs))

    return replace(
        plain,
        op=f"fp8_{plain.op}",
        fused=fused,
        eager=lambda *inputs: _then(_eager_quantize, plain.eager(*inputs)),
        eager_bf16=None,
        peers={},
        headline=False,
        peer_tolerance=PEER_TOLERANCE,
    )


def _quantize(rows: int, width: int) -> Case:
    return Case(
        "fp8_quantize",
        "",
        rows,
        width,
        lambda count: (random(1, count, width),),
        lambda ops, x: ops.fp8.quantize(x) if ops is ditfuse else ops.fp8_quantize(x),
        _eager_quantize,
        peer_tolerance=PEER_TOLERANCE,
    )


def _joined_gelu(rows: int, width: int) -> Case:
    """A FLUX single block projects the attention output and the activation together."""

    def inputs(count: int) -> Inputs:
        return random(1, count, width), random(1, count, width // 4)

    def fused(ops: Any, x: Tensor, prefix: Tensor) -> Any:
        if ops is ditfuse:
            return ops.fp8.gelu(x, approximate="tanh", prefix=prefix)
        return ops.fp8_quantize(ops.gelu(x, approximate="tanh"), prefix=prefix)

    def eager(x: Tensor, prefix: Tensor) -> Any:
        return _eager_quantize(torch.cat([prefix, F.gelu(x, approximate="tanh")], -1))

    return Case(
        "fp8_gelu", "prefix=", rows, width, inputs, fused, eager, peer_tolerance=PEER_TOLERANCE
    )


def cases() -> Iterator[Case]:
    plain = {case.name: case for case in (*norm.cases(), *activation.cases())}
    yield from (_quantize(*size) for size in (norm.FLUX, norm.WAN, (75600, 5120)))
    yield from (_fp8_form(plain[name]) for name in _PLAIN_CASES)
    yield _joined_gelu(4608, 12288)
