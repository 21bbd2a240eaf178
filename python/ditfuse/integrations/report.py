"""What `explain` returns."""

import textwrap
from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    path: str
    kind: str  # the class's name
    reason: str | None  # why the module runs its stock code; None when it does not
    in_product: bool = False  # its work went into a matrix product, so no kernel of ours runs


@dataclass(frozen=True, repr=False)
class Report:
    entries: tuple[Entry, ...]

    @property
    def fused(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.reason is None and not entry.in_product]

    @property
    def in_product(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.in_product]

    @property
    def stock(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.reason is not None]

    def __repr__(self) -> str:
        if not self.entries:
            return "ditfuse knows none of this model's modules."
        sections = (
            ("Fused", self.fused),
            ("Done by one of PyTorch's matrix products", self.in_product),
            ("Stock", self.stock),
        )
        return "\n".join(f"{title}:\n{_lines(entries)}" for title, entries in sections if entries)


def _lines(entries: list[Entry]) -> str:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.kind, entry.reason].append(entry.path or "the model")
    lines = []
    for (kind, reason), paths in groups.items():
        lines.append(f"{len(paths):6}  {kind} ({paths[0]}{', ...' if len(paths) > 1 else ''})")
        if reason:
            lines.append(
                textwrap.fill(reason, 100, initial_indent=" " * 10, subsequent_indent=" " * 10)
            )
    return "\n".join(lines)
