"""torch.compile and torch.export, for every case of every op."""

import io
from functools import partial
from operator import attrgetter

import pytest
import torch

import ditfuse
from support.call import Maker, as_tuple, assert_same_bits, launches
from support.cases import (
    CASES,
    build,
    differentiable,
    each_case,
    with_backward,
    with_out,
)
from support.gradients import autograd, verify_gradients
from support.oracle import verify
from support.spec import TOKENS


class Traced(torch.nn.Module):
    """A case as a module whose inputs are its tensors, then any `out` tensors."""

    def __init__(self, call, entry="function"):
        super().__init__()
        self.names = list(call.tensors)
        self.call = call.map(lambda t: None)
        self.entry = entry

    def forward(self, *tensors):
        call = self.call.replace(**{name: tensors[i] for i, name in enumerate(self.names)})
        return getattr(call, self.entry)(tensors[len(self.names) :] or None)


def through_dynamo(call):
    """The Python function, with the arguments that are not tensors as constants."""
    names = list(call.tensors)
    options = {k: v for k, v in call.arguments.items() if k not in names}
    package = torch.ops.ditfuse if call.op == "patch_rows" else ditfuse
    function = attrgetter(call.function_name)(package)
    source = ", ".join([*(f"{n}={n}" for n in names), *(f"{k}={v!r}" for k, v in options.items())])
    scope = {"function": function, "torch": torch}
    return eval(f"lambda {', '.join(names)}, **more: function({source}, **more)", scope)


@each_case
@torch._dynamo.config.patch(error_on_recompile=True)
def test_inductor_serves_every_length_with_one_graph(device, name, compiler):
    calls = [CASES[name](Maker(device), tokens) for tokens in (21, 258, 1029)]
    compiled = compiler(through_dynamo(calls[0]), dynamic=True)
    for call in calls:
        results = verify(call, lambda call=call: as_tuple(compiled(*call.tensors.values())))
        if call.op != "patch_embed":
            assert_same_bits(results, call.function())


@with_out
def test_inductor_writes_out(device, name, compiler):
    call = build(name, device)
    expected = call.function()
    buffers = [r.new_zeros(*r.shape[:-1], r.shape[-1] + 8) for r in expected]
    function, pair = through_dynamo(call), call.op == "qk_norm_rope" or len(expected) == 2

    def into_slices(tensors, buffers):
        out = [buffer[..., 8:] for buffer in buffers]
        function(*tensors, out=(*out, None)[:2] if pair else out[0])

    compiler(into_slices)(list(call.tensors.values()), buffers)
    assert_same_bits([buffer[..., 8:] for buffer in buffers], expected)
    assert not any(buffer[..., :8].any() for buffer in buffers)


@each_case
def test_reduce_overhead(device, name, compiler):
    calls = [build(name, device) for _ in range(4)]
    compiled = compiler(through_dynamo(calls[0]), mode="reduce-overhead")
    for call in calls:
        torch.compiler.cudagraph_mark_step_begin()
        with launches() as ran:
            results = as_tuple(compiled(*call.tensors.values()))
        torch.testing.assert_close(results, verify(call))
    # A replayed graph never enters the extension.
    assert bool(ran) == (device == "cpu")


@differentiable
def test_compiled_gradients_equal_eager(device, name, compiler):
    call = build(name, device, torch.float32)
    call = call.map_floats(lambda t: t.detach().requires_grad_())
    leaves = [t for t in call.tensors.values() if t.requires_grad]
    expected = call.function()
    cotangents = [torch.randn_like(result) for result in expected]
    results = as_tuple(compiler(through_dynamo(call), backend="aot_eager")(*call.tensors.values()))
    torch.testing.assert_close(
        torch.autograd.grad(results, leaves, cotangents),
        torch.autograd.grad(expected, leaves, cotangents),
        rtol=1e-4,
        atol=1e-4,
    )


@each_case
@pytest.mark.parametrize("entry", ["function", "operator"])
def test_export_saved_and_loaded(device, name, entry):
    call, longer = (CASES[name](Maker(device), s).map(torch.clone) for s in (TOKENS, 3 * TOKENS))
    inputs = tuple(call.tensors.values())
    auto = torch.export.Dim.AUTO
    shapes = tuple({i: auto for i, size in enumerate(t.shape) if size == TOKENS} for t in inputs)
    program = torch.export.export(Traced(call, entry), inputs, dynamic_shapes=(shapes,))
    assert "ditfuse." in program.graph_module.code
    assert "ditfuse._" not in program.graph_module.code
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    for each in (call, longer):
        verify(each, lambda each=each: loaded(*each.tensors.values()))


@with_out
def test_export_with_out(device, name):
    call = build(name, device).map(torch.clone)
    expected = call.function()
    inputs = (*call.tensors.values(), *map(torch.zeros_like, expected))
    file = io.BytesIO()
    torch.export.save(torch.export.export(Traced(call), inputs), file)
    file.seek(0)
    out = [torch.zeros_like(result) for result in expected]
    torch.export.load(file).module()(*call.tensors.values(), *out)
    assert_same_bits(out, expected)


@with_backward
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_backward_runs_our_kernels_at_every_length(device, name, compiler):
    calls = [CASES[name](Maker(device), tokens) for tokens in (21, 258)]
    compiled = compiler(through_dynamo(calls[0]), backend="aot_eager", dynamic=True)
    for call in calls:
        through = partial(autograd, run=lambda call: as_tuple(compiled(*call.tensors.values())))
        verify_gradients(call, through=through)


def test_inductor_trains_a_block(device, compiler):
    make = Maker(device, torch.float32)
    leaves = [t.requires_grad_() for t in (make(2, 9, 64), make(64, 64) / 8, make(2, 3, 64))]

    def loss(x, matrix, modulation):
        gate, scale, shift = modulation.chunk(3, 1)
        y, h = ditfuse.fused_scale_residual_norm_scale_shift(
            x, x @ matrix, gate, None, None, scale, shift, "layer"
        )
        return ditfuse.residual_gate_add(h, ditfuse.gelu(y), gate).square().mean()

    expected = torch.autograd.grad(loss(*leaves), leaves)
    torch.testing.assert_close(torch.autograd.grad(compiler(loss)(*leaves), leaves), expected)


def test_compile_falls_back_for_float64(device, compiler):
    x = Maker(device, torch.float64)(3, 8)
    with launches() as ran:
        result = compiler(ditfuse.rmsnorm, backend="aot_eager")(x)
    assert not ran
    torch.testing.assert_close(result, torch.rms_norm(x, [8], eps=1e-6))


def _second_sample(p):
    ditfuse.rmsnorm(p[1], out=p[1])


def _second_sample_through_the_op(p):
    torch.ops.ditfuse.rmsnorm_out(p[1], None, 1e-6, p[1])


def _token_slice(p):
    ditfuse.gelu(p[:, 1:3], out=p[:, 2:4])


def _sample_slice(p):
    ditfuse.gelu(p[:1], out=p[:1])


def _packed_q_and_k(p):
    q, k, _ = p.unbind(2)
    ditfuse.qk_norm_rope(q, k, None, None, None, None, out=(q, k))


def _packed_k_alone(p):
    q, k, _ = p.unbind(2)
    ditfuse.qk_norm_rope(q, k, None, None, None, None, out=(None, k))


def _halves(p):
    a, b = p.chunk(2, -1)
    ditfuse.silu_mul(a, b, out=b)


@pytest.mark.parametrize(
    "write",
    [
        _second_sample,
        _second_sample_through_the_op,
        _token_slice,
        _sample_slice,
        _packed_q_and_k,
        _packed_k_alone,
        _halves,
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_out_into_views_at_any_offset(device, write, mode, compiler):
    compiled = compiler(write, dynamic=True)
    for tokens in (5, 7):
        eager = Maker(device)(4, tokens, 3, 6, 8)
        buffer = eager.clone()
        with mode():
            write(eager[2:])
            compiled(buffer[2:])
        assert_same_bits(buffer, eager)
