"""Device time, host time, peak memory and the copy floor."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

Call = Callable[[], Any]

ROTATION_BYTES = 256 << 20  # several times any L2 cache
MAX_SETS = 64
SETTLING_BYTES_PER_SECOND = 100e9


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def prepare(device: torch.device) -> str:
    """Sets the device up for timing, and returns its name."""
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    return device_name(device)


def set_count(moved_bytes: int) -> int:
    """How many sets of inputs to rotate through, so that none is still in L2 when reused."""
    return min(max(-(-ROTATION_BYTES // moved_bytes), 2), MAX_SETS)


def _release_cached_memory() -> None:
    """Empties the allocator's cache, then waits, because kernels run slower after a large release.

    Graph capture would otherwise empty the cache itself, just before the timed replays.
    """
    held = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((held - torch.cuda.memory_reserved()) / SETTLING_BYTES_PER_SECOND)


def device_microseconds(calls: Sequence[Call], moved_bytes: int, device: torch.device) -> float:
    """The median time of a call, over replays of a CUDA graph that makes them all in turn."""
    if device.type != "cuda":
        return _median_microseconds(lambda: [call() for call in calls], 5) / len(calls)
    calls[0]()
    # A graph needs enough calls or bytes to make the gap between two replays negligible.
    rounds = math.ceil(min(8, 2e9 / moved_bytes) / len(calls))
    _release_cached_memory()
    graph = torch.cuda.CUDAGraph()
    # A backward runs on the stream that its forward ran on.
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(rounds):
            # Keeping the results makes every call of a round write to other memory.
            results = [call() for call in calls]
            del results
    events = [torch.cuda.Event(enable_timing=True) for _ in range(14)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds = [a.elapsed_time(b) for a, b in itertools.pairwise(events[2:])]
    return float(statistics.median(milliseconds)) * 1e3 / (rounds * len(calls))


def floor_microseconds(moved_bytes: int, writes_only: bool, device: torch.device) -> float:
    """The faster of clone and neg over as many bytes, or fill_ for an op that only writes."""
    count = max(moved_bytes // (2 if writes_only else 4), 1)
    buffers = [
        torch.randn(count, dtype=torch.bfloat16, device=device)
        for _ in range(set_count(moved_bytes))
    ]
    ways: list[Callable[[torch.Tensor], Any]] = [torch.clone, torch.neg]
    if writes_only:
        ways = [lambda buffer: buffer.fill_(1.5)]
    return min(
        device_microseconds([partial(way, b) for b in buffers], moved_bytes, device) for way in ways
    )


def host_microseconds(call: Call, device: torch.device) -> float:
    """Wall-clock time per call. The call must be so small that the host never waits for it."""
    count = 400

    def many() -> None:
        for _ in range(count):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize()

    return _median_microseconds(many, 7) / count


def peak_megabytes(call: Call, device: torch.device) -> float | None:
    """Device memory above what was in use before the call."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def _median_microseconds(run: Call, repeats: int) -> float:
    run()
    samples = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        samples.append((time.perf_counter() - start) * 1e6)
    return statistics.median(samples)
