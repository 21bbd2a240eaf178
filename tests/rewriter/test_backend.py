"""`torch.compile(backend="ditfuse")`, and the value check that guards every rewrite."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from ditfuse.integrations.rewriter import norms, rewrite
from examples.my_dit import MyDiT
from support.call import launches
from support.small_models import assert_matches, kernel_counts, randomize


def small_dit(device):
    model = randomize(MyDiT(width=64, heads=2, depth=2)).to(device)
    return model, (torch.randn(2, 12, 16, device=device), torch.rand(2, device=device))


@pytest.mark.parametrize("options", [{}, {"then": "inductor"}], ids=["alone", "then_inductor"])
def test_a_whole_model_runs_our_kernels(device, compiler, options):
    model, inputs = small_dit(device)
    compiled = compiler(model, backend="ditfuse", options=options)
    with torch.no_grad():
        compiled(*inputs)
        with launches() as ran:
            assert_matches(compiled(*inputs), model(*inputs))
    expected = {"norm": 1, "residual_norm": 4, "qk_norm_rope": 2, "gated_activation": 2}
    assert kernel_counts(ran) == expected


@pytest.mark.parametrize("options", [{}, {"then": "aot_eager"}], ids=["alone", "then_aot"])
def test_gradients_with_symbolic_sizes(device, compiler, options):
    model, (x, t) = small_dit(device)
    compiled = compiler(model, backend="ditfuse", options=options, dynamic=True)
    for tokens in (12, 7):
        with launches() as ran:
            got, expected = (
                torch.autograd.grad(f(x[:, :tokens].clone(), t).square().sum(), model.parameters())
                for f in (compiled, model)
            )
        assert {"residual_norm_backward", "qk_norm_rope_backward"} <= set(kernel_counts(ran))
        for a, b in zip(got, expected, strict=True):
            assert_matches(a, b)


def test_a_write_under_no_grad_keeps_the_gradient(device, compiler):
    def block(x, m):
        y = F.layer_norm(x, (8,)) * (1 + m)
        with torch.no_grad():
            y += y.round() - y
            gate = m.clone()
        return x + gate * y

    inputs = [x.requires_grad_() for x in torch.randn(2, 2, 5, 8, device=device)]
    with launches() as ran:
        got, expected = (
            torch.autograd.grad(f(*inputs).square().sum(), inputs)
            for f in (compiler(block, backend="ditfuse"), block)
        )
    assert ran
    assert_matches(torch.stack(got), torch.stack(expected))


def test_inputs_may_overlap_in_a_later_call(device, compiler):
    def block(a, b, m):
        normed = F.layer_norm(b, (8,))
        a.mul_(a)
        return normed * (1 + m)

    a, b, m = (torch.randn(2, 5, 8, device=device) for _ in range(3))
    compiled, c = compiler(block, backend="ditfuse"), b.clone()
    compiled(a, b, m)
    assert_matches(compiled(b, b[:], m), block(c, c[:], m))


def test_equal_results_stay_separate_tensors(compiler):
    def block(x):
        return (
            F.layer_norm(x, (8,)).view(-1),
            (x * x.sigmoid()).view(-1),
            (x * x.sigmoid()).view(2, -1),
        )

    _, a, b = compiler(block, backend="ditfuse")(torch.randn(2, 5, 8))
    assert a.data_ptr() != b.data_ptr()


def test_a_sandwich_norm_can_go_on_to_inductor(device, compiler):
    def block(x, gate):
        return x + gate * F.rms_norm(x.sin(), (8,))

    x, gate = torch.randn(2, 5, 8, device=device), torch.randn(2, 1, 8, device=device)
    compiled = compiler(block, backend="ditfuse", options={"then": "inductor"})
    compiled(x, gate)
    with launches() as ran:
        assert_matches(compiled(x, gate), block(x, gate))
    assert kernel_counts(ran) == {"norm": 1}


def test_the_name_needs_no_import():
    script = """
import sys, torch
torch.compile(lambda x: torch.layer_norm(x, [8]), backend="ditfuse")(torch.randn(2, 8))
assert any(sys.modules["ditfuse"]._C.launch_counts().values())
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_unknown_option_is_refused(compiler):
    with pytest.raises(Exception, match='only option of this backend is "then"'):
        compiler(lambda x: x + 1, backend="ditfuse", options={"than": "inductor"})(torch.ones(1))


def modulated(x, m):
    return x + 1e-6 * (F.layer_norm(x, (8,)) * (1 + m)).sin()


def test_a_wrong_rewrite_is_caught_even_where_the_result_hides_it(device, compiler):
    x, m = torch.randn(2, 2, 5, 8, device=device)
    right = norms._arguments
    with (
        mock.patch.object(norms, "_arguments", lambda *a: right(*a) | {"norm_type": "rms"}),
        pytest.warns(RuntimeWarning, match="was off by"),
    ):
        compiled = compiler(modulated, backend="ditfuse")
        compiled(x, m)
    with launches() as ran:
        assert torch.equal(compiled(x, m), modulated(x, m))
    assert not ran


def test_the_check_disturbs_no_input_buffer_or_random_state(device, compiler):
    def block(x, counter, statistics, weight):
        counter += 1
        weight.data.mul_(2)
        x[:, 0] *= 2
        y = F.batch_norm(x, *statistics, training=True)
        return F.dropout(F.layer_norm(y, (8,)), 0.5)

    def run(function):
        torch.manual_seed(0)
        with torch.device(device), torch.no_grad():
            inputs = torch.randn(2, 5, 8), torch.zeros(()), torch.ones(2, 5)
            inputs += (torch.nn.Parameter(torch.ones(8)),)
            return function(*inputs), *inputs, torch.rand(4)

    with launches() as ran:
        for got, expected in zip(run(compiler(block, backend="ditfuse")), run(block), strict=True):
            assert_matches(got, expected)
    assert ran


def test_a_write_that_the_rewriter_missed_is_caught(compiler):
    @torch.compiler.allow_in_graph
    def clear(x):
        return x.zero_().sum()

    def block(x, m):
        normed = F.layer_norm(x, (8,))
        return clear(x), normed * (1 + m)

    x, m = torch.randn(2, 2, 5, 8)
    expected = block(x.clone(), m)[1]
    with pytest.warns(RuntimeWarning, match="writes to a tensor"):
        assert torch.equal(compiler(block, backend="ditfuse")(x, m)[1], expected)


def alternating(x):
    return x * (-1) ** torch.arange(x.shape[-1], device=x.device)


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_negative_base_keeps_its_parentheses(device, is_fused):
    def block(x):
        return alternating(F.layer_norm(x, [8]) if is_fused else x)

    x = torch.randn(3, 8, device=device)
    torch.compiler.reset()
    with launches() as ran:
        torch.testing.assert_close(torch.compile(block, backend="ditfuse")(x), block(x))
    assert bool(ran) == is_fused


def test_the_check_runs_the_generated_code(device, monkeypatch):
    def wrong_code(module):
        module.forward = lambda x: (-x,)
        return module

    real = rewrite.check
    monkeypatch.setattr(rewrite, "check", lambda old, new, x: real(old, wrong_code(new), x))
    torch.compiler.reset()
    with pytest.warns(RuntimeWarning, match="rewritten code was off"):
        torch.compile(lambda x: F.layer_norm(x, [8]), backend="ditfuse")(
            torch.randn(3, 8).to(device)
        )
