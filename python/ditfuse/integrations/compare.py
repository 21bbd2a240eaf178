"""`compare`: what `accelerate` gains on the user's own call, and how far it moves the result."""

import dataclasses
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ditfuse.integrations import slots
from ditfuse.integrations.api import accelerate, explain, restore
from ditfuse.integrations.modules import models_of, walk
from ditfuse.integrations.profiling import HEAVY, kernel_times
from ditfuse.integrations.report import Report
from ditfuse.integrations.watch import is_watched, watch

# A call is repeated until either limit is reached, so a whole pipeline is timed only once.
_TIMED_SECONDS = 1.0
_MAX_REPEATS = 15

_HEAVY = "matrix products, attention and convolutions"
_OURS = "ditfuse's kernels"
_OTHER = "other kernels"
_HOST = "the host, with no kernel running"


@dataclass(frozen=True, repr=False)
class Comparison:
    stock_ms: float
    fused_ms: float
    difference: float
    """The L2 norm of the change in the results, relative to that of the stock results."""
    stock_peak_mb: float | None
    fused_peak_mb: float | None
    """The most CUDA memory that a call allocates, beyond what it starts with. None on the CPU."""
    remaining_ms: Mapping[str, float]
    """Where the accelerated call's time goes."""
    advice: tuple[str, ...]

    def __repr__(self) -> str:
        ratio = self.stock_ms / self.fused_ms
        lines = [
            f"Time: {self.stock_ms:.1f} ms stock, {self.fused_ms:.1f} ms fused ({ratio:.2f}×)",
            f"Difference: {self.difference:.1e} of the result's norm",
        ]
        if self.stock_peak_mb is not None:
            peaks = f"{self.stock_peak_mb:.0f} MB stock, {self.fused_peak_mb:.0f} MB fused"
            lines.append(f"Peak memory: {peaks}")
        lines.append("The remaining time goes to:")
        lines += [f"{time:10.1f} ms  {what}" for what, time in self.remaining_ms.items()]
        return "\n".join([*lines, "What to try next:", *(f"  - {hint}" for hint in self.advice)])


class _Run(NamedTuple):
    milliseconds: float
    peak_mb: float | None
    results: list[Tensor]
    repeats_itself: bool


def compare(model_or_pipeline: Any, call: Callable[[], Any]) -> Comparison:
    """Runs `call`, a function of no arguments, stock and accelerated. Print the result.

    Every run starts from the same random state, and a first run warms up. The model is left as it
    was, accelerated or not.
    """
    modules = [module for _, module, _ in walk(models_of("compare", model_or_pipeline))]
    if not callable(call):
        raise TypeError(f"ditfuse.compare: call must be a function, got {type(call).__name__}")
    marks = {module: mark for module in modules if (mark := slots.mark_of(module))}
    watched = [module for module in modules if is_watched(module)]

    def repeatable() -> Any:
        with _same_random_state():
            return call()

    try:
        restore(model_or_pipeline)
        stock = _measure(repeatable)
        if marks:
            _put_back(marks)
        else:
            accelerate(model_or_pipeline)
        fused = _measure(repeatable)
        remaining = _remaining(repeatable, fused)
        report = explain(model_or_pipeline)
    finally:
        restore(model_or_pipeline)
        _put_back(marks)
        for module in watched:
            watch(module)
    return Comparison(
        stock.milliseconds,
        fused.milliseconds,
        _difference(fused.results, stock.results),
        stock.peak_mb,
        fused.peak_mb,
        remaining,
        tuple(_advice(stock, remaining, report)),
    )


def _put_back(marks: Mapping[nn.Module, slots.Mark]) -> None:
    for module, old in marks.items():
        mark = slots.install(module, old.fusion, old.place)
        mark.kind, mark.outcome, mark.reached_through = old.kind, old.outcome, old.reached_through


@contextmanager
def _same_random_state() -> Iterator[None]:
    numpy = sys.modules.get("numpy")
    states = random.getstate(), numpy and numpy.random.get_state()
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        try:
            yield
        finally:
            random.setstate(states[0])
            if numpy:
                numpy.random.set_state(states[1])


def _measure(call: Callable[[], Any]) -> _Run:
    first = list(_values(call()))
    if not first:
        raise ValueError("ditfuse.compare: call must return tensors, arrays or images, got none")
    on_cuda = torch.cuda.is_initialized()
    if on_cuda:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    seconds: list[float] = []
    while sum(seconds) < _TIMED_SECONDS and len(seconds) < _MAX_REPEATS:
        result, start = None, time.perf_counter()
        result = call()
        if on_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    peak = (torch.cuda.max_memory_allocated() - before) / 1e6 if on_cuda else 0
    last = list(_values(result))
    return _Run(1e3 * statistics.median(seconds), peak or None, last, not _difference(last, first))


def _values(result: Any) -> Iterator[Tensor]:
    """Copies of the tensors, arrays and images in a result, however they are nested."""
    if isinstance(result, Tensor):
        yield result.detach().to("cpu", torch.promote_types(result.dtype, torch.float32), copy=True)
    elif hasattr(result, "__array_interface__"):
        import numpy

        yield torch.from_numpy(numpy.array(result, dtype=numpy.float32))
    elif isinstance(result, Mapping):
        yield from _values(list(result.values()))
    elif dataclasses.is_dataclass(result):
        yield from _values([getattr(result, field.name) for field in dataclasses.fields(result)])
    elif isinstance(result, (list, tuple)):
        for item in result:
            yield from _values(item)


def _difference(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    if [x.shape for x in got] != [x.shape for x in expected]:
        return math.inf
    error = math.hypot(*(torch.dist(a, b) for a, b in zip(got, expected, strict=True)))
    size = math.hypot(*(x.norm() for x in expected))
    return error / size if size else error and math.inf


def _remaining(call: Callable[[], Any], fused: _Run) -> dict[str, float]:
    device = torch.device("cpu" if fused.peak_mb is None else "cuda")
    times = dict.fromkeys((_HEAVY, _OURS, _OTHER), 0.0)
    for name, milliseconds in kernel_times(call, device).items():
        times[_OURS if "ditfuse" in name else _HEAVY if HEAVY.match(name) else _OTHER] += (
            milliseconds
        )
    # The profiler can make the kernels' total exceed the time that was measured without it.
    shrink = min(fused.milliseconds / (sum(times.values()) or 1), 1)
    times = {what: milliseconds * shrink for what, milliseconds in times.items()}
    times[_HOST] = max(fused.milliseconds - sum(times.values()), 0)
    return dict(sorted(times.items(), key=lambda item: -item[1]))


def _cure_for_waiting(report: Report, is_on_cuda: bool) -> str:
    reasons = [entry.reason for entry in report.cuda_graphs if entry.reason]
    if is_on_cuda and reasons:
        return f"Its step runs without a CUDA graph: {reasons[0]}."
    if is_on_cuda and not report.cuda_graphs:
        return "accelerate(..., cuda_graphs=True) replays the step without it."
    return "A larger batch hides that."


def _advice(stock: _Run, remaining: Mapping[str, float], report: Report) -> Iterator[str]:
    share = {what: time / sum(remaining.values()) for what, time in remaining.items()}
    if not stock.repeats_itself:
        yield "Two stock calls differ, so the difference is moot. Seed any generator in the call."
    if report.stock:
        example = report.stock[0]
        yield (
            f"ditfuse.explain lists {len(report.stock)} stock modules, such as "
            f"{example.path or 'the model'}: {example.reason}."
        )
    if share[_HOST] > 0.1:
        yield f"The call waits for Python. {_cure_for_waiting(report, stock.peak_mb is not None)}"
    if share[_OTHER] > 0.15:
        yield 'torch.compile(backend="ditfuse", options={"then": "inductor"}) fuses the others.'
    yield "Products and attention are PyTorch's: try another attention backend, or fewer bits."
