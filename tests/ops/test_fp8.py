"""Quantising: rounding, range, values that are not finite, and joined rows."""

import math

import pytest
import torch

from ditfuse import fp8
from specs.fp8 import FP8, LARGEST, TINY, activation_calls, norm_calls, quantize_in_float64
from support.call import Call, Maker, assert_same_bits, launches
from support.cases import each_dtype
from support.oracle import verify
from support.variants import CPU_WIDTHS, plan_boundaries, row_plan


def quantized(x, **options):
    return verify(Call("fp8_quantize", x=x, **options))


def restored(data, scale):
    return data.double() * scale.double()


@each_dtype
def test_a_tie_rounds_to_even(device, dtype):
    codes = torch.arange(127, dtype=torch.uint8)  # from 0 to 448, subnormals included
    values = codes.view(FP8).float()
    halfway = (values[:-1] + values[1:]) / 2
    row = torch.cat([values, halfway, -halfway]).to(device, dtype)
    data, scale = quantized(row)
    even = codes[:-1] + codes[:-1] % 2
    assert scale.item() == 1
    assert torch.equal(data.view(torch.uint8).cpu(), torch.cat([codes, even, even + 128]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("largest", [448.0, 3.0, 0.001, 60000.0, 7e-7])
def test_every_16_bit_value_gets_the_bits_of_a_division(device, dtype, largest):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    row = every[every.abs() <= largest].to(device)
    quantized(row[: len(row) // 8 * 8])
    quantized(row[1:])


@each_dtype
@pytest.mark.parametrize("width", [64, 65])
def test_a_row_of_zeros_gives_zeros_and_a_scale(device, dtype, width):
    x = Maker(device, dtype)(4, width)
    x[2] = 0
    data, scale = quantized(x)
    assert not data[2].float().any() and scale[2].item() == TINY


def test_each_row_keeps_its_own_range(device):
    x = torch.ones(4, 64, dtype=torch.bfloat16, device=device)
    x[0, 5], x[1], x[2] = 1000, 1e6, torch.finfo(x.dtype).max
    x[3] = torch.linspace(-1, 1, 64)
    errors = (restored(*quantized(x)) - x).norm(dim=-1) / x.double().norm(dim=-1)
    assert (errors < 0.05).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_tiny_rows_get_the_bits_of_a_division(device, dtype):
    """The remainder of a Newton step would underflow on these."""
    x = torch.randn(1000, 2048) * torch.randint(-130, -40, (1000, 1)).float().exp2()
    x = x.to(device, dtype)
    assert_same_bits(fp8.quantize(x), quantize_in_float64(x))


def test_the_smallest_values_stay_finite(device):
    x = torch.tensor([[2.0**-149, 0], [2.0**-126, -(2.0**-130)], [2.0**-118, 2.0**-120]])
    data, scale = fp8.quantize(x.to(device))
    assert_same_bits((data, scale), quantize_in_float64(x.to(device)))
    assert data.float().isfinite().all()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("width", [8, 65, 3072, 20000])
def test_a_value_that_is_not_finite_spoils_its_row_alone(make, value, width):
    calls = [*activation_calls(make, width), *activation_calls(make, width, seam=8)]
    for call in (*calls, *norm_calls(make, width)):
        is_activated = call.op in ("fp8_gelu", "fp8_silu_mul") and "prefix" not in call.tensors
        if is_activated and value == -math.inf:
            continue  # The activation's limit there is zero.
        call = call.map(torch.clone)
        clean = call.function()[:2]
        call.tensors.get("prefix", call.first)[1, 1, -1] = value
        data, scale = call.function()[:2]
        assert not restored(data, scale)[1, 1].isfinite().any(), call
        data[1, 1], scale[1, 1] = clean[0][1, 1], clean[1][1, 1]
        assert_same_bits((data, scale), clean)


def test_a_result_that_overflows_float16_is_not_finite_either(device):
    big = torch.full((1, 16), 300.0, dtype=torch.float16, device=device)
    assert not restored(*fp8.silu_mul(big, big)).isfinite().any()


def test_min_scale_bounds_only_the_small_rows(device):
    x = torch.tensor([[1.0, -2.0], [LARGEST, 1.0]], device=device)
    data, scale = quantized(x, min_scale=0.5)
    assert data.float().tolist() == [[2, -4], [LARGEST, 1]] and scale.tolist() == [[0.5], [1]]


@each_dtype
@pytest.mark.parametrize(
    ("seam", "width"),
    [(3072, 12288), (8, 8), (4096, 8), (520, 1032), (3, 64), (64, 3), (0, 8), (8, 0), (8, 70000)],
)
def test_a_joined_row_takes_one_launch(device, dtype, seam, width):
    make = Maker(device, dtype)
    for call in activation_calls(make, width):
        # The largest value lies on each side of the seam in some row.
        prefix = make(2, 3, seam) * torch.tensor([0.01, 1, 100]).to(device, dtype)[:, None]
        with launches() as ran:
            call.replace(prefix=prefix).function()
        assert ran.total() == 1
        verify(call.replace(prefix=prefix))


@each_dtype
def test_both_sides_of_every_row_plan(device, dtype, share):
    step = 16 // dtype.itemsize
    aligned = plan_boundaries(lambda w: row_plan(w, dtype), range(step, 16500, step))
    odd = plan_boundaries(lambda w: row_plan(w, dtype), range(1, 25000, 2))
    widths = [*aligned, *odd, 32768, 2**16, 2**16 + 8] if device == "cuda" else CPU_WIDTHS
    for width in share(widths):
        make = Maker(device, dtype)
        for call in (*activation_calls(make, width, rows=1), *norm_calls(make, width, rows=1)):
            verify(call)


@pytest.mark.parametrize("on", ["real", "meta"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"min_scale": -1.0}, "min_scale must be from 0 to 1"),
        (lambda x: {"min_scale": 2.0}, "min_scale must be from 0 to 1"),
        (lambda x: {"min_scale": math.nan}, "min_scale must be from 0 to 1"),
        (lambda x: {"x": x[0, 0]}, "x must have at least one axis"),
        (lambda x: {"x": x.to(FP8)}, "x must be"),
        (lambda x: {"prefix": x.float()}, "prefix must have x's dtype"),
        (lambda x: {"prefix": x[:1]}, r"prefix must have x's shape \[2, 8\] but for the last"),
        (lambda x: {"prefix": x[0]}, r"prefix must have x's shape \[2, 8\] but for the last"),
    ],
)
def test_bad_arguments_are_named(make, on, change, message):
    x = make(2, 8) if on == "real" else make(2, 8).to("meta")
    with launches() as ran, pytest.raises(RuntimeError, match=f"ditfuse.fp8.quantize: {message}"):
        fp8.quantize(**{"x": x} | change(x))
    assert not ran


def test_results_are_named_tuples(make):
    x = make(2, 3, 8)
    y, total = fp8.fused_scale_residual_norm_scale_shift(x, x, 1, None, None, None, None, "rms")
    assert (y.data.dtype, y.data.shape) == (FP8, x.shape)
    assert (y.scale.dtype, y.scale.shape) == (torch.float32, (2, 3, 1))
    assert torch.equal(total, 2 * x)
