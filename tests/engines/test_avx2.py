"""The CPU's AVX2 kernels, which must be right and give the bits of the general programs."""

import itertools
import os
import subprocess
import sys

import pytest
import torch

from ditfuse import _C
from specs import fp8
from specs.channels import channels_last, group_norm
from specs.norm import gated_norm, indexed_calls, row_calls
from specs.rope import rope, rope_calls
from support.call import DTYPES, Call, Maker, assert_same_bits
from support.cases import GRADIENTS, each_dtype
from support.gradients import backward_call, cotangents_for, native_operands, verify_gradients
from support.oracle import verify
from support.variants import elementwise_calls

# A tile has 32 columns, a run of a sum 512, and the longest row that a norm keeps 6144.
WIDTHS = [1, 8, 31, 32, 33, 88, 545, 6144]

WITHOUT_AVX2 = """
import sys
import ditfuse, torch

assert ditfuse._C.cpu_instructions == "baseline"
calls = torch.load(sys.argv[1])
torch.save([getattr(torch.ops.ditfuse, name)(*arguments) for name, arguments in calls], sys.argv[2])
"""


def norm_and_gate_calls(make):
    for width in WIDTHS:
        yield from row_calls(make, width)
        yield from elementwise_calls(make, width)
        yield from fp8.norm_calls(make, width)
    # A thread takes 16384 columns of an elementwise op at a time.
    yield from elementwise_calls(make, 16384 + 40)
    yield from indexed_calls(make, 40, choices=3, tokens=50)
    for other in DTYPES:
        x, residual = make(2, 5, 72), make(2, 5, 72, dtype=other)
        gate, scale, shift = make(2, 5, 3, 72, dtype=other).unbind(2)
        yield gated_norm(residual, x, gate, scale, shift, "layer", make(72), make(72, dtype=other))
        yield Call("residual_gate_add", residual=residual, update=x, gate=make(72))


def rotation_calls(make):
    for size in (2, 34, 64, 80, 130, 512):
        yield from rope_calls(make, size, heads=9)
    for interleaved, pairs in itertools.product((True, False), (7, 32)):
        q, k = make(3, 2, 104), make(3, 2, 104)
        turns = torch.view_as_complex(make.fp32(3, pairs, 2))
        options = {"interleaved": interleaved, "rotary_dim": 2 * pairs}
        yield rope(q, k, make(104), make(208), turns.real, turns.imag, **options)


def image_calls(make):
    # Up to 16 small planes share a block, as do 512 channels. A chunk is 128 positions, or 16384 of
    # a plane.
    sizes = [(40, 1), (36, 31), (20, 64), (12, 100), (4, 545), (4, 16384 + 33), (552, 135)]
    layouts = torch.Tensor.contiguous, channels_last
    for (channels, positions), lay_out in itertools.product(sizes, layouts):
        x, weight, bias = lay_out(3 + make(2, channels, positions)), make(channels), make(channels)
        for silu in (False, True):
            yield group_norm(x, 4, weight, bias, silu=silu)
        yield Call("channel_rmsnorm", input=x, weight=weight, input_bias=bias, silu=True)
        yield Call("bias_residual_add", input=x, bias=bias, residual=x.flip(0), scale=0.7)


def transposed_calls(make):
    # Only the gather's whole tiles of 64 x 64 go through its buffer.
    yield Call("gelu", x=make(2, 130, 200).mT)


FAMILIES = [norm_and_gate_calls, rotation_calls, image_calls, transposed_calls]


def bit_pattern_calls(dtype):
    """Every 16-bit value, or floats with every high half and the low halves around a tie."""
    high = torch.arange(-(2**15), 2**15)
    if dtype == torch.float32:
        low = torch.tensor([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF, 0x1000, 0x3000])
        x = (high * 2**16 + low[:, None]).int().view(dtype)
    else:
        x = high.short().view(dtype)
    ones = torch.ones_like(x)
    for approximate in ("none", "tanh"):
        yield Call("gelu", x=x, approximate=approximate)
        yield Call("gelu_mul", a=x, b=ones, approximate=approximate)
    yield Call("silu_mul", a=x, b=ones)
    for other in DTYPES:
        zeros = torch.zeros_like(x, dtype=other)
        yield Call("residual_gate_add", residual=zeros, update=x, gate=None)
        yield Call("residual_gate_add", residual=ones, update=x, gate=x.flip(-1).to(other))
    # With 448 in every row the scale is 1, so that each value is rounded as it is.
    rows = x.view(-1, 64).nan_to_num(0).clamp(-448, 448)
    yield Call("fp8_quantize", x=torch.cat([rows, torch.full_like(rows[:, :1], 448)], 1))
    yield Call("fp8_quantize", x=x.view(-1, 64))


@each_dtype
@pytest.mark.parametrize("family", FAMILIES)
def test_both_sides_of_every_tile_and_block(family, dtype):
    for call in family(Maker("cpu", dtype)):
        verify(call)
        if call.op in GRADIENTS:
            verify_gradients(call)


@pytest.mark.skipif(_C.cpu_instructions == "baseline", reason="needs a processor with AVX2")
def test_the_general_programs_give_the_same_bits(tmp_path):
    calls = [call for f in FAMILIES for dtype in DTYPES for call in f(Maker("cpu", dtype))]
    calls += [call for dtype in DTYPES for call in bit_pattern_calls(dtype)]
    ops = [(call, *call.schema_call()) for call in calls]
    for call in (call for call in calls if call.op in GRADIENTS):
        for names in (None, native_operands(call)[:1]):
            ops.append((call, *backward_call(call, cotangents_for(call), names)))
    files = tmp_path / "calls", tmp_path / "results"
    torch.save([(op.name().partition("::")[2], arguments) for _, op, arguments in ops], files[0])

    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    command = [sys.executable, "-c", WITHOUT_AVX2, *files]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    for expected, (call, op, arguments) in zip(torch.load(files[1]), ops, strict=True):
        try:
            assert_same_bits(op(*arguments), expected)
        except AssertionError as error:
            raise AssertionError(f"{op.name()} differs for {call}") from error


@pytest.mark.parametrize("width", [8, 32])
def test_a_nan_with_a_full_payload_stays_nan_in_bfloat16(width):
    nan = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    x = torch.ones(3, width, dtype=torch.bfloat16)
    (y,) = Call(
        "residual_gate_add", residual=x, update=nan[:, None].repeat(1, width), gate=x
    ).function()
    assert y.isnan().all()


AFTER_FLUSHING = """
import ditfuse, torch

torch.set_num_threads(1)
x = torch.full((64,), 2.0**-130, dtype=torch.bfloat16)
torch.set_flush_denormal(True)
ditfuse.gelu(x)
torch.set_flush_denormal(False)
assert (ditfuse.gelu(x).double() == 2.0**-131).all()
"""


def test_a_table_does_not_keep_the_first_caller_s_flushing_of_subnormals():
    done = subprocess.run([sys.executable, "-c", AFTER_FLUSHING], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
