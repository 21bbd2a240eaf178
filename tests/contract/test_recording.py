"""Graphs recorded by anything but Dynamo hold the public ops, and so keep their gradients."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import ditfuse
from ditfuse._core.torch_private import is_recording
from support.call import as_tuple, assert_same_bits
from support.cases import (
    build,
    differentiable,
    with_backward,
    with_out,
    without_product,
)
from support.gradients import autograd, cotangents_for, native_operands
from support.oracle import assert_exact, exact
from support.recorders import each_recorder


def of_its_tensors(call):
    names = list(call.tensors)

    def function(*tensors):
        out = tensors[len(names) :] or None
        return call.replace(**dict(zip(names, tensors, strict=False))).function(out)

    return function


@each_recorder
def test_the_skip_path_hides_no_gradient(device, record):
    graph, _ = record(lambda x: x + ditfuse.gelu(x), torch.ones(1, device=device))
    x = torch.ones(1, device=device, requires_grad=True)
    assert float(torch.autograd.grad(graph(x), x)[0]) == pytest.approx(2.0833, abs=1e-4)


@differentiable
@each_recorder
def test_a_graph_recorded_without_gradients_has_them(device, name, record):
    call, later = (build(name, device, torch.float32) for _ in range(2))
    with torch.no_grad():
        graph, text = record(of_its_tensors(call), *call.tensors.values())
    assert "ditfuse" in text and "ditfuse._" not in text.replace("::", ".")
    names = [name for name, tensor in later.tensors.items() if tensor.is_floating_point()]
    cotangents = cotangents_for(later)
    got = autograd(later, names, cotangents, lambda c: as_tuple(graph(*c.tensors.values())))
    torch.testing.assert_close(got, autograd(later, names, cotangents))


@with_out
@each_recorder
def test_a_graph_writes_out(device, name, record):
    call, later = (build(name, device) for _ in range(2))
    expected = later.function()
    examples, out = ([torch.zeros_like(result) for result in expected] for _ in range(2))
    graph, _ = record(of_its_tensors(call), *call.tensors.values(), *examples)
    graph(*later.tensors.values(), *out)
    assert_same_bits(out, expected)
    assert all(tensor._version > 0 for tensor in out)


@with_backward
def test_a_recorded_backward_is_differentiable(device, name):
    call = build(name, device, torch.float32)
    operand, cotangents = native_operands(call)[0], cotangents_for(call)
    graph = make_fx(lambda *given: autograd(call, [operand], given)[operand])(*cotangents)
    assert "_backward" in graph.code and "ditfuse._" not in graph.code
    direction = torch.randn_like(call.tensors[operand])
    gradient = graph(*(c.requires_grad_() for c in cotangents))
    got = torch.autograd.grad(gradient, cotangents, direction, materialize_grads=True)
    value = call.tensors[operand].contiguous()
    function = lambda v: call.replace(**{operand: v}).function()  # noqa: E731
    _, expected = torch.func.jvp(function, (value,), (direction,))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@without_product
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_vmap_stays_within_the_bound(device, name, dtype):
    calls = [build(name, device, dtype) for _ in range(2)]
    batches = [torch.stack(pair) for pair in zip(*(c.tensors.values() for c in calls), strict=True)]
    results = torch.vmap(of_its_tensors(calls[0]))(*batches)
    for sample, call in enumerate(calls):
        got = [result[sample] for result in results]
        if call.op == "residual_gate_add":
            assert_same_bits(got, call.function())
        else:
            assert_exact(got, exact(call), call)


def test_a_default_device_or_autocast_records_nothing():
    with torch.device("cpu"), torch.autocast("cpu"), torch.inference_mode():
        assert not is_recording()
