"""The norms on values that have broken other kernel libraries."""

import math

import pytest
import torch

from specs.norm import (
    gated_norm,
    plain_norm,
)
from specs.rope import rope
from support.call import Call, Maker, assert_same_bits
from support.gradients import (
    verify_gradients,
)
from support.hard import BF16, alt, norms_of
from support.oracle import verify


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_mixed_dtypes(device, dtype):
    x, weight = alt(2, device, 3), torch.full((64,), 1.5, dtype=dtype, device=device)
    for call in (Call("rmsnorm", input=x, weight=weight), plain_norm(x, weight=weight)):
        assert_same_bits(verify(call), alt(1.5, device, 3))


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


@pytest.mark.parametrize("width", [1, 64, 72])
def test_a_constant_gradient_cancels_exactly_in_a_padding_row(device, width):
    """A row of zeros has an inverse deviation near 300, which would magnify any leftover."""
    make = Maker(device)
    x = torch.zeros(16, 1, width, dtype=torch.bfloat16, device=device)
    cotangent = make(16, 1, 1).repeat(1, 1, width)
    calls = {"x": plain_norm(x), "residual": gated_norm(x, x), "q": rope(x, norm_type="layer")}
    for name, call in calls.items():
        if name != "q" or width % 2 == 0:
            cotangents = [cotangent, None][: len(call.function())]
            assert not verify_gradients(call, cotangents, [name])[name].any()
