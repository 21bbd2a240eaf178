"""Every compiled kernel, and both sides of every boundary in the launch plans."""

from functools import partial

import pytest
import torch

from ditfuse import _C
from support.call import DTYPES, Maker, assert_same_bits, launches
from support.cases import gate_add, gated_norm, plain_norm, rope
from support.gradients import RESULTS, backward, cotangents_for, native_operands, verify_gradients
from support.oracle import verify
from support.variants import (
    direct_backward_calls,
    direct_calls,
    every_variant,
    map_calls,
    plan_boundaries,
    requesting_calls,
    rope_calls,
    row_calls,
    row_plan,
    row_tile,
    transposed_calls,
    walk_plan,
)

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
SHARES = 5
# The CPU has no plans, only tiles of 512 columns and, for the norms, of 6144.
CPU_WIDTHS = [1, 511, 512, 513, 1024, 1025, 6143, 6144, 6145, 12289]


@pytest.fixture(params=range(SHARES))
def share(request):
    """Deals a long list out among several tests, so that no worker is left with all of it."""
    return lambda items: items[request.param :: SHARES]


def test_every_compiled_variant_runs_and_is_right(device):
    with launches() as ran:
        for call in every_variant(device):
            verify(call)
            if call.op in RESULTS:
                verify_gradients(call)
                verify_gradients(call, names=native_operands(call)[:1])
    assert set(ran) == {name for name in _C.launch_counts() if name.startswith(device)}


def test_requests_for_later_rows_change_no_result(cuda):
    for call in requesting_calls(cuda):
        verify(call)
        if call.op != "qk_norm_rope":
            verify_gradients(call, names=native_operands(call)[:1])


@each_dtype
def test_both_sides_of_every_row_plan(device, dtype, share):
    step = 16 // dtype.itemsize
    packed = plan_boundaries(lambda w: row_plan(w, dtype), range(step, 16500, step))
    assert {row_plan(width, dtype)[1] for width in packed} == {0, 2, 3, 4}
    # Odd widths stand for every reason to leave the packed kernels; past 8192 a row is stashed.
    odd = plan_boundaries(lambda w: row_plan(w, dtype), range(1, 25000, 2))
    widths = [*packed, *odd, 40001, 2**16 + 1] if device == "cuda" else CPU_WIDTHS
    for width in share(widths):
        lanes, packs, *_ = row_plan(width, dtype)
        assert packs == 0 or lanes * packs * step >= width
        make = Maker(device, dtype)
        for call in (*row_calls(make, width, rows=2), *direct_calls(make, width, rows=2)):
            with launches() as ran:
                verify(call)
            # Wider rows do not fit in every card's shared memory.
            if device == "cuda" and width < 24000:
                assert next(iter(ran)).endswith(row_tile(width, dtype))


@each_dtype
@pytest.mark.parametrize("width", [40, 1152, 2048, 3072])
def test_the_direct_programs_give_the_bits_of_the_general_ones(cuda, dtype, width):
    make = Maker(cuda, dtype)
    for call in direct_calls(make, width, rows=70):
        if call.op == "rmsnorm":
            general = plain_norm(call.lead, None, None, "rms", call.tensors["weight"], eps=1e-6)
        else:
            general = call.replace(weight=torch.ones(width, dtype=dtype, device=cuda))
        with launches() as directly:
            results = call.function()
        with launches() as generally:
            assert_same_bits(results, general.function())
        assert "/direct/" in next(iter(directly)) and "/direct/" not in next(iter(generally))

        names, cotangents = native_operands(call), cotangents_for(call)
        with launches() as ran:
            trained = backward(call, names, cotangents)[names[0]]
            assert_same_bits(trained, backward(call, names[:1], cotangents)[names[0]])
        assert {name.split("/")[2] for name in ran} >= {"direct", "frozen"}


def test_both_sides_of_every_plan_for_strided_columns(device):
    make = Maker(device)
    plans = partial(row_plan, dtype=make(1).dtype, dense=False)
    for width in plan_boundaries(plans, range(2, 2200)) if device == "cuda" else [2, 513, 6145]:
        call = plain_norm(make(2, 3, width), make(2, 1, 2 * width)[..., ::2], make(width))
        with launches() as ran:
            verify(call)
        assert device == "cpu" or next(iter(ran)).endswith("/strided")


@each_dtype
def test_both_sides_of_every_backward_plan(device, dtype, share):
    step = 16 // dtype.itemsize
    plans = partial(walk_plan, dtype=dtype)
    packed = plan_boundaries(plans, range(step, 1600 * step, step))
    assert {plans(width)[1] for width in packed} == {0, 2, 3}
    odd = plan_boundaries(plans, range(1, 2200, 2))
    widths = [*packed, *odd, 2047, 2049] if device == "cuda" else CPU_WIDTHS
    for width in share(widths):
        make = Maker(device, dtype)
        plain, gated = list(row_calls(make, width, rows=5))[1::2]
        for call in (plain, gated, next(map_calls(make, width, rows=5))):
            verify_gradients(call)
            verify_gradients(call, names=native_operands(call)[:1])
        for call in direct_backward_calls(make, width, rows=5):
            verify_gradients(call)


@pytest.mark.parametrize("width", [8, 256, 768, 1536, 2304, 3072, 3840])
@pytest.mark.parametrize("rows", [8, 20, 61, 64, 72, 1100])
def test_teams_that_share_a_block_count_every_row_once(make, width, rows):
    """Whether they add their sums up depends on how the rows divide among them."""
    _, plain, gated, *_ = direct_calls(make, width, rows)
    index = make.integers(2, 2, rows)
    indexed = plain_norm(plain.lead, make(2, 2, width), make(2, 2, 1), index=index)
    for call in (plain, gated, indexed):
        cotangents = [torch.ones_like(result) for result in call.function()]
        wide = call.replace(shift=call.tensors["shift"].float())
        counts = backward(wide, native_operands(wide), cotangents)["shift"]
        assert counts.sum() == 2 * rows * width
        verify_gradients(call)


@pytest.mark.parametrize("heads", [4, 12, 24, 40])
@pytest.mark.parametrize("across_heads", [False, True])
def test_rotary_teams_that_share_a_block(make, heads, across_heads):
    q, span = make(1, 250, heads, 128), 128 * (heads if across_heads else 1)
    tables = make.fp32(250, 128), make.fp32(250, 128)
    call = rope(q, None, make(span), None, *tables, norm_type="layer", q_bias=make(span))
    verify_gradients(call)
    verify_gradients(call, names=["q"])


def test_the_direct_backward_with_awkward_gradients_and_several_passes(make):
    # Frames of different lengths cannot share a pass.
    x, frames = make(2, 12, 64), [make(2, count, 1, 64) for count in (4, 3, 2)]
    for call in (*direct_backward_calls(make, 64, rows=12), gated_norm(x, -x, *frames)):
        first, *others = cotangents_for(call)
        for cotangents in (
            [c.mT.contiguous().mT for c in (first, *others)],
            [c[:1, :1].expand(c.shape) for c in (first, *others)],
            [first, *(None for _ in others)],
        ):
            with launches() as ran:
                verify_gradients(call, cotangents, through=backward)
            assert make.device == "cpu" or any("_backward/direct" in name for name in ran), ran


@each_dtype
@pytest.mark.parametrize("step", [8, 4, 1])
def test_both_sides_of_every_map_plan(device, dtype, step):
    def plans(width):
        return [(p.segments, p.lanes) for p in (_C.plan_map(width, n) for n in (4, 8, 12))]

    # Every width is an odd multiple of `step`, so it has that alignment and no better.
    widths = plan_boundaries(plans, range(step, 9000, 2 * step))
    for width in widths if device == "cuda" else [step, 512 - step, 512 + step, 1024 + step]:
        for call in map_calls(Maker(device, dtype), width):
            verify(call)


@each_dtype
@pytest.mark.parametrize("rows", [2, 15, 16, 17, 100])
def test_a_transposed_input_of_the_gated_residual(device, dtype, rows):
    for width in (8, 24, 32, 40, 64, 72, 2240, 66):
        for call in transposed_calls(Maker(device, dtype), width, rows):
            with launches() as ran:
                (result,) = verify(call)
            read_in_place = device == "cuda" and width != 66
            assert ran.total() == (1 if read_in_place else 2), ran
            dense = next(t for t in call.tensors.values() if t.is_contiguous())
            assert_same_bits(call.function(out=[dense]), [result])


def test_a_transposed_input_that_is_misaligned_or_overwritten(make):
    buffer, update, gate = make(2, 73, 41), make(2, 37, 72), make(72)
    call = gate_add(buffer[:, 1:, 3:-1].mT, update, gate)
    (expected,) = verify(call)
    before = buffer.clone()
    for out in (call.lead, buffer.view(-1)[: update.numel()].view(update.shape)):
        buffer.copy_(before)
        assert_same_bits(call.function(out=[out]), [expected])


@each_dtype
def test_both_sides_of_every_rope_plan(device, dtype, share):
    make = Maker(device, dtype)
    sizes = (2, 4, 6, 8, 16, 24, 32, 40, 64, 66, 72, 128, 130, 136, 256, 258, 264, 514, 1026)
    # One block holds 256 heads of 128 16-bit values: half as many of float32, and half in backward.
    head_counts = (1, 3, 4, 5, 8, 9, 17, 64, 65, 128, 129, 256, 257)
    if device == "cpu":
        sizes, head_counts = (2, 6, 72, 514, 1026), (1, 9)
    shapes = [*((size, 5) for size in sizes), *((128, heads) for heads in head_counts)]
    for size, heads in share(shapes):
        for call in rope_calls(make, size, heads):
            verify(call)
            verify_gradients(call)


def test_the_row_plan_holds_every_model_width_in_registers():
    for width in (1152, 1280, 1536, 1920, 2048, 2432, 3072, 3584, 3840, 4096, 5120, 6144):
        for dtype in DTYPES:
            lanes, packs, *_ = row_plan(width, dtype)
            assert width * dtype.itemsize <= lanes * packs * 16 <= 4 / 3 * width * dtype.itemsize
