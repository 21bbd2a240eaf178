"""Values and dtypes that have broken other kernel libraries."""

import math

import pytest
import torch

import ditfuse
from support.call import DTYPES, Call, assert_same_bits
from support.cases import gate_add, gated_norm, plain_norm
from support.hard import BF16, alt, norms_of
from support.oracle import verify


def test_rounding_order(device):
    residual = torch.full((1, 1, 64), -1.015625, dtype=BF16, device=device)
    factor = torch.full_like(residual, 1.0078125)
    assert (verify(gate_add(residual, factor, factor))[0] == 0).all()
    assert (verify(gated_norm(residual, factor, factor))[1] == 2**-14).all()


@pytest.mark.parametrize("gate_shape", [(), (1,), (64,)])
@pytest.mark.parametrize("residual_dtype", DTYPES, ids=str)
def test_gate_add_follows_eager_promotion(make, residual_dtype, gate_shape):
    for update_dtype in DTYPES:
        for gate_dtype in DTYPES:
            residual, update = make(9, 64, dtype=residual_dtype), make(9, 64, dtype=update_dtype)
            verify(gate_add(residual, update, make(*gate_shape, dtype=gate_dtype)))


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_every_16_bit_value_and_every_tie(device, dtype):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    for gate in (1.0, 1.5, 0.001, 1000.0):
        gate = torch.tensor([gate], device=device)
        for part in (values, values[1:], values[::3]):
            result = ditfuse.residual_gate_add(part.flip(0), part, gate)
            assert_same_bits(result, (part.flip(0) + part * gate).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_mixed_dtypes(device, dtype):
    x, weight = alt(2, device, 3), torch.full((64,), 1.5, dtype=dtype, device=device)
    for call in (Call("rmsnorm", input=x, weight=weight), plain_norm(x, weight=weight)):
        assert_same_bits(verify(call), alt(1.5, device, 3))


def test_timestep_precision(device):
    t = torch.tensor([999, 998.39, 100000], device=device)
    sines = verify(Call("timestep_embedding", t=t, dim=256))[0][:, 0].tolist()
    assert sines[:2] == pytest.approx([-0.02646, -0.59434], abs=1e-5)
    assert sines[2] == pytest.approx(0.0357488, abs=1e-7)
    # Neither fits a float32.
    for t in (torch.tensor([2**24 + 1]), torch.tensor([1e7 + 0.25], dtype=torch.float64)):
        sine = ditfuse.timestep_embedding(t.to(device), 2)[0, 0].item()
        assert sine == pytest.approx(math.sin(t.item()), abs=3e-7)


@pytest.mark.parametrize(
    "dtype", [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn], ids=str
)
def test_timesteps_of_rare_dtypes(device, dtype):
    t = torch.tensor([0, 3, 240], device=device)
    assert_same_bits(ditfuse.timestep_embedding(t.to(dtype), 9), ditfuse.timestep_embedding(t, 9))


def test_float16_range(device):
    for call in norms_of(alt(60000, device, 3, dtype=torch.float16)):
        assert_same_bits(verify(call)[0].view(3, 64), alt(1, device, 3, dtype=torch.float16))
    for call in norms_of(torch.zeros(3, 64, dtype=torch.float16, device=device), eps=1e-12):
        assert not verify(call)[0].any()


@pytest.mark.parametrize("width", [64, 66, 3072, 20000])
def test_cancellation(device, width):
    x = 10000 + alt(1, device, 3, width=width, dtype=torch.float32)
    for call in norms_of(x):
        if call.arguments.get("norm_type") == "layer":
            torch.testing.assert_close(verify(call)[0].view(x.shape), x - 10000, rtol=0, atol=1e-5)


@pytest.mark.parametrize("width", [72, 1536, 2432, 1001])
def test_a_constant_row_centres_to_zero(device, width):
    x = torch.tensor([3.0, 0.7, 1000.0], dtype=BF16, device=device)[:, None].repeat(1, width)
    assert not verify(plain_norm(x))[0].any()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_value_spoils_its_own_row_only(make, bad):
    x = make(5, 64)
    clean = [call.function()[0] for call in norms_of(x)]
    x[2, 7] = bad
    for call, expected in zip(norms_of(x), clean, strict=True):
        y = call.function()[0]
        assert y.view(5, 64)[2, 7].isnan()
        assert_same_bits(y[[0, 1, 3, 4]], expected[[0, 1, 3, 4]])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_activations_over_their_whole_range(device, dtype):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(BF16).to(dtype)
    x = torch.cat([x[x.abs() < 6e4], torch.linspace(-20, 20, 100001, device=device).to(dtype)])
    ones = torch.ones_like(x)
    nan = torch.full((8,), math.nan, dtype=dtype, device=device)
    for call in (
        Call("gelu", x=x),
        Call("gelu", x=x, approximate="tanh"),
        Call("silu_mul", a=x, b=ones),
    ):
        verify(call)
        assert call.map(lambda t: nan).function()[0].isnan().all()
        assert (call.map(lambda t: nan.nan_to_num(math.inf)).function()[0] == math.inf).all()
