"""Autograd through every op, for every case, on every device."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import ditfuse
from specs.norm import (
    gated_norm,
    plain_norm,
)
from specs.residual import gate_add
from specs.rope import rope
from support.call import DTYPES, Maker, assert_same_bits
from support.cases import (
    CASES,
    build,
    differentiable,
    each_entry,
    with_backward,
)
from support.gradients import (
    assert_gradients,
    autograd,
    cotangents_for,
    native_operands,
    verify_gradients,
)
from support.oracle import exact, verify


@pytest.fixture
def float32_products():
    """Stops cuBLAS from rounding the partial sums of patch_embed's products to bfloat16."""
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_bf16_reduced_precision_reduction
    matmul.allow_bf16_reduced_precision_reduction = False
    yield
    matmul.allow_bf16_reduced_precision_reduction = before


def float64_gradients(call, names, cotangents):
    wide = call.map_floats(lambda t: t.detach().double().requires_grad_())
    values = [result.value for result in exact(wide)]
    return torch.autograd.grad(values, [wide.tensors[n] for n in names], cotangents)


@differentiable
@each_entry
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_operand_alone_gets_its_gradient(device, name, entry, dtype, float32_products):
    call = build(name, device, dtype)
    cotangents = cotangents_for(call)
    untouched = [c.clone() for c in cotangents]
    gradients = {}
    for operand, tensor in call.tensors.items():
        if tensor.is_floating_point():
            leaf = tensor.detach().requires_grad_()
            trained = call.replace(**{operand: leaf})
            torch.autograd.backward(verify(trained, getattr(trained, entry)), cotangents)
            gradients[operand] = leaf.grad
    if {"k", "cos"} <= set(gradients) and gradients["cos"].dtype != torch.float32:
        # q and k each contribute a rounded gradient to the tables, and autograd adds the two.
        tables, sides = ["cos", "sin"], ([cotangents[0], None], [None, cotangents[1]])
        parts = [autograd(call, tables, side) for side in sides]
        for part, side in zip(parts, sides, strict=True):
            assert_gradients(part, call, side)
        for table in tables:
            assert torch.equal(gradients.pop(table), parts[0][table] + parts[1][table])
    assert_gradients(gradients, call, cotangents)
    assert_same_bits(cotangents, untouched)


@differentiable
def test_second_derivatives(device, name):
    def curvature(call, run):
        first = call.first
        results = run(call)
        loss = sum((result.float() ** 3).sum() for result in results)
        (gradient,) = torch.autograd.grad(loss, first, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), first)[0]

    call = build(name, device, torch.float32)
    got = curvature(call.map_floats(lambda t: t.detach().requires_grad_()), type(call).function)
    wide = call.map_floats(lambda t: t.double().requires_grad_())
    expected = curvature(wide, lambda c: [r.value for r in exact(c)])
    assert (got - expected).abs().max() <= 1e-4 * expected.abs().max()


@differentiable
@each_entry
def test_forward_mode_and_torch_func(device, name, entry):
    call = build(name, device, torch.float32)
    first_name, first = next(iter(call.tensors.items()))
    tangent = torch.randn_like(first)
    cotangents = [torch.randn_like(result) for result in call.function()]
    (gradient,) = float64_gradients(call, [first_name], [c.double() for c in cotangents])

    def loss(value):
        results = getattr(call.replace(**{first_name: value}), entry)()
        return sum((r * c).sum() for r, c in zip(results, cotangents, strict=True))

    with forward_ad.dual_level():
        derivative = forward_ad.unpack_dual(
            loss(forward_ad.make_dual(first.clone(), tangent))
        ).tangent
    assert abs(derivative - (gradient * tangent).sum()) <= 1e-5 * (gradient * tangent).abs().sum()
    assert_gradients({first_name: torch.func.grad(loss)(first)}, call, cotangents)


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
