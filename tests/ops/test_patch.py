"""The patch embedding module, which must follow whatever happens to its convolution."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ditfuse
from support.call import Call
from support.oracle import verify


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
