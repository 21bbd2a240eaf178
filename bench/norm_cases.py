"""The norms and the gated residual, at the sizes and in the forms that models use."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench import peers
from bench.case import Case, Inputs, random

EPS = peers.EPS
HEADLINE = [(115200, 3072), (75600, 5120), (32760, 1536)]
OTHER_MODELS = [
    (4608, 3072),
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
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}

# A modulation is a function of (rows, width) that gives gate, scale and shift, then the options.
Modulation = Callable[[int, int], Inputs]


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
    """Costs a microsecond, which would count as host time in a call that has no options."""
    return dict(zip(names, options, strict=False))


def _resolve(rows: Tensor, table: Tensor | None, index: Tensor | None) -> Tensor:
    if index is not None:
        rows = torch.where(index[..., None] == 0, rows[:, :1], rows[:, 1:])
    return rows if table is None else rows + table


def _modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return (F.layer_norm(x.float(), x.shape[-1:], eps=EPS) * (1 + scale) + shift).type_as(x)


def _fused_norm(ops: Any, x: Tensor, scale: Tensor, shift: Tensor, *options: Any) -> Any:
    named = _named(options, "scale_table", "shift_table", "index") if options else {}
    return ops.fused_norm_scale_shift(x, None, None, scale, shift, "layer", EPS, **named)


def _eager_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    scale_table: Any = None,
    shift_table: Any = None,
    index: Any = None,
) -> Tensor:
    return _modulate(x, _resolve(scale, scale_table, index), _resolve(shift, shift_table, index))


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


def _eager_both(residual: Tensor, x: Tensor, *modulation: Any) -> tuple[Tensor, Tensor]:
    gate, scale, shift, *options = modulation
    h = _eager_add(residual, x, gate, *options[0::3])
    return _eager_norm(h, scale, shift, *options[1:]), h


def _block(
    form: str, rows: int, width: int, modulation: Modulation, transposed: bool = False
) -> Iterator[Case]:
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
    norm_peers = {"sglang": peers.sglang_modulate} if plain else {}
    add_peers = {"sglang": peers.sglang_gate_add} if plain else {}
    yield Case("norm", form, rows, width, norm, _fused_norm, _eager_norm, norm_peers)
    yield Case("residual_norm", form, rows, width, both, _fused_both, _eager_both)
    yield Case("gate_add", form, rows, width, add, _fused_add, _eager_add, add_peers)


def _rmsnorm(rows: int, width: int) -> Case:
    return Case(
        "rmsnorm",
        "",
        rows,
        width,
        lambda count: (random(count, width), random(width)),
        lambda ops, x, weight: ops.rmsnorm(x, weight, eps=EPS),
        lambda x, weight: F.rms_norm(x, weight.shape, weight, EPS),
        {"sglang": peers.sglang_rmsnorm, "liger": peers.liger_rmsnorm},
    )


def cases() -> Iterator[Case]:
    for size in [
        *HEADLINE,
        (8192, 16384),
        (8192, 4096),
        (786432, 128),
        (4109, 1024),
        (38, 4096),
        (1, 4096),
    ]:
        yield _rmsnorm(*size)
    for size in HEADLINE:
        for name, dtype in DTYPES.items():
            yield from _block(name, *size, partial(_chunks, dtype))
    for size in [*OTHER_MODELS, (6, 3072)]:
        yield from _block("bf16", *size, partial(_chunks, torch.bfloat16))
    # Ten times the usual rows, to show that time and memory grow in step.
    yield from _block("bf16", 327600, 1536, partial(_chunks, torch.bfloat16))
    yield from _block("table", 27280, 3072, _per_token_with_table)
    yield from _block("index", 8192, 3072, _indexed)
    yield from _block("index", 118800, 3072, _indexed)
    yield from _block("odd", 32760, 1535, partial(_chunks, torch.bfloat16))
    yield from _block("transposed", 32760, 3072, partial(_chunks, torch.bfloat16), transposed=True)
