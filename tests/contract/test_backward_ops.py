"""The `_backward` ops are public, so they keep the same rules as the forward ops."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from specs.norm import (
    plain_norm,
)
from support.call import as_tuple, assert_same_bits, launches
from support.cases import (
    GRADIENTS,
    OPS,
    build,
    with_backward,
)
from support.gradients import (
    backward,
    backward_call,
    cotangents_for,
    native_operands,
    verify_gradients,
)
from support.spec import TOKENS


def build_with_cotangents(name, device, **options):
    call = build(name, device, **options)
    return call, cotangents_for(call)


def run(call, cotangents):
    return list(backward(call, native_operands(call), cotangents).values())


@with_backward
def test_matches_float64_writes_every_element_and_leaves_inputs_alone(device, name):
    call, cotangents = build_with_cotangents(name, device)
    inputs = [*call.tensors.values(), *cotangents]
    before = [t.clone() for t in inputs]
    for _ in range(2):
        # The allocator reuses these blocks for the next results, so an unwritten element is NaN.
        poisoned = [gradient.fill_(math.nan) for gradient in run(call, cotangents)]
        del poisoned
        got = verify_gradients(call, cotangents, through=backward)
    first, *others = got.values()
    assert OPS[call.op].has_layout(call, first) and all(other.is_contiguous() for other in others)
    assert_same_bits(inputs, before)


@with_backward
def test_opcheck(device, name):
    call, cotangents = build_with_cotangents(name, device, dtype=torch.float32)
    trained = call.map_floats(lambda t: t.detach().requires_grad_())
    torch.library.opcheck(
        *backward_call(trained, [c.requires_grad_() for c in cotangents]),
        test_utils=("test_schema", "test_autograd_registration", "test_faketensor"),
    )


@with_backward
def test_a_backward_op_is_differentiable(device, name):
    """The backward multiplies by the transposed Jacobian, so its own backward is the JVP."""
    call, cotangents = build_with_cotangents(name, device, dtype=torch.float32)
    operand = native_operands(call)[0]
    value, direction = call.tensors[operand], torch.randn_like(call.tensors[operand])
    gradient = backward(call, [operand], [c.requires_grad_() for c in cotangents])[operand]
    got = torch.autograd.grad(gradient, cotangents, direction, materialize_grads=True)
    _, expected = torch.func.jvp(
        lambda v: call.replace(**{operand: v}).function(), (value.contiguous(),), (direction,)
    )
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@with_backward
def test_repeatable_from_several_threads_and_thread_counts(device, name):
    call, cotangents = build_with_cotangents(name, device, tokens=30 * TOKENS)
    expected, threads = run(call, cotangents), torch.get_num_threads()
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(lambda _: run(call, cotangents), range(12)):
            assert_same_bits(results, expected)
    try:
        torch.set_num_threads(threads + 1)
        assert_same_bits(run(call, cotangents), expected)
    finally:
        torch.set_num_threads(threads)


@with_backward
def test_an_activation_s_gradient_is_the_same_alone_and_in_any_batch(device, name):
    call, cotangents = build_with_cotangents(name, device, dtype=torch.float32)
    operand = native_operands(call)[0]
    second = call.map(lambda t: t[1:] if t.shape[0] == 2 else t)
    alone = backward(second, [operand], [c[1:] for c in cotangents])[operand]
    assert_same_bits(alone, run(call, cotangents)[0][1:])


@with_backward
@pytest.mark.parametrize("meta", [False, True])
@pytest.mark.parametrize("fault", ["shape", "dtype", "wanted"])
def test_bad_gradients_are_refused(device, name, meta, fault):
    call, cotangents = build_with_cotangents(name, device)
    op, (gradient, *arguments) = backward_call(call, cotangents)
    if fault == "wanted":
        arguments[[type(a) for a in arguments].index(int)] = 2 ** len(GRADIENTS[call.op])
    else:
        gradient = gradient[:, 1:] if fault == "shape" else gradient.int()
    arguments = [a.to("meta") if meta and torch.is_tensor(a) else a for a in (gradient, *arguments)]
    blamed = "wanted" if fault == "wanted" else r"grad\w*"
    with launches() as ran, pytest.raises(RuntimeError, match=f"{call.op}_backward: {blamed} must"):
        op(*arguments)
    assert not ran


def test_too_many_alternating_axes_are_refused_by_name(make):
    call = plain_norm(make(*[2] * 9, 4), make(*[2, 1] * 4, 2, 4))
    with pytest.raises(RuntimeError, match="scale is limited to 8 runs of axes"):
        run(call, cotangents_for(call))
    verify_gradients(plain_norm(make(*[2] * 8, 4), make(*[2, 1] * 4, 4)))


@with_backward
def test_export_saved_and_loaded(device, name, tmp_path):
    call, cotangents = build_with_cotangents(name, device)
    op, arguments = backward_call(call.map(torch.clone), cotangents)
    tensors = tuple(a for a in arguments if torch.is_tensor(a))

    class Backward(torch.nn.Module):
        def forward(self, *given):
            remaining = iter(given)
            return op(*(next(remaining) if torch.is_tensor(a) else a for a in arguments))

    torch.export.save(torch.export.export(Backward(), tensors), tmp_path / "program.pt2")
    loaded = torch.export.load(tmp_path / "program.pt2").module()
    assert_same_bits(as_tuple(loaded(*tensors)), op(*arguments))


@with_backward
@pytest.mark.parametrize("how", ["graph", "side stream"])
def test_follows_the_current_stream(cuda, name, how):
    (call, cotangents), (_, later) = (
        build_with_cotangents(name, cuda),
        build_with_cotangents(name, cuda),
    )
    expected, graph = run(call, later), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        results = run(call, cotangents)
        if how == "graph":
            with torch.cuda.graph(graph):
                results = run(call, cotangents)
        else:
            del results  # so that no allocation below waits for the device
        torch.cuda._sleep(20_000_000)
        torch._foreach_copy_(cotangents, later)
        if how == "graph":
            graph.replay()
        else:
            results = run(call, cotangents)
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


@with_backward
def test_scratch_does_not_grow_with_the_rows(cuda, name):
    def scratch(tokens):
        with torch.device(cuda):
            call, cotangents = build_with_cotangents(name, cuda, tokens=tokens)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        results = sum(gradient.nbytes for gradient in run(call, cotangents))
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - results

    if "transposed" in name:
        pytest.skip("a transposed input is copied")
    if name.startswith("group_norm"):
        pytest.skip("its scratch grows with the input, and has a test in ops/test_channels.py")
    # Each sum's scratch grows up to 8 MB. Narrow rows need more tokens to reach that limit.
    width = build(name, "cpu").first.shape[-1]
    tokens = 3 * (2**23 // width // 6 + 1)
    assert scratch(4 * tokens) <= scratch(tokens) <= 8 * 2**23
