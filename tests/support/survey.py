"""Accelerates one model of the catalogue, and observes what its blocks then run."""

import math
import warnings
from collections import Counter
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._pytree import tree_leaves

import ditfuse
from ditfuse.integrations.traceable import blocks_to_trace
from support import catalogue
from support.call import launches
from support.small_models import kernel_counts, relative_error

FLOAT32_BOUND = 1e-4
# Of the bfloat16 model's error against float32, over the stock model's. These models have few
# tokens, so the ratio varies by chance.
BFLOAT16_BOUND = 1.3

_NORMS = {"layer_norm", "rms_norm", "group_norm", "rsqrt", "var", "var_mean", "linalg_vector_norm"}
_PRODUCTS = {"mul", "mul_", "addcmul", "addcmul_"}


class Survey(NamedTuple):
    difference: float  # from stock, in float32
    error_ratio: float
    kernels: Counter  # that one bfloat16 call launches
    left: Counter  # the norms and modulations that PyTorch still runs, in the worse dtype
    reasons: list  # for the blocks that stay stock

    @property
    def matches(self):
        return self.difference <= FLOAT32_BOUND and self.error_ratio <= BFLOAT16_BOUND

    @property
    def is_fully_fused(self):
        return bool(self.kernels) and not self.left


@torch.no_grad()
def survey(key, device):
    results, left, reasons = {}, Counter(), set()
    for dtype in (torch.float32, torch.bfloat16):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model, inputs = catalogue.build(key, device, dtype)
            stock = catalogue.run(model, inputs)
            catalogue.run(ditfuse.accelerate(model), inputs)
            with launches() as ran:
                fused, own_left = _watch_blocks(model, inputs)
        results[dtype] = [torch.cat([x.flatten() for x in tensors]) for tensors in (fused, stock)]
        left |= own_left
        names = {type(block).__name__ for block in blocks_to_trace(model)}
        reasons |= {entry.reason for entry in ditfuse.explain(model).stock if entry.kind in names}
    exact = results[torch.float32][1]
    errors = [relative_error(result, exact) for result in results[torch.bfloat16]]
    difference = relative_error(results[torch.float32][0], exact)
    return Survey(difference, errors[0] / errors[1], kernel_counts(ran), left, sorted(reasons))


def _watch_blocks(model, inputs):
    """Counts with the profiler, so that the answer does not rest on the rewriter's own word."""
    ranges, streams = [], []

    def enter(block, args):
        streams.append([])
        ranges.append((record_function(f"block {len(streams) - 1}").__enter__(), streams[-1]))

    def leave(block, args, result):
        scope, shapes = ranges.pop()
        scope.__exit__(None, None, None)
        shapes += [x.shape for x in tree_leaves(result) if torch.is_tensor(x) and x.dim() > 1]

    for block in blocks_to_trace(model):
        block.register_forward_pre_hook(enter)
        block.register_forward_hook(leave)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
        results = catalogue.run(model, inputs)
    left = Counter()
    for event in trace.events():
        parent, op = event.cpu_parent, event.name.removeprefix("aten::")
        while parent is not None and not parent.name.startswith(("block ", "aten::", "ditfuse::")):
            parent = parent.cpu_parent
        if parent is None or not parent.name.startswith("block "):
            continue
        if op in _NORMS:
            left["norm"] += 1
        elif op in _PRODUCTS and _modulates(event, streams[int(parent.name.split()[1])]):
            left["product"] += 1
    return results, left


def _modulates(event, streams):
    """Whether it multiplies two tensors into one as wide and as large as a stream of the block."""
    shapes = [shape for shape in event.input_shapes if shape]
    if len(shapes) < 2:
        return False
    result = torch.broadcast_shapes(*shapes)
    return any(result[-1] == s[-1] and math.prod(result) >= math.prod(s) for s in streams)
