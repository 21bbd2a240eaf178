"""The names in ditfuse.compat.sglang behave as SGLang's do."""

import pytest
import torch
from torch import nn

from ditfuse.compat import sglang
from support.call import Call, Maker, assert_same_bits
from support.oracle import verify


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


@pytest.mark.parametrize(
    ("name", "widths"),
    [
        ("RMSNormWarpKernel", (8, 64, 128, 256)),
        ("RMSNormHalfKernel", (512, 2048, 8192, 8704, 16384)),
        ("RMSNormKernel", (1536, 2304)),
    ],
)
def test_sglang_class_names_are_the_ones_sglang_gives(name, widths):
    assert {width: sglang._rmsnorm_kernel_class(width) for width in widths} == dict.fromkeys(
        widths, name
    )


def test_sglang_rmsnorm_computes_every_width_that_it_calls_supported(make):
    for width in (8, 100, 256, 264, 768, 1024, 3072, 16392):
        assert sglang._is_supported_rmsnorm_hidden_size(width)
        x, weight = make(2, width), make(width)
        out = torch.empty_like(x)
        sglang.rmsnorm(x, weight, out)
        assert_same_bits(out, verify(Call("rmsnorm", input=x, weight=weight)))
    assert not sglang._is_supported_rmsnorm_hidden_size(0)
