"""The row engine, on both sides of every width at which its launch plan changes."""

from functools import partial
from operator import attrgetter

import pytest
import torch

from specs import fp8, norm
from specs.norm import plain_norm, row_calls, specialized_calls, weighted_calls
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
            general = call.replace(weight=torch.ones(width, device=cuda))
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
@pytest.mark.parametrize("width", [40, 1152, 2048, 3840, 5120])
def test_the_weighted_kernels_give_the_bits_of_the_general_ones(cuda, dtype, width):
    calls = list(weighted_calls(Maker(cuda, dtype), width, rows=70))
    for call in (*calls, *map(fp8.as_fp8, calls)):
        with launches() as specialized:
            results = call.function()
        with launches() as generally:
            assert_same_bits(
                results, call.replace(weight=call.tensors["weight"].float()).function()
            )
        assert "/weighted/" in next(iter(specialized)) and "/weighted/" not in next(iter(generally))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["paired", "persistent"])
def test_the_kernels_for_many_rows_give_the_bits_of_the_others(cuda, dtype, kind):
    make, calls_of = Maker(cuda, dtype), attrgetter(f"{kind}_calls")
    for call in (*calls_of(norm)(make), *calls_of(fp8)(make)):
        with launches() as ran:
            results = call.function()
        assert f"/{kind}/" in next(iter(ran))
        for rows in (slice(300), slice(-300, None)):
            with launches() as ran:
                alone = call.replace(**{next(iter(call.tensors)): call.first[:, rows]}).function()
            assert f"/{kind}/" not in next(iter(ran))
            assert_same_bits([result[:, rows] for result in results], alone)


def test_blocks_that_take_short_runs_of_rows_give_the_same_bits_in_place(cuda):
    make = Maker(cuda)
    x, modulation = make(3, 12001, 1160)[..., 8:], make.fp32(3, 2, 1152).chunk(2, 1)
    expected = [plain_norm(part, *modulation).function()[0] for part in x.split(1000, 1)]
    with launches() as ran:
        plain_norm(x, *modulation).function([x])
    assert "/persistent/" in next(iter(ran))
    assert_same_bits(x, torch.cat(expected, 1))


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
