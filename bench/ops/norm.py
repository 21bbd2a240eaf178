"""The norms and the gated residual, at the sizes and in the forms that models use."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.case import BACKWARD, EPS, FROZEN, Call, Case, Inputs, Peer, Training, random

# Sizes are (rows, width).
WAN, FLUX = (32760, 1536), (4608, 3072)
VIDEO_MODELS = [(115200, 3072), (75600, 5120), WAN]
OTHER_MODELS = [
    FLUX,
    (27280, 3072),
    (4608, 6144),
    (16384, 3840),
    (14784, 2048),
    (12288, 4096),
    (16384, 2432),
    (35100, 1920),
    (32768, 1280),
    (32768, 1152),
]

# Takes (rows, width). Returns gate, scale and shift, optionally followed by their three tables and
# by the index.
Modulation = Callable[[int, int], Inputs]


def sglang_rmsnorm(x: Tensor, weight: Tensor) -> Call:
    from sglang.kernels.ops.layernorm.norm import rmsnorm

    def call() -> Tensor:
        out = torch.empty_like(x)
        rmsnorm(x, weight, out)
        return out

    return call


def liger_rmsnorm(x: Tensor, weight: Tensor) -> Call:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return lambda: LigerRMSNormFunction.apply(x, weight, EPS, 0.0, "llama", False)  # not in place


def liger_modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Call:
    """Modulation that the whole batch shares is a LayerNorm's weight and bias."""
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    return lambda: LigerLayerNormFunction.apply(x, 1 + scale.flatten(), shift.flatten(), EPS)


def sglang_modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Call:
    """SGLang's Triton kernel. Its CuTe DSL kernel for the same op is not timed."""
    from sglang.kernels.kda_kernels.layernorm_modulate_triton import fused_layernorm_modulate_raw

    scale, shift = scale[:, 0], shift[:, 0]
    return lambda: fused_layernorm_modulate_raw(x, scale, shift, EPS)


def sglang_gate_add(residual: Tensor, update: Tensor, gate: Tensor) -> Call:
    from sglang.kernels.kda_kernels.residual_gate_add_jit import residual_gate_add_cuda

    gate = gate.contiguous()
    return lambda: residual_gate_add_cuda(residual, update, gate)


def _chunks(dtype: torch.dtype, rows: int, width: int) -> Inputs:
    return random(1, 6, width, dtype=dtype).chunk(6, 1)[:3]


def _per_token_with_table(rows: int, width: int) -> Inputs:
    """Wan 2.2: a bf16 projection for every token, and an fp32 table for every block."""
    return (*random(1, rows, 6, width).unbind(2)[:3], *_chunks(torch.float32, rows, width))


def _indexed(rows: int, width: int) -> Inputs:
    """Qwen-Image editing: each token takes one of two rows."""
    index = torch.randint(2, (1, rows), dtype=torch.int32)
    return (*random(1, 2, 6 * width).chunk(6, -1)[:3], None, None, None, index)


def _named(options: Inputs, *names: str) -> dict[str, Any]:
    """This takes a microsecond of host time, so callers skip it when there are no options."""
    return dict(zip(names, options, strict=False))


def _resolve(rows: Tensor, table: Tensor | None = None, index: Tensor | None = None) -> Tensor:
    if index is not None:
        rows = torch.where(index[..., None] == 0, rows[:, :1], rows[:, 1:])
    return rows if table is None else rows + table


def _fused_norm(ops: Any, x: Tensor, scale: Tensor, shift: Tensor, *options: Any) -> Any:
    named = _named(options, "scale_table", "shift_table", "index") if options else {}
    return ops.fused_norm_scale_shift(x, None, None, scale, shift, "layer", EPS, **named)


def _eager_norm(
    dtype: torch.dtype,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    scale_table: Any = None,
    shift_table: Any = None,
    index: Any = None,
) -> Tensor:
    """Wan normalises and modulates in float32, while FLUX and Qwen-Image stay in bfloat16."""
    scale, shift = _resolve(scale, scale_table, index), _resolve(shift, shift_table, index)
    if dtype == torch.bfloat16:
        scale, shift = scale.to(dtype), shift.to(dtype)
    return (F.layer_norm(x.to(dtype), x.shape[-1:], eps=EPS) * (1 + scale) + shift).type_as(x)


def _fused_add(ops: Any, residual: Tensor, x: Tensor, gate: Tensor, *options: Any) -> Any:
    named = _named(options, "gate_table", "index") if options else {}
    return ops.residual_gate_add(residual, x, gate, **named)


def _eager_add(
    residual: Tensor, x: Tensor, gate: Tensor, table: Any = None, index: Any = None
) -> Tensor:
    return (residual + x * _resolve(gate, table, index)).type_as(residual)


def _fused_both(
    ops: Any, residual: Tensor, x: Tensor, gate: Tensor, scale: Tensor, shift: Tensor, *options: Any
) -> Any:
    named = _named(options, "gate_table", "scale_table", "shift_table", "index") if options else {}
    return ops.fused_scale_residual_norm_scale_shift(
        residual, x, gate, None, None, scale, shift, "layer", EPS, **named
    )


def _eager_both(dtype: torch.dtype, residual: Tensor, x: Tensor, *modulation: Any) -> Any:
    gate, scale, shift, *options = modulation
    gate = _resolve(gate, *options[0::3])
    h = _eager_add(residual, x, gate.to(dtype) if dtype == torch.bfloat16 else gate)
    return _eager_norm(dtype, h, scale, shift, *options[1:]), h


def _eager_forms(function: Callable[..., Any]) -> dict[str, Any]:
    return {
        "eager": partial(function, torch.float32),
        "eager_bf16": partial(function, torch.bfloat16),
    }


def _block(
    form: str, rows: int, width: int, modulation: Modulation, transposed: bool = False
) -> tuple[Case, Case, Case]:
    """The three ops of a block, each given its own part of one modulation."""

    def both(count: int) -> Inputs:
        residual = random(1, width, count).mT if transposed else random(1, count, width)
        return (residual, random(1, count, width), *modulation(count, width))

    def norm(count: int) -> Inputs:
        residual, _, _, scale, shift, *options = both(count)
        return (residual, scale, shift, *options[1:])

    def add(count: int) -> Inputs:
        residual, x, gate, _, _, *options = both(count)
        return (residual, x, gate, *options[0::3])

    plain = form == "bf16"
    norm_peers = {"sglang": sglang_modulate} if plain else {}
    add_peers = {"sglang": sglang_gate_add} if plain else {}
    shared = form, rows, width
    return (
        Case("norm", *shared, norm, _fused_norm, peers=norm_peers, **_eager_forms(_eager_norm)),
        Case("residual_norm", *shared, both, _fused_both, **_eager_forms(_eager_both)),
        Case("gate_add", *shared, add, _fused_add, _eager_add, add_peers),
    )


def _rmsnorm(rows: int, width: int) -> Case:
    return Case(
        "rmsnorm",
        "",
        rows,
        width,
        lambda count: (random(count, width), random(width)),
        lambda ops, x, weight: ops.rmsnorm(x, weight, eps=EPS),
        lambda x, weight: F.rms_norm(x, weight.shape, weight, EPS),
        {"sglang": sglang_rmsnorm, "liger": liger_rmsnorm},
    )


_LIGER_BACKWARDS: dict[tuple[str, str], Peer] = {
    ("rmsnorm", ""): liger_rmsnorm,
    ("norm", "bf16"): liger_modulate,
}


def _backward(case: Case, frozen: bool = False) -> Iterator[Case]:
    """The backward for every input and, if `frozen`, also the one for the activations alone."""
    every, activations = Training(BACKWARD, tuple(range(9))), Training(FROZEN, (0,))
    if case.op == "residual_norm":
        activations = Training(FROZEN, (0, 1))
    elif case.op == "gate_add":
        # Its backward never reads the residual, and reads the update only for the gate's gradient.
        every = Training(BACKWARD, tuple(range(1, 9)), unread=(0,))
        activations = Training(FROZEN, (1,), unread=(0, 1))
    liger = _LIGER_BACKWARDS.get((case.op, case.form))
    peers = {"liger": liger} if liger else {}
    for training in (every, activations) if frozen else (every,):
        yield case.trained(training, peers)


def _rmsnorm_cases() -> Iterator[Case]:
    small = [(4109, 1024), (38, 4096), (1, 4096)]
    for size in [*VIDEO_MODELS, (8192, 16384), (8192, 4096), (786432, 128), *small]:
        yield (case := _rmsnorm(*size))
        if size in (WAN, (8192, 4096), (786432, 128)):
            yield from _backward(case, frozen=size == WAN)


def cases() -> Iterator[Case]:
    yield from _rmsnorm_cases()
    bf16, fp32 = partial(_chunks, torch.bfloat16), partial(_chunks, torch.float32)
    # The last size has ten times the usual rows, to show that time and memory grow linearly.
    for size in [*VIDEO_MODELS, *OTHER_MODELS, (6, 3072), (327600, 1536)]:
        for case in _block("bf16", *size, bf16):
            yield replace(case, headline=size == WAN and case.op != "gate_add")
            if size in (*VIDEO_MODELS, FLUX):
                yield from _backward(case, frozen=size in (WAN, FLUX))
    both_ways = Training("forward and backward", (0, 1, 2), with_forward=True)
    case = _block("bf16", *WAN, bf16)[0].trained(both_ways, {"liger": liger_modulate})
    yield replace(case, headline=True)

    for size in VIDEO_MODELS:
        yield from (block := _block("fp32", *size, fp32))
        if size == WAN:
            yield from _backward(block[0], frozen=True)
    yield from (block := _block("table", 27280, 3072, _per_token_with_table))
    yield from (*_backward(block[0]), *_backward(block[1]))
    yield from (block := _block("index", 8192, 3072, _indexed))
    yield from _backward(block[0])
    yield from _block("index", 118800, 3072, _indexed)
    yield from _block("odd", 32760, 1535, bf16)
    yield from _block("transposed", 32760, 3072, bf16, transposed=True)
