"""The modules of ditfuse.nn. PatchEmbed has its tests in ops/test_patch.py."""

import pytest
import torch
from torch import nn

import ditfuse
from support.call import Call
from support.oracle import verify


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("eps", [1e-2, None])
def test_rmsnorm_replaces_torchs(device, affine, eps):
    theirs = nn.RMSNorm(24, eps, affine, device=device)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours = ditfuse.nn.RMSNorm(24, eps, affine, device=device)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(3, 24, device=device) * 1e-3
    torch.testing.assert_close(ours(x), theirs(x))
    with pytest.raises((ValueError, RuntimeError), match="24"):
        ours(x[:, :8])


def test_timesteps_passes_its_settings_on(device):
    module, t = ditfuse.nn.Timesteps(9, True, 1, 1000, 500), torch.rand(3, device=device)
    call = Call(
        "timestep_embedding",
        t=t,
        dim=9,
        flip_sin_to_cos=True,
        downscale_freq_shift=1,
        scale=1000,
        max_period=500,
    )
    verify(call, lambda: (module(t),))
    assert not module.state_dict()
