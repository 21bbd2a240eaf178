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
    pending: bool = False  # it will be traced at its first call
    detail: str | None = None  # what its rewritten graph launches, or why its FP8 product is slow


@dataclass(frozen=True, repr=False)
class Report:
    entries: tuple[Entry, ...]
    cuda_graphs: tuple[Entry, ...] = ()
    """The models given `cuda_graphs=True`. A reason says why the last step was not replayed."""

    @property
    def fused(self) -> list[Entry]:
        return [e for e in self.entries if e.reason is None and not (e.in_product or e.pending)]

    @property
    def in_product(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.in_product]

    @property
    def pending(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.pending]

    @property
    def stock(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.reason is not None]

    def __repr__(self) -> str:
        if not (self.entries or self.cuda_graphs):
            return "ditfuse knows none of this model's modules."
        sections = (
            ("Fused", self.fused),
            ("Done by one of PyTorch's matrix products", self.in_product),
            ("To be traced at the first call", self.pending),
            ("Stock", self.stock),
            ("With a CUDA graph", [entry for entry in self.cuda_graphs if entry.reason is None]),
            ("Without a CUDA graph", [entry for entry in self.cuda_graphs if entry.reason]),
        )
        return "\n".join(f"{title}:\n{_lines(entries)}" for title, entries in sections if entries)


def _lines(entries: list[Entry]) -> str:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.kind, entry.reason or entry.detail].append(entry.path or "the model")
    lines = []
    for (kind, remark), paths in groups.items():
        lines.append(f"{len(paths):6}  {kind} ({paths[0]}{', ...' if len(paths) > 1 else ''})")
        if remark:
            lines.append(
                textwrap.fill(remark, 100, initial_indent=" " * 10, subsequent_indent=" " * 10)
            )
    return "\n".join(lines)
