"""A block that is traced lives with everything that a hand-written forward does."""

import copy
import gc
import io
import subprocess
import sys
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ditfuse
from examples.my_dit import Block, MyDiT
from support import catalogue
from support.call import launches
from support.small_models import assert_matches, build, infer, kernel_counts, randomize, reasons

pytestmark = pytest.mark.usefixtures("captures")

WHOLE = {
    "norm": 2,
    "residual_norm": 2,
    "qk_norm_rope": 2,
    "gated_activation": 2,
    "gated_residual": 2,
}


@pytest.fixture
def models(device):
    stock = randomize(MyDiT(width=64, heads=2, depth=2)).to(device).eval()
    return stock, ditfuse.accelerate(copy.deepcopy(stock))


def inputs_for(model, batch=2, tokens=12):
    weight = next(model.parameters())
    return torch.randn(batch, tokens, 16).to(weight), torch.rand(batch).to(weight)


@torch.no_grad()
def agree(stock, fused, **sizes):
    """Compares two calls, and returns the kernels of the second, which has nothing to capture."""
    inputs = inputs_for(stock, **sizes)
    expected = stock(*inputs)
    assert_matches(fused(*inputs), expected)
    with launches() as ran:
        assert_matches(fused(*inputs), expected)
    return kernel_counts(ran)


def test_explain_follows_the_first_call(models, captures):
    stock, fused = models
    assert [entry.path for entry in ditfuse.explain(fused).pending] == ["blocks.0", "blocks.1"]
    assert agree(stock, fused) == WHOLE
    report = ditfuse.explain(fused)
    assert not report.pending and not report.stock
    assert {entry.kind for entry in report.fused} == {"Block", "RMSNorm"}
    assert "1 × residual with norm" in repr(report)
    assert captures.call_count == 1


def test_a_server_settles_after_three_captures(models, captures):
    for batch, tokens in [(1, 12), (1, 20), (1, 7), (2, 12), (3, 64), (5, 5), (1, 33), (4, 2)]:
        assert agree(*models, batch=batch, tokens=tokens) == WHOLE
    assert captures.call_count == 3


def test_sizes_of_image_and_text_share_a_graph(device, captures):
    key = "HunyuanVideo15Transformer3DModel"
    fused = ditfuse.accelerate(catalogue.build(key, device)[0])
    counts = []
    with torch.no_grad():
        for size in range(4):
            stock, inputs = catalogue.build(key, device, size=size)
            assert_matches(catalogue.run(fused, inputs)[0], catalogue.run(stock, inputs)[0])
            counts.append(captures.call_count)
    assert counts[1] == counts[-1]
    assert "transformer_blocks.1" in {entry.path for entry in ditfuse.explain(fused).fused}


HOOKS = {
    "forward": lambda m: m.register_forward_hook(lambda _, args, result: 2 * result),
    "pre": lambda m: m.register_forward_pre_hook(lambda _, args: (args[0].flip(-1),)),
}


@pytest.mark.parametrize("child", ["qkv", "q_norm"])
@pytest.mark.parametrize("hook", HOOKS.values(), ids=list(HOOKS))
def test_a_hook_added_between_two_calls_runs(models, captures, hook, child):
    agree(*models)
    handles = [hook(getattr(model.blocks[1], child)) for model in models]
    assert agree(*models)["residual_norm"] == 1
    assert reasons(models[1])["blocks.1"] == f"its {child} has hooks"
    for handle in handles:
        handle.remove()
    assert agree(*models) == WHOLE
    assert captures.call_count == 1


def test_a_backward_hook_added_between_two_steps_runs(models):
    fused, seen = models[1], []
    fused(*inputs_for(fused)).sum().backward()
    fused.blocks[1].out.register_full_backward_hook(lambda *args: seen.append(args))
    fused(*inputs_for(fused)).sum().backward()
    assert len(seen) == 1


def test_a_global_hook_runs(models):
    agree(*models)
    with nn.modules.module.register_module_forward_hook(lambda _, args, result: 0.9 * result):
        assert "residual_norm" not in agree(*models)


def test_whatever_changes_between_two_calls_takes_effect(models):
    changes = [
        lambda block: setattr(block.k_norm, "eps", 0.5),
        lambda block: setattr(block.out, "weight", nn.Parameter(block.out.weight.flip(0))),
        lambda block: block.up.bias.data.add_(1),
        lambda block: setattr(block, "q_norm", nn.Identity()),
        lambda block: setattr(block.down, "forward", lambda x: x[..., :64]),
    ]
    for change in [lambda block: None, *changes]:
        for model in models:
            change(model.blocks[1])
        agree(*models)


@pytest.mark.parametrize("patched", ["block", "layer", "method", "function"])
def test_a_patch_of_the_code_takes_effect(models, patched):
    agree(*models)
    forward = Block.forward
    patches = {
        "block": mock.patch.object(Block, "forward", lambda *args: 2 * forward(*args)),
        "layer": mock.patch.object(nn.Linear, "forward", lambda m, x: F.linear(x, m.weight)),
        "method": mock.patch.object(Block, "mlp", lambda block, x: x),
        "function": mock.patch("examples.my_dit.rotate", lambda x, cos, sin: x),
    }
    with patches[patched]:
        assert agree(*models)["residual_norm"] == 2
    assert agree(*models) == WHOLE


def test_a_compiled_child_stays_compiled(models):
    agree(*models)
    seen = []
    models[1].blocks[0].q_norm.compile(backend=lambda graph, _: seen.append(graph) or graph)
    agree(*models)
    assert seen
    assert reasons(models[1])["blocks.0"] == "its q_norm is compiled"


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 32)

    def forward(self, x):
        a, b = self.up(x).chunk(2, -1)
        return F.silu(a) * b


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.seen = Mlp(), []

    def forward(self, x):
        return x + self.mlp(x) if x.sum() > 0 else self.mlp(x)


class Recording(Branching):
    def forward(self, x):
        self.seen.append(x)
        return self.mlp(x)


@pytest.mark.parametrize("cls", [Branching, Recording])
@torch.no_grad()
def test_the_parts_of_an_untraceable_block_are_fused(device, captures, cls):
    stock = nn.Sequential(cls(), cls()).to(device)
    fused = ditfuse.accelerate(copy.deepcopy(stock))
    for sign in (1, -1, 1):
        x = sign + torch.randn(2, 5, 16, device=device)
        with launches() as ran:
            assert_matches(fused(x), stock(x))
    assert kernel_counts(ran) == {"gated_activation": 2}
    assert all("cannot trace" in reasons(fused)[path] for path in "01")
    assert len(fused[0].seen) == len(stock[0].seen)
    assert captures.call_count <= 2


def test_bad_input_raises_the_stock_error_and_spoils_nothing(models):
    block, x = models[1].blocks[0], inputs_for(models[0])[0]
    with torch.no_grad(), pytest.raises(RuntimeError, match="cannot be multiplied"):
        block(x, x, x, x)
    assert agree(*models) == WHOLE


def test_an_error_in_the_rewriter_leaves_the_block_stock(models, captures):
    captures.side_effect = ZeroDivisionError("oops")
    assert "residual_norm" not in agree(*models)
    assert reasons(models[1])["blocks.1"] == "rewriting it failed (ZeroDivisionError: oops)"
    assert captures.call_count == 1


def test_a_changed_block_of_a_known_family_is_traced(device):
    stock, inputs = build("wan", device)
    cls = type(stock.blocks[0])
    forward = cls.forward
    early = ditfuse.accelerate(copy.deepcopy(stock))
    with mock.patch.object(cls, "forward", lambda *args: 0.5 * forward(*args)):
        for fused in (early, ditfuse.accelerate(copy.deepcopy(stock))):
            assert_matches(infer(fused, inputs), infer(stock, inputs))
            entries = {entry.path: entry for entry in ditfuse.explain(fused).fused}
            assert "2 × residual with norm" in entries["blocks.1"].detail


def test_trace_can_be_turned_off_and_on(models, captures):
    stock, fused = models
    ditfuse.accelerate(fused, trace=False)
    assert "residual_norm" not in agree(stock, fused)
    assert "not been asked to trace" in reasons(fused)["blocks.0"]
    assert not captures.called
    assert agree(stock, ditfuse.accelerate(fused)) == WHOLE


def test_without_tracing_dynamo_is_never_imported():
    script = """
import sys, torch, ditfuse
blocks = [torch.nn.Sequential(torch.nn.RMSNorm(8), torch.nn.Linear(8, 8)) for _ in range(2)]
ditfuse.accelerate(torch.nn.Sequential(*blocks), trace=False)(torch.ones(2, 8))
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_restore_is_exact(models):
    stock, fused = models
    agree(stock, fused)
    inputs = inputs_for(stock)
    with launches() as ran:
        assert torch.equal(ditfuse.restore(fused)(*inputs), stock(*inputs))
    assert not ran
    assert set(vars(fused.blocks[0])) == set(vars(stock.blocks[0]))


def through_pickle(model):
    stored = io.BytesIO()
    torch.save(model, stored)
    return torch.load(io.BytesIO(stored.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_is_fused_with_weights_of_its_own(models, captures, duplicate):
    stock, fused = models
    agree(stock, fused)
    twin = duplicate(fused)
    randomize(fused)
    assert agree(stock, twin) == WHOLE
    assert captures.call_count == 1


def test_deleting_a_traced_model_frees_its_weights(device, captures):
    model = ditfuse.accelerate(MyDiT(width=64, heads=2, depth=2).to(device))
    weights = [weakref.ref(weight) for weight in model.parameters()]
    with torch.no_grad():
        model(*inputs_for(model))
    captures.reset_mock()
    gc.collect()  # A capture leaves garbage behind, but a later call does not.
    gc.disable()
    try:
        with torch.no_grad():
            model(*inputs_for(model))
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_dynamo_is_left_as_it_was(models):
    graphs = []
    own = torch.compile(lambda x: x.sin(), backend=lambda graph, _: graphs.append(graph) or graph)
    own(torch.ones(3))
    configs = torch._dynamo.config, torch.compiler.config
    before = [config.get_config_copy() for config in configs]
    agree(*models), agree(*models, tokens=5)
    assert [config.get_config_copy() for config in configs] == before
    own(torch.ones(3))
    assert len(graphs) == 1
    torch.compiler.reset()
    assert agree(*models) == WHOLE


def test_an_outer_compiler_or_export_gets_the_block(models, compiler, captures):
    stock, fused = models
    inputs = inputs_for(stock)
    expected = stock(*inputs)
    assert_matches(compiler(fused, backend="aot_eager")(*inputs), expected)
    for strict in (False, True):
        assert_matches(
            torch.export.export(fused, inputs, strict=strict).module()(*inputs), expected
        )
    for block in fused.blocks:
        block.compile(backend="eager", fullgraph=True)
    assert_matches(fused(*inputs), expected)
    assert not captures.called


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_training_with_and_without_checkpointing(models, reentrant):
    x, t = inputs_for(models[0])

    def gradients(model):
        start = x.clone().requires_grad_()
        args = model.train(), start, t
        result = (
            model(start, t) if reentrant is None else checkpoint(*args, use_reentrant=reentrant)
        )
        result.square().sum().backward()
        return [start.grad, *(weight.grad for weight in model.parameters())]

    with launches() as ran:
        for expected, got in zip(*map(gradients, models), strict=True):
            assert_matches(got, expected)
    assert kernel_counts(ran)["residual_norm_backward"] == 2


def test_autocast_and_inference_mode(device, models):
    stock, fused = models
    inputs = inputs_for(stock)
    with torch.inference_mode():
        exact = stock(*inputs)
        assert_matches(fused(*inputs), exact)
        with torch.autocast(device, torch.bfloat16), launches() as ran:
            expected, got = stock(*inputs), fused(*inputs)
    assert got.dtype == expected.dtype
    assert torch.dist(got, exact) <= 1.15 * torch.dist(expected, exact)
    assert kernel_counts(ran)["gated_activation"] and not reasons(fused)


def test_two_threads_make_the_first_call(models):
    results = []
    threads = [threading.Thread(target=lambda: results.append(agree(*models))) for _ in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(results) == 2
    assert agree(*models) == WHOLE


def test_a_cuda_graph_replays_a_traced_model(cuda):
    model = ditfuse.accelerate(MyDiT(width=64, heads=2, depth=2).to(cuda))
    x, t = inputs_for(model)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = model(2 * x, t)
        with launches() as ran, torch.cuda.graph(graph):
            got = model(x, t)
    x *= 2
    graph.replay()
    assert torch.equal(got, expected)
    assert kernel_counts(ran) == WHOLE
