"""Bad options, the stated limits, and running out of memory."""

import math
import re

import pytest
import torch

import ditfuse
from specs.channels import group_norm
from specs.norm import (
    gated_norm,
    plain_norm,
)
from specs.residual import gate_add
from specs.rope import rope
from support.call import Call, Maker, launches
from support.cases import (
    CASES,
    without_product,
)
from support.oracle import verify
from support.spec import TOKENS


def timestep(make, dim=8, **options):
    return Call("timestep_embedding", t=make(3), dim=dim, **options)


def rotation(make, size=8, table=(5, 8), **options):
    return rope(make(2, 5, 3, size), cos=make(*table), sin=make(*table), **options)


def indexed(make, scale=(2, 3, 8), shift=None, index=(2, 5)):
    scale, shift = (shape and make(*shape) for shape in (scale, shift))
    return plain_norm(make(2, 5, 8), scale, shift, index=make.integers(1, *index))


REFUSALS = {
    "eps must be finite": lambda m: Call("rmsnorm", input=m(8), eps=-1.0),
    "eps must be finite and not": lambda m: rope(m(1, 1, 8), eps=math.nan),
    "input must have at least one axis": lambda m: Call("rmsnorm", input=m()),
    "one row a sample": lambda m: plain_norm(m(2, 5, 8), m(5, 8)),
    "F dividing S": lambda m: plain_norm(m(2, 6, 8), m(2, 3, 2, 8)),
    "gate must broadcast": lambda m: gate_add(m(5, 8), m(5, 8), m(2, 5, 8)),
    "at least one axis": lambda m: gate_add(m(8), m(8), m(), gate_table=m(8)),
    "index needs rows": lambda m: indexed(m, scale=None),
    "index must broadcast": lambda m: indexed(m, index=(2, 4)),
    "scale must be [..., R, D]": lambda m: indexed(m, scale=(8,)),
    "as many rows as scale, 3, got 4": lambda m: indexed(m, shift=(2, 4, 8)),
    "dim must be from 0": lambda m: timestep(m, -2),
    "max_period must be positive": lambda m: timestep(m, max_period=0),
    "downscale_freq_shift must differ": lambda m: timestep(m, 2, downscale_freq_shift=1),
    "out_dtype must be": lambda m: timestep(m, out_dtype=torch.int32),
    "at least one patch": lambda m: Call(
        "patch_rows", x=m(1, 1, 3, 3), frames=1, height=4, width=1
    ),
    "each 1 or more": lambda m: Call("patch_rows", x=m(1, 1, 3, 3), frames=1, height=0, width=1),
    "weight must have x's dtype": lambda m: Call(
        "patch_embed", x=m(3, 4), weight=m.fp32(2, 1, 2, 2)
    ),
    "q must be [B, S, H, d]": lambda m: rope(m(5, 8)),
    "k must match q's shape": lambda m: rotation(m, k=m(2, 4, 3, 8)),
    "got only cos": lambda m: rope(m(5, 3, 8), cos=m(5, 8)),
    "must be even and from 0 to 8, got 10": lambda m: rotation(m, rotary_dim=10),
    "must be even and from 0 to 7, got 7": lambda m: rotation(m, 7, (5, 7)),
    "cos must end in 2 values": lambda m: rotation(m, rotary_dim=4),
    "one a sample is [B, S, 1, 4]": lambda m: rotation(m, table=(2, 5, 4)),
    "cos must be [S, 8]": lambda m: rotation(m, table=(5, 3, 8), k=m(2, 5, 1, 8)),
    "q_bias needs the layer norm": lambda m: rotation(m, q_bias=m(8)),
    "of 3 to 5 axes, got [2, 8]": lambda m: group_norm(m(2, 8), 2),
    "divide input's 8 channels, got 3": lambda m: group_norm(m(2, 8, 5), 3),
    "num_groups must be 1 or more": lambda m: group_norm(m(2, 8, 5), 0),
    "weight must have shape [8] or [2, 8], got [3, 8]": lambda m: group_norm(
        m(2, 8, 5), 2, m(3, 8)
    ),
    "not negative, got -1": lambda m: Call("channel_rmsnorm", input=m(2, 8, 5), eps=-1.0),
    "1 for an axis that input lacks": lambda m: Call("upsample_nearest", input=m(2, 8, 5)),
    "from 1 to 1024": lambda m: Call("upsample_nearest", input=m(2, 8, 5, 5), width=0),
}


@pytest.mark.parametrize("message", REFUSALS)
@pytest.mark.parametrize("meta", [False, True])
def test_refusals_say_why(device, meta, message):
    call = REFUSALS[message](Maker("meta" if meta else device))
    for entry in (call.function, call.operator):
        with launches() as ran, pytest.raises(RuntimeError, match=re.escape(message)) as refusal:
            entry()
        assert str(refusal.value).startswith(f"ditfuse.{call.op}: ") and not ran


def test_python_only_refusals():
    x = torch.zeros(2, 3, 8)
    refused = {
        "norm_type must be": plain_norm(x, norm_type="batch").function,
        "approximate must be": Call("gelu", x=x, approximate="erf").function,
        "gate_table needs a tensor": gated_norm(x, x, 2, gate_table=x).function,
        "out must be a pair": lambda: ditfuse.qk_norm_rope(x, x, None, None, None, None, out=x),
        "input must be a tensor, got list": lambda: ditfuse.rmsnorm([1.0]),
    }
    for message, call in refused.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=["kernel", "fallback"])
def test_results_may_not_share_memory(device, dtype):
    x, out = Maker(device, dtype)(2, 3, 8), torch.zeros(3, 3, 8, dtype=dtype, device=device)
    with pytest.raises(RuntimeError, match="one place in memory"):
        ditfuse.rmsnorm(x, out=out.as_strided(x.shape, (24, 4, 1)))
    for call in (gated_norm(x, x), rope(x, x)):
        with pytest.raises(RuntimeError, match="must not overlap"):
            call.function([out[:2], out[1:]])
    assert not out.any()


@pytest.mark.parametrize("meta", [False, True])
def test_k_needs_its_own_out(device, meta):
    x = Maker("meta" if meta else device)(2, 3, 8)
    with pytest.raises(RuntimeError, match="k_out must"):
        rope(x, x).operator([torch.empty_like(x)])


def test_freed_storage_is_refused(device):
    x, weight = Maker(device)(2, 8), Maker(device)(16)[8:]
    weight.untyped_storage().resize_(0)  # as sharded training does between uses
    with pytest.raises(RuntimeError, match="weight must have storage"):
        ditfuse.rmsnorm(x, weight)


def test_limits_are_refused_by_name(device):
    one = torch.zeros(1, 1, 1, device=device)
    tall, wide = one.expand(2**16, 2**15, 2), one.expand(1, 1, 2**31)
    calls = [
        *(Call("rmsnorm", input=x) for x in (tall, wide)),
        *(gated_norm(x, x) for x in (tall, wide)),
        *(rope(x) for x in (tall, wide)),
        gate_add(tall, tall, one),
        Call("gelu", x=tall),
        *(group_norm(x, 1) for x in (tall, wide)),
        *(Call("channel_rmsnorm", input=x) for x in (wide, wide.mT)),
        Call("timestep_embedding", t=tall, dim=2),
        Call("timestep_embedding", t=one, dim=2**31),
        Call("patch_rows", x=tall[:, None], frames=1, height=1, width=1),
    ]
    for call in calls:
        with pytest.raises(RuntimeError, match=r"2\^31 - 1"):
            call.function()


def test_layouts_too_deep_for_an_operand(device):
    make = Maker(device)

    def deep(*last, fill=make):
        return fill(*[3] * 6, *last)[:2, :2, :2, :2, :2, :2]

    call = gated_norm(deep(64), deep(64), deep(1), make(2, 1, 2, 1, 2, 1, 64), deep(64))
    verify(call)
    verify(call, lambda: call.function([deep(64), deep(64)]))
    index = deep(fill=lambda *shape: make.integers(3, *shape))
    verify(gate_add(deep(64), deep(64), make(3, 64), index=index))
    verify(gate_add(deep(64), deep(64), deep(64), index=index))


def test_out_of_memory_has_its_own_type(device):
    huge = torch.zeros(1, 1, device=device).expand(2**30, 2**30)
    with pytest.raises(torch.OutOfMemoryError, match=r"ditfuse\.rmsnorm: out of memory"):
        ditfuse.rmsnorm(huge)
    verify(Call("rmsnorm", input=Maker(device)(2, 8)))


@without_product
@pytest.mark.parametrize("tokens", [30 * TOKENS, 300 * TOKENS])
def test_forward_allocates_only_its_results(cuda, name, tokens):
    call = CASES[name](Maker(cuda), tokens)
    if call.op == "group_norm":
        pytest.skip("it needs scratch, which has a test in ops/test_channels.py")
    call.function()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    expected = sum(result.nbytes for result in call.function())
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= expected
