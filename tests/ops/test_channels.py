"""Inputs that have broken GroupNorm and its neighbours in other libraries."""

import math

import pytest
import torch
import torch.nn.functional as F

import ditfuse
from specs.channels import channels_last, group_norm, is_channels_last
from support.call import Call, Maker, assert_same_bits, launches
from support.cases import each_dtype
from support.gradients import backward, cotangents_for, verify_gradients
from support.oracle import verify
from support.variants import moves_elements

each_layout = pytest.mark.parametrize("lay_out", [torch.Tensor.contiguous, channels_last])


@each_layout
def test_groups_that_end_inside_a_vector(make, lay_out):
    (y,) = verify(group_norm(lay_out(5 + make.fp32(2, 320, 5, 7)), 32))
    variance, mean = torch.var_mean(y.reshape(2, 32, -1), -1, correction=0)
    assert mean.abs().max() < 1e-5 and (variance - 1).abs().max() < 1e-4


@pytest.mark.parametrize("shape", [(1, 32, 1, 1), (1, 32, 1, 6, 6), (2, 1, 4, 4), (1, 32, 1)])
@each_layout
def test_layouts_that_axes_of_one_make_ambiguous(make, shape, lay_out):
    x = lay_out(make(*shape))
    for call in (group_norm(x, min(shape[1], 8)), Call("channel_rmsnorm", input=x)):
        verify(call)


def test_the_stride_of_a_single_frame_costs_no_speed(make):
    x = make(36 * 32).as_strided((1, 32, 1, 6, 6), (36 * 32, 1, 1, 192, 32))
    for call in (group_norm(x, 8), Call("channel_rmsnorm", input=x)):
        with launches() as ran:
            assert is_channels_last(verify(call)[0])
        assert not any(moves_elements(variant) or "gather" in variant for variant in ran)


@each_layout
def test_the_whole_range_of_float16(device, lay_out):
    signs = torch.tensor([1.0, -1.0], dtype=torch.float16, device=device).repeat(2, 32, 16, 8)
    assert_same_bits(verify(group_norm(lay_out(60000 * signs), 8)), signs)


@each_layout
@pytest.mark.parametrize("positions", [35, 40000])
def test_a_large_mean_an_outlier_and_a_trend(make, lay_out, positions):
    x = make.fp32(1, 16, positions)
    outlier, trend = x.clone(), torch.linspace(0, 8, positions, device=x.device)
    outlier[..., 0] = 1e4
    for hard in (x + 1e4, outlier, x + 1e5 + trend):
        verify(group_norm(lay_out(hard), 4))
    verify(group_norm(lay_out(x), 4, input_bias=1e3 + make.fp32(16)))


@each_layout
@each_dtype
@pytest.mark.parametrize("size", [(41, 57), (11, 13)])
def test_a_constant_group_gives_the_bias(device, lay_out, dtype, size):
    make = Maker(device, dtype)
    x, bias = torch.full((2, 24, *size), 1234.567, dtype=dtype, device=device), make(24)
    (y,) = verify(group_norm(lay_out(x), 3, make(24), bias))
    assert torch.equal(y, bias[:, None, None].expand_as(y))


@each_layout
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_value_spoils_its_own_group_alone(make, lay_out, poison):
    x = make(2, 16, 9, 9)
    x[1, 5, 3, 3] = poison
    spoiled = ditfuse.group_norm(lay_out(x), 4).reshape(2, 4, -1).isnan()
    assert spoiled[1, 1].all() and spoiled.sum() == 4 * 81


@each_layout
@pytest.mark.parametrize("size", [(40, 56), (5, 7)])
def test_a_sample_has_the_same_bits_in_any_batch(make, lay_out, size):
    x = lay_out(make.fp32(7, 64, *size))
    whole = ditfuse.group_norm(x, 32, silu=True)
    for part in (slice(0, 1), slice(3, 4), slice(2, 7)):
        assert_same_bits(ditfuse.group_norm(x[part], 32, silu=True), whole[part])


@each_layout
@pytest.mark.parametrize("silu", [False, True])
def test_gradients_of_a_batch(make, lay_out, silu):
    verify_gradients(group_norm(lay_out(make(16, 64, 32, 32)), 16, make(64), make(64), silu=silu))


@pytest.mark.parametrize(
    ("group_size", "positions", "is_whole"),
    [(3, 255, True), (3, 256, False), (256, 24, True), (256, 25, False), (257, 2, False)],
)
def test_the_cpu_takes_small_planes_a_group_at_a_time(group_size, positions, is_whole):
    make, channels = Maker("cpu"), 2 * group_size
    x, (weight, bias) = make(3, channels, positions), make.fp32(2, 3, channels)
    call = group_norm(x, 2, weight, bias, silu=True, input_bias=make(2 * channels)[::2])
    with launches() as ran:
        expected = verify(call)
    assert any(name.endswith("/whole_groups") for name in ran) == is_whole, ran
    # The result is the same with gaps between the planes, and in place.
    spaced = F.pad(x, (0, 3))
    inside = spaced[..., :positions]
    assert_same_bits(call.replace(input=inside).function([inside]), expected)
    assert not spaced[..., positions:].any()


def test_results_go_straight_into_a_padded_input(make):
    x = channels_last(make(2, 16, 3, 4, 5))
    for call in (group_norm(x, 4), Call("channel_rmsnorm", input=x)):
        padded = channels_last(torch.zeros(2, 16, 5, 6, 7, dtype=x.dtype, device=x.device))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
            call.function([padded[:, :, 2:, 1:-1, 1:-1]])
        assert "aten::copy_" not in {event.name for event in trace.events()}
        assert_same_bits(padded, F.pad(verify(call)[0], (1, 1, 1, 1, 2, 0)))


def test_upsampling_is_pytorch_s(make):
    x = make(2, 8, 3, 4, 5)
    expected = F.interpolate(x, scale_factor=(2, 3, 4), mode="nearest-exact")
    assert_same_bits(ditfuse.upsample_nearest(x, 3, 4, frames=2), expected)


@pytest.mark.parametrize("silu", [False, True])
def test_the_module_loads_pytorch_s_state(device, silu):
    theirs = torch.nn.GroupNorm(4, 24, 1e-2, device=device)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = ditfuse.nn.GroupNorm(4, 24, 1e-2, device=device, silu=silu)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 24, 5, 5, device=device)
    verify(group_norm(x, 4, theirs.weight, theirs.bias, eps=1e-2, silu=silu), lambda: (ours(x),))


@each_layout
def test_scratch_is_a_small_share_of_a_large_input(cuda, lay_out):
    make = Maker(cuda)
    call = group_norm(lay_out(make(1, 512, 512, 256)), 32, make(512))
    cotangents = [lay_out(c) for c in cotangents_for(call)]
    for run in (call.function, lambda: backward(call, ["input", "weight"], cotangents)):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        assert torch.cuda.max_memory_allocated() - before <= 1.05 * call.first.nbytes


@each_layout
def test_more_than_2_to_the_31_elements(cuda, large_memory, lay_out):
    x = lay_out(torch.randn(9, 256, 1024, 1024, dtype=torch.float16, device=cuda))
    small = x[:, :, :512, :512]
    for function, given in (
        (lambda t: ditfuse.group_norm(t, 32, silu=True), x),
        (ditfuse.channel_rmsnorm, x),
        (lambda t: ditfuse.bias_residual_add(t, None, t), x),
        (ditfuse.upsample_nearest, small),
    ):
        assert torch.equal(function(given)[-1:], function(given[-1:]))
