"""The elementwise engine: every launch plan, and inputs that it reads transposed."""

import pytest

from ditfuse import _C
from specs.residual import gate_add, transposed_calls
from support.call import Maker, assert_same_bits, launches
from support.cases import each_dtype
from support.oracle import verify
from support.variants import elementwise_calls, plan_boundaries


@each_dtype
@pytest.mark.parametrize("step", [8, 4, 1])
def test_both_sides_of_every_elementwise_plan(device, dtype, step):
    def plans(width):
        return [
            (p.segments, p.threads_per_row, p.rows_per_block)
            for p in (_C.plan_elementwise(width, n) for n in (4, 8, 12, 16))
        ]

    # Every width is an odd multiple of `step`, so it has that alignment and no better.
    widths = plan_boundaries(plans, range(step, 9000, 2 * step))
    for width in widths if device == "cuda" else [step, 512 - step, 512 + step, 1024 + step]:
        for call in elementwise_calls(Maker(device, dtype), width):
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
    for out in (call.first, buffer.view(-1)[: update.numel()].view(update.shape)):
        buffer.copy_(before)
        assert_same_bits(call.function(out=[out]), [expected])
