"""Every compiled kernel, and both sides of every boundary in the launch plans."""

from functools import partial

import pytest

from ditfuse import _C
from support.call import DTYPES, Maker, launches
from support.cases import plain_norm
from support.gradients import RESULTS, verify_gradients
from support.oracle import verify
from support.variants import (
    every_variant,
    map_calls,
    plan_boundaries,
    requesting_calls,
    rope_calls,
    row_calls,
    row_plan,
    row_tile,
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
    assert set(ran) == {name for name in _C.launch_counts() if name.startswith(device)}


def test_requests_for_later_rows_change_no_result(cuda):
    for call in requesting_calls(cuda):
        verify(call)


@each_dtype
def test_both_sides_of_every_row_plan(device, dtype, share):
    step = 16 // dtype.itemsize
    packed = plan_boundaries(lambda w: row_plan(w, dtype), range(step, 16500, step))
    assert {row_plan(width, dtype)[1] for width in packed} == {0, 2, 3, 4}
    # Odd widths stand for every reason to leave the packed kernels; past 8192 the kernel loops.
    odd = plan_boundaries(lambda w: row_plan(w, dtype), range(1, 9000, 2))
    widths = [*packed, *odd, 12287, 12289] if device == "cuda" else CPU_WIDTHS
    for width in share(widths):
        lanes, packs, _ = row_plan(width, dtype)
        assert packs == 0 or lanes * packs * step >= width
        for call in row_calls(Maker(device, dtype), width, rows=2):
            with launches() as ran:
                verify(call)
            if device == "cuda":
                assert next(iter(ran)).endswith(row_tile(width, dtype))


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


@each_dtype
@pytest.mark.parametrize("step", [8, 4, 1])
def test_both_sides_of_every_map_plan(device, dtype, step):
    def plans(width):
        return [(p.segments, p.lanes) for p in (_C.plan_map(width, n) for n in (4, 8, 16))]

    # Every width is an odd multiple of `step`, so it has that alignment and no better.
    widths = plan_boundaries(plans, range(step, 9000, 2 * step))
    for width in widths if device == "cuda" else [step, 512 - step, 512 + step, 1024 + step]:
        for call in map_calls(Maker(device, dtype), width):
            verify(call)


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
            lanes, packs, _ = row_plan(width, dtype)
            assert width * dtype.itemsize <= lanes * packs * 16 <= 4 / 3 * width * dtype.itemsize
