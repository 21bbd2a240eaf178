"""Autograd through every op, for every case, on every device."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import ditfuse
from support.call import DTYPES, Call, Maker, assert_same_bits, launches
from support.cases import (
    CASES,
    TOKENS,
    differentiable,
    gate_add,
    gated_norm,
    plain_norm,
    rope,
    with_backward,
)
from support.gradients import autograd, cotangents_for, native_operands, verify_gradients
from support.oracle import exact, verify

each_door = pytest.mark.parametrize("door", ["function", "operator"])


def build(name, device, dtype=torch.bfloat16):
    return CASES[name](Maker(device, dtype), TOKENS)


def float64_gradients(call, names, cotangents):
    wide = call.map_floats(lambda t: t.detach().double().requires_grad_())
    values = [result.value for result in exact(wide)]
    return torch.autograd.grad(values, [wide.tensors[n] for n in names], cotangents)


def assert_gradient_close(got, expected):
    tolerance = 8 * torch.finfo(got.dtype).eps if got.dtype != torch.float32 else 1e-4
    assert (got.double() - expected).abs().max() <= tolerance * expected.abs().max()


@differentiable
@each_door
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_operand_alone_gets_its_gradient(device, name, door, dtype):
    call = build(name, device, dtype)
    cotangents = [torch.randn_like(result) for result in call.function()]
    untouched = [c.clone() for c in cotangents]
    names = [n for n, t in call.tensors.items() if t.is_floating_point()]
    expected = float64_gradients(call, names, [c.double() for c in cotangents])
    for operand, want in zip(names, expected, strict=True):
        leaf = call.tensors[operand].detach().requires_grad_()
        trained = call.replace(**{operand: leaf})
        torch.autograd.backward(verify(trained, getattr(trained, door)), cotangents)
        assert leaf.grad.dtype == leaf.dtype
        assert_gradient_close(leaf.grad, want)
    assert_same_bits(cotangents, untouched)


@differentiable
def test_second_derivatives(device, name):
    def curvature(call, run):
        lead = call.lead
        results = run(call)
        loss = sum((result.float() ** 3).sum() for result in results)
        (slope,) = torch.autograd.grad(loss, lead, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), lead)[0]

    call = build(name, device, torch.float32)
    got = curvature(call.map_floats(lambda t: t.detach().requires_grad_()), type(call).function)
    wide = call.map_floats(lambda t: t.double().requires_grad_())
    assert_gradient_close(got, curvature(wide, lambda c: [r.value for r in exact(c)]))


@differentiable
@each_door
def test_forward_mode_and_torch_func(device, name, door):
    call = build(name, device, torch.float32)
    lead_name, lead = next(iter(call.tensors.items()))
    tangent = torch.randn_like(lead)
    cotangents = [torch.randn_like(result) for result in call.function()]
    (gradient,) = float64_gradients(call, [lead_name], [c.double() for c in cotangents])

    def loss(value):
        results = getattr(call.replace(**{lead_name: value}), door)()
        return sum((r * c).sum() for r, c in zip(results, cotangents, strict=True))

    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(loss(forward_ad.make_dual(lead.clone(), tangent))).tangent
    assert abs(slope - (gradient * tangent).sum()) <= 1e-5 * (gradient * tangent).abs().sum()
    assert_gradient_close(torch.func.grad(loss)(lead), gradient)


@with_backward
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_kernels_give_all_gradients_together_and_each_alone(device, name, dtype):
    call = build(name, device, dtype)
    verify_gradients(call)
    for operand in native_operands(call):
        verify_gradients(call, names=[operand])


@with_backward
@pytest.mark.parametrize("layout", ["expanded", "expanded rows", "transposed", "sliced"])
def test_incoming_gradients_of_any_layout_are_left_alone(device, name, layout):
    def lay_out(c):
        return {
            "expanded": c.flatten()[0].expand(c.shape),
            "expanded rows": c[:1, :1].expand(c.shape),
            "transposed": c.mT.contiguous().mT,
            "sliced": torch.cat([c, c], -1)[..., 1 : 1 + c.shape[-1]],
        }[layout]

    call = build(name, device)
    cotangents = [lay_out(c) for c in cotangents_for(call)]
    untouched = [c.clone() for c in cotangents]
    verify_gradients(call, cotangents)
    assert_same_bits(cotangents, untouched)


@pytest.mark.parametrize(
    "name", [n for n in CASES if n.startswith(("residual_norm", "rope")) and "alone" not in n]
)
@pytest.mark.parametrize("unused", [0, 1])
def test_an_unused_result(device, name, unused):
    call = build(name, device)
    cotangents = cotangents_for(call)
    cotangents[unused] = None
    verify_gradients(call, cotangents)


@with_backward
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_autocast_change_no_bit(device, name, reentrant):
    call = build(name, device, torch.float32)
    names, cotangents = native_operands(call), cotangents_for(call)
    expected = autograd(call, names, cotangents)
    leaves = [call.tensors[n].detach().requires_grad_() for n in names]

    def run(*values):
        return call.replace(**dict(zip(names, values, strict=True))).function()

    with torch.autocast(device, torch.bfloat16):
        results = checkpoint(run, *leaves, use_reentrant=reentrant)
    torch.autograd.backward(results, cotangents)
    assert_same_bits([leaf.grad for leaf in leaves], list(expected.values()))


@with_backward
def test_nothing_but_inputs_is_saved(device, name):
    call = build(name, device)
    call = call.replace(
        **{n: call.tensors[n].detach().requires_grad_() for n in native_operands(call)}
    )
    inputs, saved = {t.untyped_storage().data_ptr() for t in call.tensors.values()}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        call.function()
    others = [t for t in saved if t.untyped_storage().data_ptr() not in inputs]
    assert saved and all(t.untyped_storage().nbytes() == t.element_size() for t in others)


def test_what_backward_does_not_read_is_freed(device):
    make = Maker(device)
    leaf = make(2, 3, 4, 8).requires_grad_()
    x, y, z = leaf * 1, leaf * 2, leaf * 3
    held = [weakref.ref(t.untyped_storage()) for t in (x, y, z)]
    loss = ditfuse.residual_gate_add(x, y, make(8)).sum()
    loss = loss + rope(z, cos=make(3, 8), sin=make(3, 8), norm_type=None).function()[0].sum()
    del x, y, z
    gc.collect()
    assert [storage() for storage in held] == [None] * 3
    loss.backward()
    assert leaf.grad.isfinite().all()


def test_frozen_parameters_cost_no_sum_and_a_model_s_share_one_pass(device):
    make = Maker(device)
    x, chunks = make(2, 40, 64), make(2, 3, 64).chunk(3, 1)
    call = gated_norm(x, x, *chunks, weight=make(64), bias=make(64), scale_table=make.fp32(64))
    for names, launched in ((["x", "residual"], 2), (native_operands(call), 3)):
        cotangents = cotangents_for(call)
        with launches() as ran:
            autograd(call, names, cotangents)
        assert ran.total() == launched, ran  # the forward, one pass, and its totals if any


FORMS = [
    (1,),
    (64,),
    (3, 64),
    (1, 1, 1),
    (1, 12, 64),
    (1, 12, 1),
    (3, 12, 64),
    (3, 12, 1),
    (3, 1, 1),
    (3, 4, 1, 64),
    (1, 6, 1, 64),
]


@pytest.mark.parametrize("first", FORMS, ids=str)
def test_every_pair_of_broadcast_forms(device, first):
    make = Maker(device)
    x = make(3, 12, 64)
    for second in FORMS:
        tables = {"scale_table": make.fp32(*second), "gate_table": make(*first)}
        verify_gradients(
            gated_norm(
                x, -x, make(*second), make(*first), make.fp32(*second), weight=make(64), **tables
            )
        )


@pytest.mark.parametrize("width", [1024, 1023])
def test_more_parameter_rows_than_the_scratch_has(device, width):
    make = Maker(device)
    x = make(2, 2100, width)
    verify_gradients(plain_norm(x, make(1, 2100, width), make.fp32(2, 2100, 1), weight=make(width)))
    verify_gradients(gate_add(x, x, make(2, 1050, 1, width)))


@pytest.mark.parametrize("width", [1, 64, 72])
def test_a_constant_gradient_cancels_exactly_in_a_padding_row(device, width):
    """There the inverse deviation, about 300, would magnify any rounding before the cancelling."""
    make = Maker(device)
    x = torch.zeros(16, 1, width, dtype=torch.bfloat16, device=device)
    cotangent = make(16, 1, 1).repeat(1, 1, width)
    calls = {"x": plain_norm(x), "residual": gated_norm(x, x), "q": rope(x, norm_type="layer")}
    for name, call in calls.items():
        if name != "q" or width % 2 == 0:
            cotangents = [cotangent, None][: len(call.function())]
            assert not verify_gradients(call, cotangents, [name])[name].any()


@pytest.mark.parametrize("width", [2**20, 2**20 + 1])
def test_a_row_that_fills_the_scratch_is_summed_in_one_launch(make, width):
    x = make(3, 1, width)
    for call in (gate_add(x, x, make(width)), gate_add(x, x, make(1), gate_table=make(width))):
        with launches() as ran:
            verify_gradients(call)
        assert any("totals" in name for name in ran) == (width == 2**20)


def test_long_sums_stay_accurate(device):
    make = Maker(device, torch.float32)
    x = make(1, 200_000, 16)
    call = plain_norm(x, make(16), make(16), weight=make(16))
    verify_gradients(call, [1 + make(*x.shape)])
    verify_gradients(rope(x.view(1, -1, 8, 16), None, make(16)))


def test_an_index_out_of_range_spoils_its_own_token_s_gradient_alone(device):
    make = Maker(device)
    index = torch.tensor([[0, -1, 1, 2, 1]], device=device)
    x, rows = make(1, 5, 64), make(2, 64)
    for call, name in (
        (plain_norm(x, rows, index=index), "x"),
        (gated_norm(x, x, None, rows, index=index), "residual"),
        (gate_add(x, x, rows, index=index), "update"),
    ):
        gradient = autograd(call, native_operands(call), cotangents_for(call))[name]
        assert gradient.isnan().sum(-1).tolist() == [[0, 64, 0, 64, 0]]


def test_activation_slopes_over_their_whole_range(device):
    x = torch.cat([torch.linspace(-30, 30, 4001), torch.tensor([-3e38, -1e20, 1e20, 3e38])])
    for name, options in (
        ("silu_mul", {}),
        ("gelu_mul", {}),
        ("gelu_mul", {"approximate": "tanh"}),
    ):
        call = Call(name, a=x.to(device), b=torch.ones_like(x, device=device), **options)
        got = autograd(call, ["a"], [call.tensors["b"]])["a"]
        wide = call.map(torch.Tensor.double)
        (expected,) = float64_gradients(wide, ["a"], [wide.tensors["b"]])
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=2**-18)
