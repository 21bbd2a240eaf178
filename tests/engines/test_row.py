"""The row engine, on both sides of every width at which its launch plan changes."""

from functools import partial

import pytest
import torch

from specs.fp8 import persistent_calls
from specs.norm import plain_norm, row_calls, specialized_calls
from support.call import DTYPES, Maker, assert_same_bits, launches
from support.cases import each_dtype
from support.gradients import backward, cotangents_for, native_operands
from support.oracle import verify
from support.variants import CPU_WIDTHS, plan_boundaries, row_plan, row_tile


@each_dtype
def test_both_sides_of_every_row_plan(device, dtype, share):
    step = 16 // dtype.itemsize
    aligned = plan_boundaries(lambda w: row_plan(w, dtype), range(step, 16500, step))
    assert {row_plan(width, dtype)[1] for width in aligned} == {0, 2, 3, 4}
    # Odd widths stand for every input that cannot be vectorized. Beyond width 8192, such a row is
    # kept in shared memory.
    odd = plan_boundaries(lambda w: row_plan(w, dtype), range(1, 25000, 2))
    widths = [*aligned, *odd, 40001, 2**16 + 1] if device == "cuda" else CPU_WIDTHS
    for width in share(widths):
        threads, vectors, *_ = row_plan(width, dtype)
        assert vectors == 0 or threads * vectors * step >= width
        make = Maker(device, dtype)
        for call in (*row_calls(make, width, rows=2), *specialized_calls(make, width, rows=2)):
            with launches() as ran:
                verify(call)
            # Wider rows do not fit in every card's shared memory.
            if device == "cuda" and width < 24000:
                assert next(iter(ran)).endswith(row_tile(width, dtype))


@each_dtype
@pytest.mark.parametrize("width", [40, 1152, 2048, 3072])
def test_the_specialized_kernels_give_the_bits_of_the_general_ones(cuda, dtype, width):
    make = Maker(cuda, dtype)
    for call in specialized_calls(make, width, rows=70):
        if call.op == "rmsnorm":
            general = plain_norm(call.first, None, None, "rms", call.tensors["weight"], eps=1e-6)
        else:
            general = call.replace(weight=torch.ones(width, dtype=dtype, device=cuda))
        with launches() as specialized:
            results = call.function()
        with launches() as generally:
            assert_same_bits(results, general.function())
        assert "/specialized/" in next(iter(specialized)) and "/specialized/" not in next(
            iter(generally)
        )

        names, cotangents = native_operands(call), cotangents_for(call)
        with launches() as ran:
            trained = backward(call, names, cotangents)[names[0]]
            assert_same_bits(trained, backward(call, names[:1], cotangents)[names[0]])
        assert {name.split("/")[2] for name in ran} >= {"specialized", "frozen"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_persistent_kernels_give_the_bits_of_the_others(cuda, dtype):
    for call in persistent_calls(Maker(cuda, dtype)):
        with launches() as ran:
            results = call.function()
        assert "/persistent/" in next(iter(ran))
        for rows in (slice(300), slice(-300, None)):
            alone = call.replace(x=call.first[:, rows]).function()
            assert_same_bits([result[:, rows] for result in results], alone)


def test_both_sides_of_every_plan_for_strided_columns(device):
    make = Maker(device)
    plans = partial(row_plan, dtype=make(1).dtype, dense=False)
    for width in plan_boundaries(plans, range(2, 2200)) if device == "cuda" else [2, 513, 6145]:
        call = plain_norm(make(2, 3, width), make(2, 1, 2 * width)[..., ::2], make(width))
        with launches() as ran:
            verify(call)
        assert device == "cpu" or next(iter(ran)).endswith("/strided")


def test_the_row_plan_holds_every_model_width_in_registers():
    for width in (1152, 1280, 1536, 1920, 2048, 2432, 3072, 3584, 3840, 4096, 5120, 6144):
        for dtype in DTYPES:
            threads, vectors, *_ = row_plan(width, dtype)
            assert (
                width * dtype.itemsize <= threads * vectors * 16 <= 4 / 3 * width * dtype.itemsize
            )
