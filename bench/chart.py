"""Draws the README's chart from the JSON that `python -m bench.models` writes."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import pyplot

BARS = {
    "eager": ("eager PyTorch", "#b8bec6"),
    "compiled": ("compile_repeated_blocks()", "#6b7683"),
    "ditfuse": ("ditfuse.accelerate()", "#e8590c"),
}
PANELS = {"step_ms": "Whole step, ms", "rest_ms": "Outside matrix products and attention, ms"}


def draw(report: dict[str, Any], path: Path) -> None:
    """Each model's bars are scaled to its eager one."""
    models = report["models"]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10})
    figure, axes = pyplot.subplots(
        1, 2, sharey=True, figsize=(10, 1 + 0.75 * len(models)), layout="constrained"
    )
    for axis, (key, title) in zip(axes, PANELS.items(), strict=True):
        for place, (mode, (label, color)) in enumerate(BARS.items()):
            figures = [modes[mode][key] for modes in models.values()]
            shares = [modes[mode][key] / modes["eager"][key] for modes in models.values()]
            rows = [row + 0.27 * (place - 1) for row in range(len(models))]
            bars = axis.barh(rows, shares, 0.25, color=color, label=label)
            axis.bar_label(bars, [f"{value:.0f}" for value in figures], padding=3, fontsize=9)
        axis.set(title=title, xticks=[], yticks=range(len(models)), yticklabels=list(models))
        axis.margins(x=0.08)
        axis.tick_params(left=False)
        axis.spines[:].set_visible(False)
    axes[0].invert_yaxis()
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("picture", type=Path, help="an .svg or .png file to write")
    parser.add_argument("--models", type=int, default=4, help="draws the first so many")
    options = parser.parse_args()
    report = json.loads(options.json.read_text())
    report["models"] = dict(list(report["models"].items())[: options.models])
    draw(report, options.picture)


if __name__ == "__main__":
    main()
