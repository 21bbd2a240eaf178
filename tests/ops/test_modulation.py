"""Broadcast forms, tables, the index, and `out` for either result."""

import itertools

import pytest
import torch

from specs.norm import (
    gated_norm,
    plain_norm,
)
from specs.residual import gate_add
from support.call import DTYPES, Maker, assert_same_bits, launches
from support.oracle import verify

B, S, F, D = 3, 6, 2, 264
FORMS = [
    (1,),
    (D,),
    (1, D),
    (B, D),
    (1, 1, D),
    (B, 1, D),
    (1, S, D),
    (B, S, D),
    (B, S, 1),
    (B, F, 1, D),
    (1, F, 1, D),
]


def three_ops(make, gate, scale, shift, index=None, tables=(None, None, None)):
    gate_table, scale_table, shift_table = tables
    x, residual = make(B, S, D), make(B, S, D)
    norm = {"scale_table": scale_table, "shift_table": shift_table, "index": index}
    yield plain_norm(x, scale, shift, **norm)
    yield gated_norm(residual, x, gate, scale, shift, gate_table=gate_table, **norm)
    yield gate_add(residual, x, gate, gate_table=gate_table, index=index)


@pytest.mark.parametrize("operand", ["gate", "scale", "shift", "gate_table", "scale_table"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_form_in_one_launch(device, operand, dtype):
    make = Maker(device)
    for form, norm_type in itertools.product(FORMS, ("layer", "rms")):
        call = gated_norm(make(B, S, D), make(B, S, D), *make(B, 3, D).chunk(3, 1), norm_type)
        with launches() as ran:
            verify(call.replace(**{operand: make(*form, dtype=dtype)}))
        assert ran.total() == 1


def test_rms_ignores_bias(device):
    make = Maker(device)
    call = plain_norm(make(B, S, D), norm_type="rms")
    assert_same_bits(call.replace(bias=make(D)).function(), call.function())


def test_a_table_equals_the_sum_that_wan_builds(device):
    make = Maker(device)
    projection, table = make(B, S, 6, D), make.fp32(1, 6, D)
    summed = (table + projection.float()).unbind(2)[:3]
    for call in three_ops(make, *projection.unbind(2)[:3], tables=table.chunk(6, 1)[:3]):
        built = {
            name: value
            for name, value in zip(("gate", "scale", "shift"), summed, strict=True)
            if name in call.arguments
        }
        built |= {f"{name}_table": None for name in built}
        assert_same_bits(verify(call), call.replace(**built).function())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_an_index_equals_the_rows_that_qwen_image_builds(device, dtype):
    make = Maker(device)
    index = make.integers(2, B, S, dtype=dtype)
    # The model stacks the two choices along the batch.
    choices = make(2 * B, 3 * D).unflatten(0, (2, B)).transpose(0, 1).chunk(3, -1)
    for call in three_ops(make, *choices, index=index):
        built = {
            name: torch.where(index[..., None] == 0, rows[:, :1], rows[:, 1:])
            for name, rows in call.tensors.items()
            if name in ("gate", "scale", "shift")
        }
        assert_same_bits(verify(call), call.replace(**built, index=None).function())


@pytest.mark.parametrize("bad", [-1, 2, 2**31, 2**32, -(2**63)])
@pytest.mark.parametrize("entry", ["function", "reference"])
def test_an_index_out_of_range_makes_its_row_nan(device, bad, entry):
    make = Maker(device)
    index = make.integers(2, B, S, dtype=torch.int64)
    index[1, 4] = bad
    calls = list(three_ops(make, *make(3, 2, D), index=index))
    for call in [*calls, calls[1].replace(gate=None), calls[1].replace(scale=None, shift=None)]:
        for result in getattr(call, entry)():
            assert result[1, 4].isnan().all() and result.isnan().sum() == D


def test_an_index_with_nothing_to_pick_reads_nothing(device):
    make = Maker(device)
    for call in three_ops(make, *make(3, 0, D), index=make.integers(1, B, S)):
        assert all(result.isnan().all() for result in call.function())


@pytest.mark.parametrize("given", [0, 1])
def test_out_for_either_result(device, given):
    make = Maker(device)
    call = gated_norm(make.fp32(B, S, D), make(B, S, D), make(D))
    out = [None, None]
    out[given] = call.tensors[["x", "residual"][given]]
    expected = verify(call)
    results = call.function(out)
    assert results[given] is out[given]
    assert_same_bits(results, expected)
