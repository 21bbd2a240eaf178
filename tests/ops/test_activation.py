"""The activations and their derivatives over the whole range of inputs."""

import math

import pytest
import torch

from support.call import DTYPES, Call
from support.gradients import (
    autograd,
)
from support.hard import BF16
from support.oracle import exact, verify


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


def test_activation_derivatives_over_their_whole_range(device):
    x = torch.cat([torch.linspace(-30, 30, 4001), torch.tensor([-3e38, -1e20, 1e20, 3e38])])
    for name, options in (
        ("silu_mul", {}),
        ("gelu_mul", {}),
        ("gelu_mul", {"approximate": "tanh"}),
    ):
        call = Call(name, a=x.to(device), b=torch.ones_like(x, device=device), **options)
        got = autograd(call, ["a"], [call.tensors["b"]])["a"]
        wide = call.map(torch.Tensor.double)
        expected = autograd(wide, ["a"], [wide.tensors["b"]], lambda c: [exact(c)[0].value])["a"]
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=2**-18)
