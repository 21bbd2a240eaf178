"""Draws the README's chart from the JSON that `python -m bench.pipelines` writes."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import pyplot

COMPILED = ("reduce-overhead", "max-autotune")
# A bar shows the fastest of its modes in its precision.
BARS = {
    "eager PyTorch": (("eager",), "bfloat16", "#c5cad1"),
    "torch.compile": (COMPILED, "bfloat16", "#8b95a1"),
    "ditfuse": (("ditfuse",), "bfloat16", "#f59f5b"),
    "torch.compile, FP8": (COMPILED, "fp8", "#535d69"),
    "ditfuse, FP8": (("ditfuse",), "fp8", "#e8590c"),
}


def seconds(runs: dict[str, Any], modes: tuple[str, ...], precision: str) -> float | None:
    names = (f"{mode}, {precision}" for mode in modes)
    return min((runs[name]["steady_s"] for name in names if name in runs), default=None)


def draw(report: dict[str, Any], path: Path) -> None:
    """Each pipeline's bars are scaled to its eager one."""
    pipelines = report["pipelines"]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10})
    figure, axis = pyplot.subplots(figsize=(10, 3.6), layout="constrained")
    for place, (label, (modes, precision, color)) in enumerate(BARS.items()):
        timed = [
            (column + 0.17 * (place - 2), time, time / runs["eager, bfloat16"]["steady_s"])
            for column, runs in enumerate(pipelines.values())
            if (time := seconds(runs, modes, precision)) is not None
        ]
        if not timed:
            continue
        places, times, shares = zip(*timed, strict=True)
        bars = axis.bar(places, shares, 0.16, color=color, label=label)
        axis.bar_label(bars, [f"{time:.2f}" for time in times], padding=2, fontsize=8)
    axis.set_xticks(range(len(pipelines)), [work.replace(", ", "\n") for work in pipelines])
    axis.set(title=f"Seconds for a picture, {report['device']}", yticks=[])
    axis.margins(x=0.01, y=0.1)
    axis.tick_params(bottom=False)
    axis.spines[:].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(BARS), frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("picture", type=Path, help="an .svg or .png file to write")
    options = parser.parse_args()
    draw(json.loads(options.json.read_text()), options.picture)


if __name__ == "__main__":
    main()
