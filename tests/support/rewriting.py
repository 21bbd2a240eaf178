"""Rewrites a plain function and compares it with float64."""

from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ditfuse.integrations.rewriter import rewrite
from support.call import launches
from support.small_models import assert_matches, kernel_counts, relative_error


def _unchecked_backend(graph, inputs):
    """Without the value check, and with no fallback, so that neither can hide a wrong rewrite."""
    with mock.patch.object(rewrite, "check"):
        rewritten = rewrite.rewrite(graph, inputs)
    return (rewritten.module if rewritten else graph).forward


def _copies(inputs, convert=lambda x: x):
    return tree_map_only(torch.Tensor, lambda x: convert(x.detach().clone()), inputs)


def rewritten(function):
    torch.compiler.reset()
    return torch.compile(function, backend=_unchecked_backend, fullgraph=True, dynamic=False)


def verify_rewritten(function, *inputs):
    """Checks the results, and the inputs after any writes. Returns the kernels that ran."""
    compiled = rewritten(function)
    wide = _copies(inputs, lambda x: x.double() if x.is_floating_point() else x)
    ours, theirs = _copies(inputs), _copies(inputs)
    with torch.no_grad():
        exact, stock = function(*wide), function(*theirs)
        with launches() as ran:
            got = compiled(*ours)
    for a, b, c in zip(
        *map(tree_leaves, [(got, ours), (stock, theirs), (exact, wide)]), strict=True
    ):
        if torch.is_tensor(a) and a.is_floating_point() and c.any():
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
            if all(x.dtype == torch.float32 for x in inputs if torch.is_tensor(x)):
                assert_matches(a, b)
            assert relative_error(a, c) <= 1.3 * relative_error(b, c) + 1e-6
        elif torch.is_tensor(a):
            assert torch.equal(a, b)
    return kernel_counts(ran)


@torch.no_grad()
def operators_run(function, *inputs):
    compiled = torch.compile(function, backend="ditfuse")
    compiled(*inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        compiled(*inputs)
    return {event.name for event in trace.events()}
