"""Times each op beside the copy floor, eager PyTorch, torch.compile, SGLang and Liger."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
import torch.nn.functional as F

import ditfuse
from bench import timing
from bench.case import Case, Inputs, Peer, Training, random, tensors
from bench.ops import all_cases
from bench.table import print_columns

COMPILE_MODES = {"compile": "default", "autotune": "max-autotune-no-cudagraphs"}
PEERS = ("eager", *COMPILE_MODES, "sglang", "liger", "linear")
COLUMNS = ("eager", "eager_fp32", "eager_bf16", *PEERS[1:])
TINY_ROWS = 2  # for the host time
# The largest error allowed ditfuse, relative to the norm of the reference's result.
TOLERANCE = 1e-3


def as_peer(function: Callable[..., Any]) -> Peer:
    return lambda *inputs: partial(function, *inputs)


def contenders(case: Case, wanted: list[str], device: torch.device) -> Iterator[tuple[str, Peer]]:
    """Time each before taking the next, because a compiled peer resets the compiler."""
    yield "ditfuse", as_peer(partial(case.fused, ditfuse))
    if "eager" in wanted:
        yield from ((name, as_peer(form)) for name, form in case.eager_forms.items())
    for name, mode in COMPILE_MODES.items():
        if name in wanted and (name == "compile" or case.headline):
            torch.compiler.reset()
            yield name, as_peer(torch.compile(case.eager, dynamic=False, mode=mode))
    if device.type == "cuda":
        yield from ((name, peer) for name, peer in case.peers.items() if name in wanted)


def relative_error(got: Any, expected: Any) -> float:
    errors = [
        torch.dist(a.float().view(b.shape), b.float()) / b.float().norm()
        for a, b in zip(tensors(got), tensors(expected), strict=True)
    ]
    return float(torch.stack(errors).max())


def exact_gradients(case: Case, training: Training, inputs: Inputs) -> list[torch.Tensor]:
    """Differentiates the reference in float32, since in bfloat16 it may round between steps."""
    wide = [
        x.detach().float() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs
    ]
    gradients = training.prepare(lambda *xs: partial(case.fused, ditfuse.reference, *xs), *wide)()
    return [g.to(x.dtype) for g, x in zip(gradients, training.leaves(inputs), strict=True)]


def measure(
    case: Case, options: argparse.Namespace, host_times: dict[tuple[str, str, str], float]
) -> dict[str, Any]:
    """`host_times` caches one figure for each op, form and peer: it does not depend on size."""
    device = torch.device(options.device)
    rows = min(case.rows, options.max_rows or case.rows)
    with device:
        first = case.inputs(rows)
        expected = case.fused(ditfuse.reference, *first)
        moved = sum(t.nbytes for t in tensors(first) + tensors(expected))
        if case.training:
            moved = case.training.moved_bytes(first, expected)
            expected = exact_gradients(case, case.training, first)
        moved += first[0].nbytes * case.reads_twice
        sets = [first] + [case.inputs(rows) for _ in range(timing.set_count(moved) - 1)]
        tiny = case.inputs(TINY_ROWS)
    floor = timing.floor_microseconds(moved, case.writes_only, device)
    results: dict[str, Any] = {}
    for name, peer in contenders(case, options.peers, device):
        try:
            calls = [case.prepare(peer, inputs) for inputs in sets]
            error = relative_error(calls[0](), expected)
        except Exception as failure:
            if name == "ditfuse":
                raise
            results[name] = {"unavailable": f"{type(failure).__name__}: {failure}"[:200]}
            continue
        if not error <= (TOLERANCE if name == "ditfuse" else case.peer_tolerance):
            results[name] = {"wrong": error}
            continue
        time = timing.device_microseconds(calls, moved, device)
        # A compiled function would be compiled again for the tiny shape, and a backward's host
        # time is mostly autograd's.
        has_host_time = name not in COMPILE_MODES and not case.training
        kind = (case.op, case.form, name)
        if has_host_time and kind not in host_times:
            host_times[kind] = timing.host_microseconds(case.prepare(peer, tiny), device)
        results[name] = {
            "device_us": time,
            "floor_ratio": time / floor,
            "peak_mb": timing.peak_megabytes(calls[0], device),
            "host_us": host_times[kind] if has_host_time else None,
        }
    name = case.name.replace(f" {case.rows}x", f" {rows}x")
    return {"case": name, "moved_mb": moved / 1e6, "floor_us": floor, "results": results}


def cell(result: dict[str, Any], key: str, digits: int = 1) -> str:
    if "wrong" in result:
        return "WRONG"
    return "" if result.get(key) is None else f"{result[key]:.{digits}f}"


def print_table(report: dict[str, Any]) -> None:
    rows = report["cases"]
    peers = [
        p
        for p in COLUMNS
        if any("unavailable" not in r["results"].get(p, {"unavailable": 1}) for r in rows)
    ]
    table = [["case", "floor", "ditfuse", "x floor", *peers, "host", "peak MB"]]
    for row in rows:
        ours = row["results"]["ditfuse"]
        table.append(
            [row["case"], f"{row['floor_us']:.1f}", cell(ours, "device_us")]
            + [cell(ours, "floor_ratio", 2)]
            + [cell(row["results"].get(peer, {}), "device_us") for peer in peers]
            + [cell(ours, "host_us"), cell(ours, "peak_mb", 0)]
        )
    print(f"{report['device']}, PyTorch {report['torch']}; times in microseconds")
    print_columns(table)
    print(f"Host time of F.rms_norm: {report['rms_norm_host_us']:.1f}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for case names")
    parser.add_argument("--headline", action="store_true", help="only the four main cases")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=[peer for peer in PEERS if peer != "autotune"],
        help="autotune compiles slowly, so it runs only if named, and only on the main cases",
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--max-rows", type=int, help="shrinks larger cases; 4096 on the CPU")
    parser.add_argument("--json", type=Path, help="writes every figure to this file")
    parser.add_argument("--list", action="store_true", help="prints the case names")
    options = parser.parse_args()
    if options.device == "cpu" and options.max_rows is None:
        options.max_rows = 4096
    cases = [case for case in all_cases() if case.headline or not options.headline]
    options.cases = [case for case in cases if re.search(options.filter, case.name)]
    if not options.cases:
        parser.error(f"no case matches {options.filter!r}; --list shows them")
    return options


@torch.no_grad()
def main() -> int:
    options = parse_options()
    if options.list:
        print(*(case.name for case in options.cases), sep="\n")
        return 0
    device = torch.device(options.device)
    device_name = timing.prepare(device)
    # A compiled backward that is timed again and again must keep its saved tensors.
    torch._functorch.config.donated_buffer = False
    with device:
        x, weight = random(2, 4096), random(4096)
    report: dict[str, Any] = {
        "device": device_name,
        "torch": torch.__version__,
        "rms_norm_host_us": timing.host_microseconds(
            lambda: F.rms_norm(x, (4096,), weight, 1e-6), device
        ),
        "cases": [],
    }
    host_times: dict[tuple[str, str, str], float] = {}
    for number, case in enumerate(options.cases, 1):
        print(f"[{number}/{len(options.cases)}] {case.name}", file=sys.stderr, flush=True)
        report["cases"].append(measure(case, options, host_times))
        if options.json:
            options.json.write_text(json.dumps(report, indent=1))
    print_table(report)
    return int(any("wrong" in row["results"]["ditfuse"] for row in report["cases"]))


if __name__ == "__main__":
    sys.exit(main())
