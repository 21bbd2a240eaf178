"""Times the norms and the gated residual against the copy floor over a grid of widths and rows."""

import argparse
import functools
import itertools
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ditfuse
from bench import timing
from bench.table import print_columns

# The widths of the models and of SGLang's tests, and some odd ones.
WIDTHS = (
    *(64, 65, 128, 256, 512, 1024, 1152, 1280, 1535, 1536, 1920, 2048, 2304, 2432, 2520, 2560),
    *(3072, 3584, 3840, 4096, 4097, 5120, 6144, 7168, 8192, 8704, 12288, 16384),
)
ROWS = (1, 32, 512, 4096, 32768, 200_000)
# The dtype of the activations, and that of the parameters.
DTYPES = {
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp16": (torch.float16, torch.float16),
    "fp32": (torch.float32, torch.float32),
    "mixed": (torch.bfloat16, torch.float32),
}
FORMS = ("shared", "sample", "frame", "token")
SAMPLES, FRAMES = 2, 8
MOST_BYTES = 4 << 30  # a cell that moves more is left out

Operand = tuple[tuple[int, ...], torch.dtype]


class Op(NamedTuple):
    activations: int
    parameters: int
    results: int
    run: Callable[..., Any]  # takes activations, parameters and results, in that order


OPS = {
    "rmsnorm": Op(1, 1, 1, lambda x, weight, out: ditfuse.rmsnorm(x, weight.view(-1), out=out)),
    "norm": Op(
        1,
        2,
        1,
        lambda x, scale, shift, out: ditfuse.fused_norm_scale_shift(
            x, None, None, scale, shift, "layer", out=out
        ),
    ),
    "residual_norm": Op(
        2,
        3,
        2,
        lambda residual, x, gate, scale, shift, *out: ditfuse.fused_scale_residual_norm_scale_shift(
            residual, x, gate, None, None, scale, shift, "layer", out=out
        ),
    ),
    "gate_add": Op(
        2,
        1,
        1,
        lambda residual, x, gate, out: ditfuse.residual_gate_add(residual, x, gate, out=out),
    ),
}


def panels() -> Iterator[str]:
    for op, dtype, form in itertools.product(OPS, DTYPES, FORMS):
        if op != "rmsnorm" or form == "shared":
            yield f"{op} {dtype} {form}"


def operands(op: Op, dtypes: str, form: str, rows: int, width: int) -> list[Operand]:
    samples = math.gcd(rows, SAMPLES)
    tokens = rows // samples
    activation = (samples, tokens, width)
    parameter = {
        "shared": (1, 1, width),
        "sample": (samples, 1, width),
        "frame": (samples, math.gcd(tokens, FRAMES), 1, width),
        "token": activation,
    }[form]
    streamed, other = zip((activation, parameter), DTYPES[dtypes], strict=True)
    return [streamed] * op.activations + [other] * op.parameters + [streamed] * op.results


def random_sets(count: int, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, ...]:
    return torch.randn((count, *shape), dtype=dtype).unbind()


@functools.cache
def floor_microseconds(moved_bytes: int, device: torch.device) -> float:
    """Cells whose bytes agree to three digits share one measurement."""
    return timing.floor_microseconds(moved_bytes, False, device)


def measure(panel: str, rows: int, width: int, device: torch.device) -> dict[str, Any] | None:
    name, dtypes, form = panel.split()
    op = OPS[name]
    each = operands(op, dtypes, form, rows, width)
    moved = sum(math.prod(shape) * dtype.itemsize for shape, dtype in each)
    if moved > MOST_BYTES:
        return None
    with device:
        sets = [random_sets(timing.set_count(moved), *operand) for operand in each]
    calls = [functools.partial(op.run, *tensors) for tensors in zip(*sets, strict=True)]
    return {
        "panel": panel,
        "rows": rows,
        "width": width,
        "moved_mb": moved / 1e6,
        "device_us": timing.device_microseconds(calls, moved, device),
        "floor_us": floor_microseconds(int(float(f"{moved:.3g}")), device),
    }


def print_worst(cells: list[dict[str, Any]], count: int = 20) -> None:
    table = [["worst cells", "floor", "ditfuse", "x floor"]]
    for cell in sorted(cells, key=lambda cell: cell["floor_us"] / cell["device_us"])[:count]:
        floor, time = cell["floor_us"], cell["device_us"]
        label = f"{cell['panel']} {cell['rows']}x{cell['width']}"
        table.append([label, f"{floor:.1f}", f"{time:.1f}", f"{time / floor:.2f}"])
    print_columns(table)


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument(
        "filter", nargs="?", default="", help="a regular expression for panels: 'norm bf16 frame'"
    )
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="writes every figure to this file")
    options = parser.parse_args(arguments)
    chosen = [panel for panel in panels() if re.search(options.filter, panel)]
    if not chosen:
        parser.error(f"no panel matches {options.filter!r}; they are {', '.join(panels())}")
    device = torch.device(options.device)
    cells: list[dict[str, Any]] = []
    report = {"device": timing.prepare(device), "torch": torch.__version__, "cells": cells}
    for number, panel in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {panel}", file=sys.stderr, flush=True)
        grid = itertools.product(options.rows, options.widths)
        cells += filter(None, (measure(panel, rows, width, device) for rows, width in grid))
        if options.json:
            options.json.write_text(json.dumps(report))
    print_worst(cells)


if __name__ == "__main__":
    main()
