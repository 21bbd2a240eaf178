"""Ways to record a graph. Each takes a function and inputs, and returns the graph and its code."""

import warnings
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx


def _make_fx(function, *inputs, **options):
    graph = make_fx(function, _allow_non_fake_inputs=True, **options)(*inputs)
    return graph, graph.code


def _jit_trace(function, *inputs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        graph = torch.jit.trace(function, inputs, check_trace=False)
    return graph, str(graph.inlined_graph)


RECORDERS = {
    "make_fx": _make_fx,
    "make_fx_pre_dispatch": partial(_make_fx, pre_dispatch=True),
    "make_fx_fake": partial(_make_fx, tracing_mode="fake"),
    "jit_trace": _jit_trace,
}

each_recorder = pytest.mark.parametrize("record", RECORDERS.values(), ids=RECORDERS)
