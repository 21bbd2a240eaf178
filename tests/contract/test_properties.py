"""Random calls. Valid ones must match float64, and invalid ones must raise before any launch."""

import pytest
import torch
from hypothesis import assume, given, note
from hypothesis import strategies as st

from support.call import assert_same_bits, launches
from support.cases import (
    GRADIENTS,
    OPS,
)
from support.gradients import autograd, backward, native_operands, verify_gradients
from support.oracle import assert_exact, assert_float64, exact, verify
from support.strategies import Drawer

each_op = pytest.mark.parametrize("op", OPS)


def draw_call(data, op, device):
    drawer = Drawer(data.draw, device)
    call = OPS[op].draw(drawer)
    note(repr(call))
    return drawer, call


def describe(results):
    return [(r.shape, r.dtype, r.is_contiguous(), r.numel() and r.stride()) for r in results]


def on_meta(call):
    """Keeps the strides, which some results follow."""
    return call.map(
        lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
    )


@each_op
@given(data=st.data())
def test_valid_calls_match_float64(device, op, data):
    drawer, call = draw_call(data, op, device)
    results = verify(call, drawer.pick(call.function, call.operator))
    assert all(OPS[op].has_layout(call, result) for result in results)
    assert describe(on_meta(call).operator()) == describe(results)
    if call.has_out:
        out = [drawer.lay_out(torch.zeros_like(result), writable=True) for result in results]
        verify(call, lambda: call.function(out))


@pytest.mark.parametrize("op", sorted(set(OPS) - {"patch_rows"}))
@given(data=st.data())
def test_reference_matches_the_oracle(op, data):
    _, call = draw_call(data, op, "cpu")
    call = call.map_floats(torch.Tensor.double)
    if op == "timestep_embedding":
        call = call.replace(out_dtype=torch.float64)
    assert_float64(call.reference(), exact(call))


def carve(drawer, storage, like):
    """Returns a view of `storage` shaped as `like`, at a random offset and row stride."""
    strides, step = [], 1
    for size in reversed(like.shape):
        strides.insert(0, step)
        step *= max(size, 1) * (drawer.pick(1, 2) if len(strides) == 1 else 1)
    width = like.shape[-1] if like.dim() else 1
    return storage.as_strided(like.shape, strides, drawer.pick(0, 0, 1, 8, width, like.numel()))


@pytest.mark.parametrize("op", [op for op in OPS if hasattr(torch.ops.ditfuse, f"{op}_out")])
@given(data=st.data())
def test_out_may_overlap_any_input(device, op, data):
    drawer, call = draw_call(data, op, device)
    out = list(call.function())
    which = drawer.pick(*range(len(out)))
    names = [name for name, t in call.tensors.items() if t.dtype == out[which].dtype]
    name = drawer.pick(*names)
    victim = call.tensors[name]
    storage = victim.new_zeros(3 * max(victim.numel(), out[which].numel()) + 32768)
    call = call.replace(**{name: carve(drawer, storage, victim).copy_(victim)})
    out[which] = carve(drawer, storage, out[which])
    note(f"{call}, out {which} {out[which].stride()}+{out[which].storage_offset()}")
    expected = exact(call.map(torch.clone))
    assert_exact(call.function(out), expected, call)


def spoil(drawer, call):
    """Breaks one tensor. Returns the call, the name that its error must give, and the fault."""
    names = list(call.tensors)
    fault = drawer.pick("dtype", "device", "size", "rank") if len(names) > 1 else "dtype"
    # The activation defines the expected shape and device, so only its dtype can be wrong.
    first = "x" if "x" in names else names[0]
    name = drawer.pick(*(n for n in names if fault == "dtype" or n != first))
    tensor = call.tensors[name]
    if (name, fault) == ("prefix", "size"):  # A prefix may have any width.
        fault = "rank"
    if fault == "dtype":
        wrong = {"t": torch.bool, "index": torch.float32}.get(name, torch.int32)
        tensor = tensor.to(drawer.pick(wrong, torch.bool, torch.complex64))
    elif fault == "device":
        tensor = tensor.to("cpu" if tensor.is_cuda else "meta")
    elif fault == "size":
        tensor = tensor.new_zeros(*tensor.shape[:-1], 100003)
    else:
        tensor = tensor.expand(*[1] * 7, *tensor.shape)
    # If patch_embed's weight and x disagree in size, the error may name either.
    blamed = "" if (call.op, name, fault) == ("patch_embed", "weight", "size") else name
    return call.replace(**{name: tensor}), blamed, fault


@each_op
@given(data=st.data())
def test_invalid_calls_are_refused_at_every_entry(device, op, data):
    drawer, valid = draw_call(data, op, device)
    call, name, fault = spoil(drawer, valid)
    note(repr(call))
    entries = [call.function, call.operator]
    if fault != "device":
        entries.append(call.map(lambda t: t.to("meta")).function)
        if op != "patch_rows":
            entries.append(call.map_floats(torch.Tensor.double).function)
    out = [result.fill_(7) for result in valid.function()]
    if call.has_out:
        entries += [lambda: call.function(out), lambda: call.operator(out)]
    for entry in entries:
        with launches() as ran, pytest.raises((RuntimeError, ValueError)) as refusal:
            entry()
        assert not ran
        assert f"ditfuse.{call.function_name}: " in str(refusal.value)
        assert name in str(refusal.value)
    assert all((result == 7).all() for result in out)


@pytest.mark.parametrize("op", [op for op in OPS if hasattr(torch.ops.ditfuse, f"{op}_out")])
@given(data=st.data())
def test_invalid_out_is_refused_with_nothing_written(device, op, data):
    drawer, call = draw_call(data, op, device)
    out = [result.fill_(7) for result in call.function()]
    which = drawer.pick(*range(len(out)))
    good = out[which]
    fault = drawer.pick("dtype", "device", "shape", "repeats")
    assume(fault != "repeats" or good.numel() > 1)
    out[which] = {
        "dtype": lambda: good.to(torch.float16 if good.dtype == torch.float32 else torch.float32),
        "device": lambda: good.to("cpu" if good.is_cuda else "meta"),
        "shape": lambda: good[None],
        "repeats": lambda: good.new_full((), 7).expand(good.shape),
    }[fault]()
    for entry in (call.function, call.operator):
        with launches() as ran, pytest.raises(RuntimeError, match=rf"ditfuse\.{op}: \w*out must"):
            entry(out)
        assert not ran
    for result in out:
        if not result.is_meta:
            assert_same_bits(result, torch.full_like(result, 7))


@pytest.mark.parametrize("op", GRADIENTS)
@given(data=st.data())
def test_gradients_match_float64(device, op, data):
    drawer, call = draw_call(data, op, device)
    if "index" in call.tensors:  # An index out of range has its own test.
        rows = next(call.tensors[n] for n in ("shift", "gate") if n in call.tensors)
        call = call.replace(index=call.tensors["index"].clamp(0, rows.shape[-2] - 1))
    operands = native_operands(call)
    names = drawer.pick(operands, [n for n in operands if drawer.pick(True, False)] or operands[:1])
    results = call.function()
    cotangents = [drawer.tensor(result.shape, [result.dtype]) for result in results]
    if len(results) == 2 and drawer.pick(False, False, True):
        cotangents[drawer.pick(0, 1)] = None
    verify_gradients(call, cotangents, names, drawer.pick(autograd, backward))
    meta = [c if c is None else c.to("meta") for c in cotangents]
    fakes = backward(on_meta(call), names, meta)
    assert describe(fakes.values()) == describe(backward(call, names, cotangents).values())
