"""Autograd, compiler and stream states that have broken other kernel libraries."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter

import ditfuse
from specs.rope import rope
from support.call import Maker, assert_same_bits, widened
from support.cases import (
    CASES,
    each_case,
)
from support.hard import BF16, alt, calls_on
from support.spec import TOKENS


def test_autocast_gives_one_dtype_eager_and_compiled(device, compiler):
    linear, weight = torch.nn.Linear(64, 64, device=device), torch.ones(64, device=device)

    def model(x):
        return ditfuse.rmsnorm(linear(x), weight)

    x = torch.randn(3, 64, device=device)
    with torch.autocast(device, BF16):
        assert model(x).dtype == compiler(model)(x).dtype == BF16


def test_the_skip_path_hides_no_gradient(device):
    make = Maker(device, torch.float32)
    for trained in range(2):
        operands = [make(3, 64), make(64)]
        x, weight = operands
        leaf = operands[trained].requires_grad_()
        (x + ditfuse.rmsnorm(x, weight)).sum().backward()  # an expanded gradient
        (expected,) = torch.autograd.grad((x + F.rms_norm(x, [64], weight, 1e-6)).sum(), leaf)
        torch.testing.assert_close(leaf.grad, expected)


def test_one_tensor_as_two_operands_is_counted_once_each(device):
    x = torch.randn(5, 8, device=device, requires_grad=True)
    got = torch.autograd.grad(ditfuse.silu_mul(x, x * 2).sum() + ditfuse.silu_mul(x, x).sum(), x)
    torch.testing.assert_close(got, torch.autograd.grad((F.silu(x) * x * 3).sum(), x))


def test_an_unused_result_sends_no_gradient(make):
    q, k = make(3, 2, 8).requires_grad_(), make(3, 2, 8).requires_grad_()
    rope(q, k).function()[0].sum().backward()
    assert q.grad is not None and k.grad is None


def test_overwriting_a_saved_tensor_is_noticed(device):
    x, weight = torch.randn(3, 8, device=device), torch.ones(8, device=device, requires_grad=True)
    y = x * weight
    ditfuse.rmsnorm(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_fake_strides(make, compiler):
    x = make.fp32(2, 64, 5).transpose(1, 2)
    for call in calls_on(x, make):
        torch.library.opcheck(*call.schema_call())

    def model(x):
        return ditfuse.rmsnorm(x).view(-1) + ditfuse.gelu(x).view(-1)

    assert_same_bits(compiler(model)(x), model(x))


def test_mutation_under_compile(make, compiler):
    def model(base, weight):
        ditfuse.rmsnorm(base[0], weight, out=base[0])
        return base * 2

    base, weight = make(2, 3, 64), make(64)
    copy = base.clone()
    assert_same_bits(compiler(model)(base, weight), model(copy, weight))
    assert_same_bits(base, copy)


def test_no_recompiles(make, compiler):
    counter = CompileCounter()

    def block(x, modulation):
        gate, scale, shift = modulation.chunk(3, -1)
        y = ditfuse.fused_norm_scale_shift(x, None, None, scale, shift, "layer")
        return ditfuse.residual_gate_add(x, ditfuse.rmsnorm(y), gate)

    compiled = compiler(block, backend=counter, dynamic=True)
    for tokens in (17, 256, 4097):
        inputs = make(2, tokens, 64), make(2, 1, 192)
        assert_same_bits(compiled(*inputs), block(*inputs))
    assert counter.frame_count == 1


def test_wrong_stream(cuda):
    x = alt(2, cuda, 3)
    ditfuse.rmsnorm(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ditfuse.rmsnorm(x)
    x.copy_(alt(-2, cuda, 3))
    graph.replay()
    assert_same_bits(y, alt(-1, cuda, 3))


def test_wrong_device_leaves_cuda_usable(cuda):
    with pytest.raises(RuntimeError, match="weight must be on input's device, cuda:0, got cpu"):
        ditfuse.rmsnorm(alt(2, cuda, 3), torch.ones(64))
    assert_same_bits(ditfuse.rmsnorm(alt(2, cuda, 3)), alt(1, cuda, 3))


@each_case
def test_dependent_launches_equal_serial_ones(cuda, name):
    """Each operand in turn is written by a ditfuse kernel that lets its consumer start early."""
    make = Maker(cuda)
    call = CASES[name](make, TOKENS)
    # A wide row keeps the producer busy long after the consumer has been launched.
    slow = make(2**18 + 1)
    graph, steps = torch.cuda.CUDAGraph(), []
    for operand, tensor in call.tensors.items():
        if tensor.is_floating_point():
            buffer = torch.zeros_like(slow, dtype=tensor.dtype)
            late = call.replace(**{operand: buffer[-1 - tensor.numel() : -1].view(tensor.shape)})
            for source in (slow.to(tensor.dtype), -slow.to(tensor.dtype)):
                ditfuse.rmsnorm(source, out=buffer)
                torch.cuda.synchronize()
                steps.append((source, buffer, late, late.function()))
    wrong = torch.zeros((), dtype=torch.bool, device=cuda)
    with torch.cuda.graph(graph):
        wrong |= False
        for source, buffer, late, expected in steps:
            ditfuse.rmsnorm(source, out=buffer)
            for result, want in zip(late.function(), expected, strict=True):
                wrong |= (widened(result) != widened(want)).any()
    for _ in range(2000 // max(len(steps), 1)):
        graph.replay()
    assert not wrong
