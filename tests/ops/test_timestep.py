"""The timestep embedding at large timesteps and with unusual dtypes."""

import math

import pytest
import torch

import ditfuse
from support.call import Call, assert_same_bits
from support.oracle import verify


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
