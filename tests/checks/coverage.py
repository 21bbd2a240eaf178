"""Runs a small form of every diffusers denoiser against stock, and writes docs/coverage.md."""

import argparse
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import diffusers
import torch

from support import catalogue
from support.survey import BFLOAT16_BOUND, FLOAT32_BOUND, survey

PAGE = Path(__file__).parents[2] / "docs" / "coverage.md"
GROUPS = {"transformers": "Transformers", "controlnets": "ControlNets", "unets": "UNets"}
COLUMNS = {
    "Norms": (
        "rmsnorm",
        "norm",
        "residual_norm",
        "group_norm",
        "group_norm+silu",
        "channel_rmsnorm",
    ),
    "Gates": ("gated_residual",),
    "QK": ("qk_norm_rope",),
    "Activations": ("activation", "gated_activation"),
}


def prepare_worker():
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    diffusers.logging.set_verbosity_error()


def group_of(key):
    name = catalogue.class_name(key)
    return next(group for group in GROUPS if hasattr(getattr(diffusers.models, group), name))


def row(key, found):
    counts = [sum(found.kernels[name] for name in names) or "" for names in COLUMNS.values()]
    left = ", ".join(f"{count} × {kind}" for kind, count in sorted(found.left.items()))
    reasons = [re.sub(r" \(.*", "", reason) for reason in found.reasons if found.left]
    reasons = [
        reason.partition(", and")[0]
        for reason in reasons
        if not reason.startswith(("it holds", "its processor"))
    ]
    cells = [key, *counts, "; ".join(filter(None, [left, *dict.fromkeys(reasons)]))]
    return "| " + " | ".join(map(str, cells)) + " |"


def page(results, device):
    transformers = {}
    for key, found in results.items():
        if group_of(key) == "transformers":
            name = catalogue.class_name(key)
            transformers[name] = transformers.get(name, True) and found.is_fully_fused
    difference = max(found.difference for found in results.values())
    ratios = sorted(found.error_ratio for found in results.values())
    fused, median = sum(transformers.values()), ratios[len(ratios) // 2]
    text = f"""# What is fused in each model

`cd tests && python -m checks.coverage` writes this page. It runs a small form of every denoiser
in diffusers {diffusers.__version__}, with random weights, stock and accelerated. This run was on
{device}, with PyTorch {torch.__version__}.

**{fused} of {len(transformers)} transformers** have every norm, modulation and gated residual of
their blocks fused, in float32 and in bfloat16. In float32 no model differs from stock by more
than {difference:.0e} of the result's norm, where {FLOAT32_BOUND:.0e} is allowed. In bfloat16 the
error against float32 is typically {median:.2f} times stock's and at most {ratios[-1]:.2f} times,
where {BFLOAT16_BOUND} is allowed.

The numbers count the launches of one bfloat16 call. A norm's launch includes its modulation, and
often the residual before it. "Left" is what the profiler still finds PyTorch doing inside the
blocks: norms, and products of two tensors that are as large as the residual stream.
"""
    header = ["Model", *COLUMNS, "Left"]
    for group, title in GROUPS.items():
        rows = [row(key, results[key]) for key in sorted(results) if group_of(key) == group]
        table = ["| " + " | ".join(header) + " |", "|" + "---|" * len(header), *rows]
        text += "\n".join([f"\n## {title}\n", *table, ""])
    skipped = [f"- {name}: {reason}" for name, reason in sorted(catalogue.UNBUILDABLE.items())]
    return text + "\n".join(["\n## Not run\n", *skipped, ""])


def main():
    parser = argparse.ArgumentParser(prog="python -m checks.coverage", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="only prints the models that match")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    known = catalogue.all_classes()
    keys = [k for k in catalogue.CATALOGUE if catalogue.class_name(k) in known]
    keys = [key for key in keys if re.search(options.filter, key)]
    results = {}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, prepare_worker) as pool:
        surveys = pool.map(partial(survey, device=options.device), keys)
        for key, found in zip(keys, surveys, strict=True):
            results[key] = found
            verdict = "" if found.matches else "WRONG"
            figures = f"{found.difference:.0e} {found.error_ratio:.2f}"
            print(row(key, found), figures, verdict, flush=True)
    if not all(found.matches for found in results.values()):
        return 1
    if not options.filter:
        is_cpu = options.device == "cpu"
        PAGE.write_text(page(results, "the CPU" if is_cpu else torch.cuda.get_device_name()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
