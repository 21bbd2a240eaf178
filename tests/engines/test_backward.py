"""The backward engine: sorted rows, launch plans, and the sums over rows."""

from functools import partial

import pytest
import torch

from specs.norm import (
    gated_norm,
    indexed_calls,
    plain_norm,
    row_calls,
    specialized_backward_calls,
    specialized_calls,
)
from specs.residual import gate_add
from specs.rope import rope
from support.call import DTYPES, Maker, assert_same_bits, launches
from support.cases import each_dtype
from support.gradients import (
    autograd,
    backward,
    backward_call,
    cotangents_for,
    native_operands,
    verify_gradients,
)
from support.variants import CPU_WIDTHS, backward_plan, elementwise_calls, plan_boundaries


def sorts(ran):
    return sum(count for variant, count in ran.items() if "/sort_keys" in variant)


@pytest.mark.parametrize(
    ("choices", "tokens", "is_sorted"),
    [(2, 500, False), (32, 500, False), (33, 500, True), (500, 10, False), (500, 33, True)],
)
def test_only_many_choices_among_many_tokens_are_sorted(make, choices, tokens, is_sorted):
    for call in indexed_calls(make, 64, choices, tokens):
        with launches() as ran:
            verify_gradients(call)
        assert bool(sorts(ran)) == is_sorted, (ran, call)
        with launches() as ran:
            verify_gradients(call, names=native_operands(call)[:1])
        assert not sorts(ran), (ran, call)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [8, 65, 768, 1536])
def test_sorted_rows_at_every_kind_of_width(device, dtype, width):
    for call in indexed_calls(Maker(device, dtype), width, choices=35, tokens=80):
        with launches() as ran:
            verify_gradients(call)
        assert sorts(ran), (ran, call)


# The last has more choices than the scratch has rows.
@pytest.mark.parametrize("choices", [33, 3200, 40_000])
@pytest.mark.parametrize("spread", ["random", "one each", "first", "last"])
def test_each_choice_gets_its_own_tokens_once(make, choices, spread):
    """The gradients are small integers, whose sums are exact in any order."""
    tokens = max(choices, 5000)
    index = {
        "random": make.integers(choices, tokens),
        "one each": torch.randperm(tokens).to(make.device) % choices,
        "first": make.integers(1, tokens),
        "last": make.integers(1, tokens) + choices - 1,
    }[spread]
    x, rows = torch.ones_like(make(1, tokens, 64)), make.fp32(choices, 64)
    grad = make.integers(8, 1, tokens, 64).to(x.dtype)
    expected = torch.zeros_like(rows, dtype=torch.float64).index_add(0, index, grad[0].double())
    for call, name in (
        (plain_norm(x, None, rows, index=index), "shift"),
        (gate_add(x, x, rows, index=index), "gate"),
    ):
        with launches() as ran:
            got = backward(call, [name], [grad])[name]
        assert sorts(ran) == 1, ran
        assert torch.equal(got.double(), expected)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64], ids=str)
def test_sorted_rows_keep_an_index_out_of_range_to_its_own_token(make, dtype):
    index = make.integers(50, 2, 200, dtype=dtype)[:, ::2]
    x, rows = make(2, 100, 64), make(2, 50, 64)
    call = plain_norm(x, rows, index=index)
    cotangents = cotangents_for(call)
    index[0, 7] = index[1, 99] = 0
    expected = verify_gradients(call, cotangents, through=backward)
    index[0, 7], index[1, 99] = -1, 50
    with launches() as ran:
        got = backward(call, ["x", "scale"], cotangents)
    assert sorts(ran) == 1, ran
    expected["x"][0, 7] = expected["x"][1, 99] = torch.nan
    assert_same_bits(got["x"], expected["x"])
    assert_same_bits(got["scale"][:, 1:], expected["scale"][:, 1:])


# PyTorch sorts few keys within a block, and many with several launches.
@pytest.mark.parametrize("tokens", [300, 20_000])
def test_a_sorted_backward_follows_its_index_in_a_graph(cuda, tokens):
    make = Maker(cuda)
    for call in indexed_calls(make, 64, choices=100, tokens=tokens):
        op, arguments = backward_call(call, cotangents_for(call))
        op(*arguments)
        graph = torch.cuda.CUDAGraph()
        with launches() as ran, torch.cuda.graph(graph):
            results = op(*arguments)
        assert sorts(ran), (ran, call)
        for _ in range(3):
            call.tensors["index"].random_(100)
            graph.replay()
            assert_same_bits(results, op(*arguments))


@each_dtype
def test_both_sides_of_every_backward_plan(device, dtype, share):
    step = 16 // dtype.itemsize
    plans = partial(backward_plan, dtype=dtype)
    aligned = plan_boundaries(plans, range(step, 1600 * step, step))
    assert {plans(width)[1] for width in aligned} == {0, 2, 3}
    odd = plan_boundaries(plans, range(1, 2200, 2))
    widths = [*aligned, *odd, 2047, 2049] if device == "cuda" else CPU_WIDTHS
    for width in share(widths):
        make = Maker(device, dtype)
        plain, gated = list(row_calls(make, width, rows=5))[1::2]
        for call in (plain, gated, next(elementwise_calls(make, width, rows=5))):
            verify_gradients(call)
            verify_gradients(call, names=native_operands(call)[:1])
        for call in specialized_backward_calls(make, width, rows=5):
            verify_gradients(call)


@pytest.mark.parametrize("width", [8, 256, 768, 1536, 2304, 3072, 3840])
@pytest.mark.parametrize("rows", [8, 20, 61, 64, 72, 1100])
def test_thread_groups_that_share_a_block_count_every_row_once(make, width, rows):
    """The row count decides whether the groups combine their partial sums within the block."""
    _, plain, gated, *_ = specialized_calls(make, width, rows)
    index = make.integers(2, 2, rows)
    indexed = plain_norm(plain.first, make(2, 2, width), make(2, 2, 1), index=index)
    for call in (plain, gated, indexed):
        cotangents = [torch.ones_like(result) for result in call.function()]
        wide = call.replace(shift=call.tensors["shift"].float())
        counts = backward(wide, native_operands(wide), cotangents)["shift"]
        assert counts.sum() == 2 * rows * width
        verify_gradients(call)


def test_the_specialized_backward_with_awkward_gradients_and_several_passes(make):
    # Frames of different lengths cannot share a pass.
    x, frames = make(2, 12, 64), [make(2, count, 1, 64) for count in (4, 3, 2)]
    for call in (*specialized_backward_calls(make, 64, rows=12), gated_norm(x, -x, *frames)):
        first, *others = cotangents_for(call)
        for cotangents in (
            [c.mT.contiguous().mT for c in (first, *others)],
            [c[:1, :1].expand(c.shape) for c in (first, *others)],
            [first, *(None for _ in others)],
        ):
            with launches() as ran:
                verify_gradients(call, cotangents, through=backward)
            assert make.device == "cpu" or any("_backward/specialized" in name for name in ran), ran


def test_frozen_parameters_cost_no_sum_and_a_model_s_share_one_pass(device):
    make = Maker(device)
    x, chunks = make(2, 40, 64), make(2, 3, 64).chunk(3, 1)
    call = gated_norm(x, x, *chunks, weight=make(64), bias=make(64), scale_table=make.fp32(64))
    for names, launched in ((["x", "residual"], 2), (native_operands(call), 3)):
        cotangents = cotangents_for(call)
        with launches() as ran:
            autograd(call, names, cotangents)
        assert ran.total() == launched, ran  # forward, backward, and reducing partial sums


@pytest.mark.parametrize("width", [1024, 1023])
def test_more_parameter_rows_than_the_scratch_has(device, width):
    make = Maker(device)
    x = make(2, 2100, width)
    verify_gradients(plain_norm(x, make(1, 2100, width), make.fp32(2, 2100, 1), weight=make(width)))
    verify_gradients(gate_add(x, x, make(2, 1050, 1, width)))


@pytest.mark.parametrize("width", [2**20, 2**20 + 1])
def test_a_row_that_fills_the_scratch_is_summed_in_one_launch(make, width):
    x = make(3, 1, width)
    for call in (gate_add(x, x, make(width)), gate_add(x, x, make(1), gate_table=make(width))):
        with launches() as ran:
            verify_gradients(call)
        assert any("reduce_partials" in name for name in ran) == (width == 2**20)


def test_long_sums_stay_accurate(device):
    make = Maker(device, torch.float32)
    x = make(1, 200_000, 16)
    call = plain_norm(x, make(16), make(16), weight=make(16))
    verify_gradients(call, [1 + make(*x.shape)])
    verify_gradients(rope(x.view(1, -1, 8, 16), None, make(16)))
