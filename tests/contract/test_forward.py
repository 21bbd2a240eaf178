"""The rules that hold for every op, for every case of every op, on every device."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from support.call import DTYPES, assert_same_bits, launches, overload, public_ops, widened
from support.cases import (
    GRADIENTS,
    OPS,
    SAMPLES,
    build,
    each_case,
    each_entry,
    inference_only,
    with_out,
    without_product,
)
from support.oracle import verify
from support.spec import TOKENS, B


def test_every_registered_op_has_a_spec():
    """If this fails for a new op, describe the op in a module of tests/specs."""
    forward = {op.removesuffix("_out").removesuffix("_backward") for op in public_ops()}
    # fp8_linear has no kernel of ours. Its tests are in ops/test_fp8_linear.py.
    assert forward == {*OPS, "fp8_linear"}
    assert {op for op in public_ops() if "backward" in op} == {f"{op}_backward" for op in GRADIENTS}
    for op in OPS.values():
        # This also fails if another op has a case of the same name, which would hide this one.
        assert {SAMPLES[name].op for name in op.cases} == {op.name}


@each_case
@each_entry
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_float64_and_leaves_inputs_alone(device, name, entry, dtype):
    call = build(name, device, dtype)
    before = [(t.clone(), t._version) for t in call.tensors.values()]
    results = verify(call, getattr(call, entry))
    assert all(OPS[call.op].has_layout(call, result) for result in results)
    for tensor, (copy, version) in zip(call.tensors.values(), before, strict=True):
        assert torch.equal(tensor, copy) and tensor._version == version


@each_case
def test_no_extra_launch(device, name):
    call = build(name, device)
    with launches() as ran:
        call.function()
    assert ran.total() == OPS[call.op].launches(call) + ("transposed" in name), ran


@each_case
def test_opcheck(device, name):
    call = build(name, device, torch.float32)
    trainable = call.map_floats(lambda t: t.detach().requires_grad_(not call.is_fp8))
    torch.library.opcheck(*trainable.schema_call())
    if call.has_out:
        torch.library.opcheck(*call.schema_call([torch.zeros_like(r) for r in call.function()]))


@each_case
@each_entry
def test_meta_tensors(name, entry):
    call = SAMPLES[name]
    results = getattr(call.map(lambda t: t.to("meta")), entry)()
    for got, real in zip(results, call.function(), strict=True):
        assert got.is_meta
        assert (got.shape, got.stride(), got.dtype) == (real.shape, real.stride(), real.dtype)


@each_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_changes_nothing(device, name, dtype):
    call = build(name, device, torch.float32)
    # Patch embedding follows F.linear, which casts.
    cast = call.map(lambda t: t.to(dtype)) if call.op == "patch_embed" else call
    expected = cast.function()
    with torch.autocast(device, dtype):
        assert_same_bits(call.function(), expected)
        assert_same_bits(call.operator(), expected)


@each_case
def test_inference_mode(device, name):
    with torch.inference_mode():
        call = build(name, device)
        results = verify(call)
        if call.has_out:
            for entry in (call.function, call.operator):
                assert_same_bits(entry([torch.zeros_like(r) for r in results]), results)


@each_case
def test_repeatable_from_several_threads(device, name):
    calls = [build(name, device) for _ in range(4)]
    expected = [verify(call) for call in calls]

    def repeat(call):
        return [entry() for entry in [call.function, call.operator] * 10]

    with ThreadPoolExecutor(len(calls)) as pool:
        for runs, first in zip(pool.map(repeat, calls), expected, strict=True):
            for results in runs:
                assert_same_bits(results, first)


@without_product
def test_batch_invariance(device, name):
    call = build(name, device, torch.float32)
    whole = call.function()

    def part(tensor, size, start, length):
        has_axis = size in tensor.shape
        return tensor.narrow(tensor.shape.index(size), start, length) if has_axis else tensor

    cuts = [(B, 1, 1)]
    # In these, the tokens are not an axis of every operand, or the op reduces over them.
    if name not in ("norm-frames", "patch_rows") and call.op != "group_norm":
        cuts += [(TOKENS, 0, 1), (TOKENS, 5, 33)]
    for cut in cuts:
        results = call.map(lambda t, cut=cut: part(t, *cut)).function()
        assert_same_bits(results, [part(result, *cut) for result in whole])


@each_case
def test_new_results_are_written_in_full(device, name):
    call = build(name, device)
    for _ in range(3):
        # The allocator reuses these blocks for the next results, so an unwritten element is NaN.
        poisoned = [result.fill_(math.nan) for result in call.function()]
        del poisoned
        assert not any(widened(result).isnan().any() for result in call.function())


def guarded(result, margin):
    """A buffer of NaN, and a view within it that has the result's shape and innermost axis."""
    axis = result.stride().index(1)
    rows = result.movedim(axis, -1)
    buffer = rows.new_full(
        (*(n + 2 for n in rows.shape[:-1]), rows.shape[-1] + 2 * margin), math.nan
    )
    view = buffer[(*[slice(1, -1)] * (rows.dim() - 1), slice(margin, -margin))]
    return buffer, view.movedim(-1, axis)


@with_out
@each_entry
@pytest.mark.parametrize("margin", [8, 3])
def test_out_is_returned_versioned_and_keeps_its_guard_bytes(device, name, entry, margin):
    call = build(name, device)
    buffers, out = zip(*(guarded(result, margin) for result in call.function()), strict=True)
    results = verify(call, lambda: getattr(call, entry)(out))
    for result, view, buffer in zip(results, out, buffers, strict=True):
        assert result is view
        # Planes with gaps between their lines are written through a copy, which counts too.
        assert buffer._version == 1 + ((name, entry) == ("group_norm-planar", "function"))
        assert buffer.isnan().sum() == buffer.numel() - view.numel()


@with_out
def test_in_place(device, name):
    call = build(name, device)
    expected = call.function()
    activations = {"fused_scale_residual_norm_scale_shift": ["x", "residual"]}
    names = activations.get(call.op, list(call.tensors)[: len(expected)])
    with launches() as ran:
        results = call.function([call.tensors[n] for n in names])
    assert_same_bits(results, expected)
    assert ran.total() == OPS[call.op].launches(call) + ("transposed" in name)


@with_out
@each_entry
def test_out_refuses_gradients(device, name, entry):
    call = build(name, device)
    out = [torch.zeros_like(result) for result in call.function()]
    trainable = call.map_floats(lambda t: t.detach().requires_grad_())
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        getattr(trainable, entry)(out)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        getattr(call, entry)([t.clone().requires_grad_() for t in out])
    assert not any(t.any() for t in out)
    with torch.no_grad():
        assert_same_bits(getattr(trainable, entry)(out), call.function())


@inference_only
@each_entry
def test_an_op_for_inference_refuses_gradients_by_name(device, name, entry):
    call = build(name, device)
    for operand, tensor in call.tensors.items():
        if tensor.is_floating_point():
            trainable = getattr(call.replace(**{operand: tensor.detach().requires_grad_()}), entry)
            with pytest.raises(RuntimeError, match=f"{call.function_name}: {operand} .*gradient"):
                trainable()
            with torch.no_grad():
                assert_same_bits(trainable(), call.function())


@each_case
def test_cuda_graph_replay_reads_new_values(cuda, name):
    call, later = build(name, cuda), build(name, cuda)
    call.function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.function()
    for tensor, values in zip(call.tensors.values(), later.tensors.values(), strict=True):
        tensor.copy_(values)
    graph.replay()
    assert_same_bits(results, verify(later))


@each_case
def test_side_stream_behind_a_slow_producer(cuda, name):
    call, later = build(name, cuda), build(name, cuda)
    expected = verify(later)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        call.function()  # so that no allocation below waits for the device
        torch.cuda.synchronize()
        torch.cuda._sleep(20_000_000)
        for tensor, values in zip(call.tensors.values(), later.tensors.values(), strict=True):
            tensor.copy_(values)
        results = call.function()
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


@each_case
def test_a_gpu_that_is_not_the_current_one(cuda, name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    call = build(name, "cuda:1")
    assert all(result.device.index == 1 for result in verify(call))
    assert torch.cuda.current_device() == 0
    if len(call.tensors) > 1:
        last, tensor = list(call.tensors.items())[-1]
        with pytest.raises(RuntimeError, match=f"{last} must be on"):
            call.replace(**{last: tensor.to("cuda:0")}).function()


@pytest.mark.parametrize("op", sorted(set(public_ops()) - {"patch_embed", "fp8_linear"}))
def test_the_private_twin_has_the_same_schema(op):
    assert str(overload(f"_{op}")._schema) == str(overload(op)._schema).replace("::", "::_")


@with_out
@each_entry
def test_lazily_negated_operands(device, name, entry):
    call = build(name, device)
    expected = call.function()
    out = [torch._neg_view(torch.zeros_like(result)) for result in expected]
    negated = call.map_floats(lambda t: torch._neg_view(-t))
    torch.testing.assert_close(getattr(negated, entry)(), expected)
    getattr(call, entry)(out)
    assert_same_bits([t.resolve_neg() for t in out], expected)
    assert all(t._version > 0 for t in out)


@with_out
@each_entry
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=["kernel", "fallback"])
def test_an_inference_tensor_is_no_out_outside_inference_mode(device, name, entry, dtype):
    call = build(name, device).map_floats(lambda t: t.to(dtype))
    out = [torch.zeros_like(result) for result in call.function()]
    with torch.inference_mode():
        out[-1] = torch.zeros_like(out[-1])
    with pytest.raises(RuntimeError, match=f"{call.op}: .*out must not be an inference tensor"):
        getattr(call, entry)(out)
    assert not any(t.any() for t in out)


@each_case
def test_numpy_scalars_stand_for_numbers(device, name):
    scalars = {bool: np.bool_, int: np.int64, float: np.float32}
    call = build(name, device)
    numbers = {k: scalars[type(v)](v) for k, v in call.arguments.items() if type(v) in scalars}
    rounded = call.replace(**{name: number.item() for name, number in numbers.items()})
    assert_same_bits(call.replace(**numbers).function(), verify(rounded))
