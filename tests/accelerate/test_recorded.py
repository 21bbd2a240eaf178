"""Accelerated models under torch.export, make_fx and jit.trace."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ditfuse
from support.call import launches
from support.recorders import RECORDERS
from support.small_models import (
    assert_matches,
    build,
    each_diffusion_family,
    infer,
    kernel_counts,
    output,
)


def our_ops(program):
    return Counter(str(n.target) for n in program.graph.nodes if "ditfuse" in str(n.target))


@each_diffusion_family
def test_export_keeps_every_kernel(device, name):
    model, inputs = build(name, device)
    expected, named = infer(model, inputs), inputs | {"return_dict": False}
    ditfuse.accelerate(model, trace=False)  # An exporter gets the stock code of a traced block.
    with launches() as eager:
        output(model, inputs)
    program = torch.export.export(model, (), named)
    with launches() as exported:
        assert_matches(program.module()(**named)[0], expected)
    assert kernel_counts(exported) == kernel_counts(eager)
    if name == "wan":
        torch.compiler.reset()
        strict = torch.export.export(model, (), named, strict=True)
        assert our_ops(program) == our_ops(strict) and our_ops(program).total() == 17


@pytest.mark.parametrize("strict", [False, True])
def test_a_fused_layer_exports_with_its_own_weight(device, strict):
    norm, x = ditfuse.accelerate(nn.RMSNorm(8, device=device)), torch.randn(2, 8, device=device)
    program = torch.export.export(norm, (x,), strict=strict)
    assert list(program.state_dict) == ["weight"] and not program.constants
    assert our_ops(program) == {"ditfuse.rmsnorm.default": 1}


@each_diffusion_family
@pytest.mark.parametrize("recorder", ["make_fx", "make_fx_pre_dispatch", "jit_trace"])
def test_a_graph_recorded_in_inference_trains(device, name, recorder):
    """At batch 1, where eager inference joins tensors through `out=` and `as_strided`."""
    if (name, recorder) == ("hunyuan_video", "jit_trace"):
        pytest.skip("jit.trace fails on the stock model's masked_fill")
    model, inputs = build(name, device, batch=1)
    model.requires_grad_(False)
    x = torch.randn_like(inputs["hidden_states"], requires_grad=True)

    def step(x):
        # Recorded in inference, CUDA's fused attention leaves out what its backward needs.
        with sdpa_kernel(SDPBackend.MATH):
            return output(model, inputs | {"hidden_states": x})

    expected = torch.autograd.grad(step(x).sin().sum(), x)[0]
    ditfuse.accelerate(model)
    with torch.no_grad():
        graph, _ = RECORDERS[recorder](step, inputs["hidden_states"])
    with launches() as ran:
        assert_matches(torch.autograd.grad(graph(x).sin().sum(), x)[0], expected)
    assert {"residual_norm_backward", "qk_norm_rope_backward"} <= set(kernel_counts(ran))


def test_a_module_traces_with_jit(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8)).to(device)
    x = torch.randn(2, 8, device=device)
    expected = torch.autograd.grad(model(x).sin().sum(), list(model.parameters()))
    with torch.no_grad():
        traced = torch.jit.trace(ditfuse.accelerate(model), x)
    assert "ditfuse::rmsnorm" in str(traced.inlined_graph)
    got = torch.autograd.grad(traced(x).sin().sum(), list(traced.parameters()))
    torch.testing.assert_close(got, expected)
