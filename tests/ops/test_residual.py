"""The gated residual rounds and promotes exactly as eager PyTorch does."""

import pytest
import torch

import ditfuse
from specs.norm import gated_norm
from specs.residual import gate_add
from support.call import DTYPES, assert_same_bits
from support.hard import BF16, calls_on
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


def test_transposed_residual(make):
    residual, update, gate = make(1, 2240, 7).mT, make(1, 7, 2240), make(1, 1, 2240)
    assert residual.stride() == (15680, 1, 7)
    assert_same_bits(ditfuse.residual_gate_add(residual, update, gate), residual + update * gate)
    for call in calls_on(residual, make):
        assert_same_bits(verify(call), call.map(torch.Tensor.contiguous).function())
