"""Shapes, strides and sizes that have broken other kernel libraries."""

import math

import pytest
import torch

import ditfuse
from specs.norm import (
    gated_norm,
    plain_norm,
)
from specs.residual import gate_add
from specs.rope import rope
from support.call import Call, Maker, assert_same_bits, launches
from support.cases import (
    CASES,
    GRADIENTS,
    each_case,
)
from support.gradients import backward, cotangents_for, verify_gradients
from support.hard import BF16, alt, calls_on, each_norm
from support.oracle import verify
from support.spec import TOKENS
from support.variants import moves_elements


def test_packed_views_are_read_in_place(make):
    x = make(2 * 7680).as_strided((2, 5, 4, 128), (7680, 1536, 128, 1), 512)
    for call in calls_on(x, make):
        with launches() as ran:
            results = verify(call)
        assert ran.total() == 1 and not moves_elements(next(iter(ran)))
        assert_same_bits(results, call.map(torch.Tensor.contiguous).function())


@each_case
@pytest.mark.parametrize("offset, gap", [(1, 0), (0, 1)])
def test_each_operand_misaligned_in_turn(make, name, offset, gap):
    call = CASES[name](make, TOKENS)
    for operand, tensor in call.tensors.items():
        shape = (*tensor.shape[:-1], tensor.shape[-1] + gap)
        padded = tensor.new_zeros(offset + math.prod(shape))[offset:].view(shape)
        verify(call.replace(**{operand: padded[..., : tensor.shape[-1]].copy_(tensor)}))


@each_norm
def test_guidance_batch(device, norm_type):
    modulation = torch.zeros(2, 1, 384, dtype=BF16, device=device)
    shift, scale, gate, *_ = modulation.chunk(6, -1)
    shift[0], shift[1], gate[0], gate[1] = 1, 2, 1, 2
    zeros = torch.zeros(2, 3, 64, dtype=BF16, device=device)
    for x in (zeros, zeros[:1].expand(2, -1, -1)):
        for call in (
            plain_norm(x, scale, shift, norm_type),
            gated_norm(x, x, gate, scale, shift, norm_type),
            gate_add(x, x + 1, gate),
        ):
            y = verify(call)[0]
            assert (y[0] == 1).all() and (y[1] == 2).all()


def test_two_axes_mean_samples_even_when_tokens_are_as_many(device):
    x, shift = torch.zeros(3, 3, 8, device=device), torch.arange(3.0, device=device)
    y = ditfuse.fused_norm_scale_shift(x, None, None, None, shift[:, None].repeat(1, 8), "rms")
    assert y[:, :, 0].tolist() == [[0, 0, 0], [1, 1, 1], [2, 2, 2]]
    for residual in (x, x.to("meta")):
        with pytest.raises(RuntimeError, match=r"ambiguous.*\[B,1,D\].*\[1,S,D\]"):
            ditfuse.residual_gate_add(residual, residual, residual[0])


def test_frames(device, make):
    per_frame = torch.tensor([[0, 1, 2], [10, 11, 12]], dtype=BF16, device=device)
    per_frame = per_frame[..., None, None].repeat(1, 1, 1, 64)

    def calls(tokens):
        x = torch.zeros(2, tokens, 64, dtype=BF16, device=device)
        return plain_norm(x, None, per_frame), gate_add(x, x + 1, per_frame)

    for call in calls(6):
        assert verify(call)[0][..., 5].tolist() == [[0, 0, 1, 1, 2, 2], [10, 10, 11, 11, 12, 12]]
    for call in calls(7):
        with pytest.raises(RuntimeError, match="F dividing S"):
            call.function()
    x = make(2, 6, 64)
    verify(gated_norm(x, x, make(2, 2, 1, 64), make(1, 3, 1, 64), make(2, 6, 1, 64)))


@pytest.mark.parametrize("width", [3072, 128, 65, 1001])
def test_batch_invariance_at_size(make, width):
    x = make.fp32(4096, width)
    for call in (Call("rmsnorm", input=x), plain_norm(x), gated_norm(x, x)):
        whole = call.function()
        for size in (1, 255, 256):
            for start in range(0, 4096, 1020 if size == 1 else size):
                rows = slice(start, start + size)
                results = call.map(lambda t, rows=rows: t[rows]).function()
                assert_same_bits(results, [result[rows] for result in whole])


def test_one_row_of_an_oddly_strided_tensor_keeps_its_bits(make):
    x = make.fp32(16, 1025)[:, :1024]
    whole = ditfuse.rmsnorm(x)
    for row in range(0, 16, 4):  # these rows happen to start on 16 bytes
        assert_same_bits(ditfuse.rmsnorm(x[row : row + 1]), whole[row : row + 1])


@each_case
def test_strides_past_32_bits(make, name, large_memory):
    call = CASES[name](make, TOKENS)
    expected = call.function()

    def spread(tensor):
        """The second sample starts 2^31 elements on. The pages between are never touched."""
        strides = (2**31, *tensor[0].contiguous().stride())
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)

    for operand, tensor in call.tensors.items():
        if tensor.shape[0] == 2 and call.op != "patch_embed":
            verify(call.replace(**{operand: spread(tensor)}))
    if call.op in GRADIENTS:
        verify_gradients(call, [spread(cotangent) for cotangent in cotangents_for(call)])
    if call.has_out:
        out = [spread(torch.zeros_like(expected[0])), *map(torch.zeros_like, expected[1:])]
        assert_same_bits(call.function(out), expected)
    else:
        first = next(iter(call.tensors))
        assert_same_bits(call.replace(**{first: spread(call.first)}).function(), expected)


def test_more_than_2_to_the_32_elements(cuda, large_memory):
    make = Maker(cuda)
    for rows in (699052, 1398103):
        x = torch.zeros(rows, 3072, dtype=BF16, device=cuda)
        x[-1] = alt(2, cuda, width=3072)
        assert torch.equal(ditfuse.rmsnorm(x)[-1], alt(1, cuda, width=3072))
        heads = x.view(rows, 24, 128)
        calls = [*calls_on(x[:, None], make), rope(heads, None, make(128))]
        calls += [Call("rmsnorm", input=x[:, 1:]), Call("gelu", x=x[:, 1:])]
        calls += [Call("patch_rows", x=heads[:, None], frames=1, height=2, width=2)]
        for call in calls:
            ends = verify(call.map(lambda t: t[-2:] if t.dim() > 1 else t))
            for result, end in zip(call.function(), ends, strict=True):
                assert_same_bits(result[-2:], end)
                assert all((chunk == end[0]).all() for chunk in result[:-1].split(2**16))
            del result
        del x, heads, calls, call
        t = torch.zeros(rows, device=cuda)
        t[-1] = 999
        last = ditfuse.timestep_embedding(t, 3072, out_dtype=BF16)[-1].clone()
        assert_same_bits(last, ditfuse.timestep_embedding(t[-1], 3072, out_dtype=BF16))


def test_gradients_past_2_to_the_32_elements(cuda, large_memory):
    """Only the last row has an incoming gradient, so each sum over rows equals that row's term."""
    make = Maker(cuda)
    x, cotangent = (torch.zeros(1398103, 3072, dtype=BF16, device=cuda) for _ in range(2))
    x[-1], cotangent[-1] = make(2, 3072)
    for call in (
        plain_norm(x, make(3072), make(3072)),
        gate_add(x, x, make(3072)),
        rope(x.view(-1, 24, 128), None, make(128)),
        Call("gelu", x=x),
    ):
        cotangents = [cotangent.view_as(call.first)]
        end = verify_gradients(
            call.map(lambda t: t[-1:] if t.dim() > 1 else t), [cotangents[0][-1:]]
        )
        for name, gradient in backward(call, list(end), cotangents).items():
            torch.testing.assert_close(gradient[-len(end[name]) :], end[name])
        del gradient


def test_grid_limits(make):
    many = 65537
    for x in (make(1, many, 8), make(many, 1, 8)):
        for call in calls_on(x, make):
            verify(call)
    x = make(1, many, 8)
    verify(gated_norm(x, x, make(1, many, 1, 8), None, make(1, many, 1, 8)))
    verify(plain_norm(make(many, 1, 8), make(many, 8)))
    verify(Call("timestep_embedding", t=make.fp32(many), dim=8))
    verify(Call("patch_rows", x=make(many, 1, 2, 2), frames=1, height=2, width=2))


@pytest.mark.parametrize("width", [1, 65, 1152, 2520, 3584, 16384, 16385, 300001])
def test_widths_keep_guard_bytes(make, width):
    x = make(1, 33 if width < 10**5 else 2, width)
    for call in calls_on(x, make):
        results = verify(call)
        buffers = [r.new_full((r.numel() + 128,), math.nan) for r in results]
        call.function([b[64:-64].view(x.shape) for b in buffers])
        for buffer, result in zip(buffers, results, strict=True):
            assert_same_bits(buffer[64:-64], result.flatten())
            assert buffer.isnan().sum() == 128


@pytest.mark.parametrize("shape", [(3, 0, 64), (0, 1, 64), (3, 2, 0)])
def test_empty(make, shape):
    calls = [
        *calls_on(make(*shape), make),
        Call("rmsnorm", input=make(0, 64), weight=make(64)),
        Call("timestep_embedding", t=make(0), dim=8),
        Call("patch_embed", x=make(0, 1176), weight=make(8, 3, 2, 14, 14), bias=make(8)),
        Call("patch_embed", x=make(0, 3, 4, 4), weight=make(8, 3, 2, 2)),
    ]
    for call in calls:
        call = call.map(lambda t: t.detach().requires_grad_())
        with launches() as ran:
            results = verify(call)
        assert not ran and not any(result.numel() for result in results)
        sum(result.sum() for result in results).backward()
        for tensor in call.tensors.values():
            assert_same_bits(tensor.grad.abs(), torch.zeros_like(tensor))
    verify(Call("rmsnorm", input=make(2, 8)))


def test_no_validation(make):
    x, out = make(2, 128), torch.zeros(2, 64, dtype=BF16, device=make.device)
    with launches() as ran:
        with pytest.raises(
            RuntimeError, match=r"rmsnorm: weight must have shape \[128\], got \[64\]"
        ):
            ditfuse.rmsnorm(x, make(64))
        with pytest.raises(RuntimeError, match=r"out must have shape \[2, 128\], got \[2, 64\]"):
            ditfuse.rmsnorm(x, out=out)
    assert not ran and not out.any()


def test_lazy_views_mean_what_they_say(make):
    turns = torch.view_as_complex(make.fp32(3, 4, 2)).conj()
    verify(rope(make(3, 2, 8), cos=turns.real, sin=turns.imag))
    x = make(3, 8)
    original, shared = x.clone(), torch._lazy_clone(x)
    assert_same_bits(ditfuse.gelu(shared, out=shared), ditfuse.gelu(original))
    assert_same_bits(x, original)
