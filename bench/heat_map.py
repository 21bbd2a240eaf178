"""Draws time over the copy floor from the JSON that `python -m bench.sweep` writes."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from matplotlib import pyplot


def draw(report: dict[str, Any], path: Path) -> None:
    cells = report["cells"]
    panels, rows, widths = (
        list(dict.fromkeys(cell[key] for cell in cells)) for key in ("panel", "rows", "width")
    )
    ratios = {(c["panel"], c["rows"], c["width"]): c["device_us"] / c["floor_us"] for c in cells}
    size = (1.5 + 0.42 * len(widths), (0.6 + 0.24 * len(rows)) * len(panels))
    figure, axes = pyplot.subplots(len(panels), figsize=size, layout="constrained", squeeze=False)
    for axis, panel in zip(axes[:, 0], panels, strict=True):
        grid = [[ratios.get((panel, row, width), math.nan) for width in widths] for row in rows]
        axis.imshow(grid, cmap="OrRd", vmin=1, vmax=3, aspect="auto")
        for y, line in enumerate(grid):
            for x, ratio in enumerate(line):
                text = "" if math.isnan(ratio) else f"{ratio:.2f}"
                color = "white" if ratio > 2.3 else "black"
                axis.text(x, y, text, ha="center", va="center", fontsize=7, color=color)
        axis.set_title(panel, fontsize=9, loc="left")
        axis.set(xticks=range(len(widths)), xticklabels=widths)
        axis.set(yticks=range(len(rows)), yticklabels=rows)
        axis.tick_params(labelsize=7, length=0)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.heat_map", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("picture", type=Path, help="an .svg or .png file to write")
    options = parser.parse_args()
    draw(json.loads(options.json.read_text()), options.picture)


if __name__ == "__main__":
    main()
