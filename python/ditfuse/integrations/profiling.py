"""Measures which kernels a call spends its time in."""

import re
from collections import defaultdict
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

# Inductor names its own kernels after the attention or product next to them.
HEAVY = re.compile(
    r"(?!triton_).*(gemm|gemv|nvjet|cutlass|xmma|splitk|flash|fmha|sdpa|fprop|conv(?!ert)|[:db_]mm$)",
    re.IGNORECASE,
)
"""Matches the names of matrix products, attention and convolutions."""


def kernel_times(call: Callable[[], object], device: torch.device) -> dict[str, float]:
    """Milliseconds in each CUDA kernel, or in each operator on the CPU."""
    is_cuda = device.type == "cuda"
    activity = ProfilerActivity.CUDA if is_cuda else ProfilerActivity.CPU
    with profile(activities=[activity], acc_events=True) as trace:
        call()
        if is_cuda:
            torch.cuda.synchronize(device)
    if not is_cuda:
        return {event.key: event.self_cpu_time_total / 1e3 for event in trace.key_averages()}
    spans = [(e.time_range, e.name) for e in trace.events() if e.device_type.name == "CUDA"]
    times: dict[str, float] = defaultdict(float)
    busy_until = 0.0
    # A kernel may start before the previous one ends, and that time counts once.
    for span, name in sorted(spans, key=lambda pair: pair[0].end):
        times[name] += (span.end - max(span.start, busy_until)) / 1e3
        busy_until = span.end
    return times
