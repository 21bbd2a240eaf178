"""Compares two JSON results of one benchmark, and fails if ditfuse became slower or wrong."""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

from bench.table import print_columns

TIMER_STEP_US = 0.1  # differences below it are noise, however short the kernel


def microseconds(report: dict[str, Any]) -> dict[str, float]:
    """ditfuse's time for each case; infinite where its result was wrong."""
    if "models" in report:
        models = report["models"].items()
        return {name: 1e3 * m["ditfuse"]["step_ms"] for name, m in models if "ditfuse" in m}
    if "cells" in report:
        return {f"{c['panel']} {c['rows']}x{c['width']}": c["device_us"] for c in report["cells"]}
    return {c["case"]: c["results"]["ditfuse"].get("device_us", math.inf) for c in report["cases"]}


def verdict(old: float, new: float, noise: float) -> str:
    if new == math.inf:
        return "WRONG"
    if abs(new - old) <= max(noise * min(old, new), TIMER_STEP_US):
        return ""
    return "SLOWER" if new > old else "faster"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--noise", type=float, default=0.03, help="the relative change to ignore")
    options = parser.parse_args(arguments)
    before, after = (json.loads(path.read_text()) for path in (options.old, options.new))
    for setting in ("device", "task"):
        if before.get(setting) != after.get(setting):
            parser.error(f"the {setting} differs: {before.get(setting)} and {after.get(setting)}")
    old, new = microseconds(before), microseconds(after)
    shared = [name for name in new if name in old]
    if not shared:
        parser.error("the two results have no case in common")

    verdicts = {name: verdict(old[name], new[name], options.noise) for name in shared}
    table = [
        [name, f"{old[name]:.1f}", f"{new[name]:.1f}", f"{new[name] / old[name]:.2f}", word]
        for name, word in verdicts.items()
        if word
    ]
    if table:
        print_columns([["case", "old", "new", "ratio", ""], *table])
    regressions = sum(word in ("SLOWER", "WRONG") for word in verdicts.values())
    alone = len(old.keys() ^ new.keys())
    print(f"{len(shared)} cases compared, {regressions} regressed; {alone} in one result alone")
    return int(regressions > 0)


if __name__ == "__main__":
    sys.exit(main())
