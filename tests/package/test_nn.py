"""ditfuse.nn and ditfuse.compat.sglang."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ditfuse
from ditfuse import _C
from ditfuse.compat import sglang
from support.call import Call, Maker, assert_same_bits, launches
from support.oracle import verify
from support.variants import row_tile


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


class LowRank(nn.Module):
    """Wraps a convolution as LoRA does: `weight` is the base weight alone."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias
        self.delta = nn.Parameter(torch.randn_like(base.weight))

    def forward(self, x):
        return self.base(x) + F.conv3d(x, self.delta, stride=self.base.stride)


@pytest.mark.parametrize("shape", [(5, 24), (2, 3, 5, 4, 7)], ids=["rows", "video"])
def test_patch_embed_follows_its_live_weight(device, shape):
    module = ditfuse.nn.PatchEmbed(3, 8, (2, 2, 2), device=device)
    x = torch.randn(shape, device=device)

    def check(weight, factor=1):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            got = module(x) / factor
        verify(Call("patch_embed", x=x, weight=weight, bias=module.proj.bias))
        expected = ditfuse.patch_embed(x.double(), weight.double(), module.proj.bias.double())
        torch.testing.assert_close(got, expected.float())
        assert got.is_contiguous()

    check(module.proj.weight)
    for assign in (False, True):
        state = {name: torch.randn_like(value) for name, value in module.state_dict().items()}
        module.load_state_dict(copy.deepcopy(state), assign=assign)
        check(state["proj.weight"])
    module.proj.weight.data.mul_(2)
    check(state["proj.weight"] * 2)
    hook = module.proj.register_forward_hook(lambda module, inputs, output: output * 4)
    check(module.proj.weight, factor=4)
    hook.remove()
    module.proj = LowRank(module.proj)
    check(module.proj.weight + module.proj.delta)


def test_patch_embed_loads_a_bare_convolution_and_compiles(device, compiler):
    convolution = nn.Conv2d(3, 8, 2, 2, device=device)
    model = nn.Sequential(ditfuse.nn.PatchEmbed(3, 8, 2, device=device))
    model.load_state_dict(nn.Sequential(convolution).state_dict())
    assert list(model.state_dict()) == ["0.proj.weight", "0.proj.bias"]
    x = torch.randn(2, 3, 5, 6, device=device)
    call = Call("patch_embed", x=x, weight=convolution.weight, bias=convolution.bias)
    verify(call, lambda: (compiler(model, backend="aot_eager")(x),))


def test_patch_embed_respects_a_convolution_of_another_stride(device):
    module = ditfuse.nn.PatchEmbed(3, 8, 2)
    module.proj = nn.Conv2d(3, 8, 2, stride=1, device=device)
    x = torch.randn(1, 3, 6, 6, device=device)
    torch.testing.assert_close(module(x), module.proj(x).flatten(2).mT)


def test_sglang_rmsnorm_writes_in_place_and_returns_nothing(device):
    x, weight = Maker(device)(3, 64), Maker(device)(64)
    expected, out = verify(Call("rmsnorm", input=x, weight=weight)), torch.empty_like(x)
    assert sglang.rmsnorm(x, weight, out) is None
    assert sglang.rmsnorm(x, weight) is None
    assert_same_bits((x, out), expected * 2)


def test_sglang_timestep_embedding_stays_float32(device):
    t = torch.arange(3, device=device)
    verify(
        Call("timestep_embedding", t=t, dim=8),
        lambda: (sglang.timestep_embedding(t, 8, dtype=torch.float16),),
    )


def test_sglang_predicate_is_narrower_than_the_op(device):
    make = Maker(device)
    x = make(2, 3, 8)
    for gate in (make(1, 1, 8), make(2, 3, 8)):
        assert sglang.can_use_residual_gate_add_cuda(x, x, gate) == (device == "cuda")
    for gate in (make(2, 1, 8), make.fp32(1, 1, 8), make(1, 1, 16)[..., ::2]):
        assert not sglang.can_use_residual_gate_add_cuda(x, x, gate)
        assert_same_bits(sglang.residual_gate_add_cuda(x, x, gate), (x + x * gate).to(x.dtype))


def test_sglang_patch_embed_needs_no_copy(device):
    module = sglang.Glm4vVisionPatchEmbed(2, 2, 3, 8).to(device)
    module.copy_conv3d_weight_to_linear()
    nn.init.normal_(module.proj.weight)
    x = torch.randn(5, 24, device=device)
    call = Call("patch_embed", x=x, weight=module.proj.weight, bias=module.proj.bias)
    verify(call, lambda: (module(x),))


def test_sglang_class_names_describe_the_kernel_that_runs(device):
    for width in (8, 100, 256, 264, 768, 1024, 3072, 16392):
        with launches() as ran:
            ditfuse.rmsnorm(Maker(device)(2, width))
        packs = _C.plan_row(width, 2).packs
        wide = "RMSNormHalfKernel" if packs in (2, 4) else "RMSNormKernel"
        narrow = packs and width <= 256
        assert sglang._rmsnorm_kernel_class(width) == ("RMSNormWarpKernel" if narrow else wide)
        assert device == "cpu" or next(iter(ran)).endswith(row_tile(width, torch.bfloat16))
    assert not sglang._is_supported_rmsnorm_hidden_size(0)
