"""`explain` against the launch counters, and stock code wherever no kernel would run."""

import contextlib
import warnings
from collections import Counter

import diffusers
import pytest
import torch
from torch import nn

import accelerate
import ditfuse
from ditfuse import _C
from ditfuse._core import extension
from support.call import Allocations, launches
from support.small_models import (
    TOWERS,
    blocks_of,
    build,
    each_diffusion_family,
    each_family,
    each_model,
    fused_blocks,
    infer,
    output,
)


@contextlib.contextmanager
def launches_by_module(model):
    """Counts each launch for the innermost module that was running. Hooks would prevent fusing."""
    counts, call = Counter(), nn.Module._call_impl

    def counted(module, *args, **kwargs):
        before = sum(_C.launch_counts().values()) - counts.total()
        result = call(module, *args, **kwargs)
        counts[paths.get(module)] += sum(_C.launch_counts().values()) - counts.total() - before
        return result

    paths = {module: path for path, module in model.named_modules()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.Module, "_call_impl", counted)
        yield counts


def assert_true_report(model, run):
    with launches_by_module(model) as counts:
        run()
    report = ditfuse.explain(model)
    fused = {entry.path for entry in report.fused}
    # A module that was never called had its work done in its parent's kernel.
    bypassed = {path for path in fused - set(counts) if counts[path.rpartition(".")[0]]}
    assert fused - bypassed == {path for path, count in counts.items() if count}
    listed = {model.get_submodule(entry.path) for entry in report.entries}
    assert set(blocks_of(model)) <= listed
    return report


@pytest.fixture
def unserved(monkeypatch):
    monkeypatch.setattr(extension, "_probe", lambda device: "this build has no kernels for it")
    extension.kernel_devices.clear()


@each_model
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fused_modules_are_those_that_launch(device, name, dtype):
    model, inputs = build(name, device, dtype)
    predicted = ditfuse.explain(ditfuse.accelerate(model, trace=False))
    report = assert_true_report(model, lambda: infer(model, inputs))
    assert not report.stock or "hunyuan" in name  # whose text refiner has another processor
    # Only a call shows whether a convolution's input needs gathering.
    assert all("Conv" in entry.kind for entry in set(report.entries) - set(predicted.entries))
    assert_true_report(model, lambda: output(model, inputs))


@each_model
def test_under_autocast(device, name):
    model, inputs = build(name, device)
    with torch.autocast(device, torch.bfloat16):
        assert assert_true_report(ditfuse.accelerate(model), lambda: infer(model, inputs)).fused


@each_model
@pytest.mark.parametrize("offload", ["sequential", "leaf_level"])
def test_under_offload(device, name, offload):
    model, inputs = build(name, device)
    if offload == "sequential":
        for block in blocks_of(model):
            accelerate.cpu_offload(block, torch.device(device))
    else:
        # GLM-4V reads its position embedding without calling it, so that cannot be offloaded.
        for part in blocks_of(model) if name == "glm4v" else [model]:
            diffusers.hooks.apply_group_offloading(part.cpu(), device, offload_type=offload)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ditfuse.accelerate(model)
    assert_true_report(model, lambda: infer(model, inputs))
    # The towers' blocks have nothing to fuse but their weighted norms, which the hooks are on.
    assert name in TOWERS or len(fused_blocks(model)) == len(blocks_of(model))


@each_diffusion_family
def test_under_layerwise_casting(device, name):
    model, inputs = build(name, device)
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    assert_true_report(ditfuse.accelerate(model), lambda: infer(model, inputs))
    assert len(fused_blocks(model)) == len(blocks_of(model))


@each_model
@pytest.mark.parametrize("cause", ["device", "float64"])
def test_stock_code_runs_where_no_kernel_would(device, name, cause, request):
    model, inputs = build(name, device, torch.float64 if cause == "float64" else torch.bfloat16)
    if cause == "device":
        request.getfixturevalue("unserved")
    infer(model, inputs)  # fills the model's own caches
    with Allocations() as stock:
        expected = infer(model, inputs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ditfuse.accelerate(model)
    report = assert_true_report(model, lambda: infer(model, inputs))
    with Allocations() as accelerated:
        result = infer(model, inputs)
    assert sum(accelerated.sizes) <= sum(stock.sizes)
    if cause == "device":
        assert torch.equal(result, expected) and accelerated.sizes == stock.sizes
        assert not report.fused and "no kernels for it" in str(report)
        assert "fused nothing" in str(caught[0].message)
    else:  # The timestep embedding has a kernel for float64, and Wan's norms get float32.
        assert {entry.kind for entry in report.fused} <= {"Timesteps", "FP32LayerNorm"}


@each_family
def test_stock_code_runs_under_torch_func(name):
    model, inputs = build(name)

    def gradient():
        loss = lambda x: output(model, inputs | {"hidden_states": x}).sum()  # noqa: E731
        return torch.func.grad(loss)(inputs["hidden_states"])

    expected = gradient()
    ditfuse.accelerate(model)
    with launches() as ran:
        assert torch.equal(gradient(), expected)
    assert not ran and "torch.func" in str(ditfuse.explain(model))


def test_vmap_of_a_convolution_on_a_transposed_input(device):
    conv, x = nn.Conv2d(3, 4, 2, 2).to(device), torch.randn(5, 2, 3, 4, 6, device=device).mT
    expected = torch.vmap(conv)(x)
    assert torch.equal(torch.vmap(ditfuse.accelerate(conv))(x), expected)


def reason(module):
    (entry,) = ditfuse.explain(module).entries
    return entry.reason


def test_a_layer_reports_its_last_call(device):
    norm, x = ditfuse.accelerate(nn.RMSNorm(8, device=device)), torch.randn(8, 8, device=device)
    with torch.autocast(device):
        assert "autocast" in reason(norm)
        norm(x)
    assert "autocast" in reason(norm)
    norm(x)
    assert reason(norm) is None
    norm(x.T)
    assert "permuted" in reason(norm)
    assert reason(ditfuse.accelerate(norm)) is None


def test_a_replaced_forward_is_stock_until_it_calls_ours():
    norm, x = ditfuse.accelerate(nn.RMSNorm(8)), torch.randn(2, 8)
    ours = norm.forward
    for forward, calls_ours in ((torch.neg, False), (lambda x: -ours(x), True), (abs, False)):
        norm.forward = forward
        assert "forward was replaced" in reason(norm)
        norm(x)
        assert (reason(norm) is None) == calls_ours


def test_counts_and_reasons_are_printed():
    model, _ = build("flux")
    assert "accelerate has not been called on it" in str(ditfuse.explain(model))
    ditfuse.accelerate(model).transformer_blocks[1].norm2.register_forward_hook(print)
    fused, stock = str(ditfuse.explain(model)).split("Stock:")
    assert "2  FluxSingleTransformerBlock (single_transformer_blocks.0, ...)" in fused
    assert (
        " ".join(stock.split())
        == "1 FluxTransformerBlock (transformer_blocks.1) its norm2 has hooks"
    )


def stock_kinds(model):
    return Counter(entry.kind for entry in ditfuse.explain(model).stock)


def test_the_blocks_of_an_unknown_transformer_are_named():
    with torch.device("meta"):
        model = diffusers.SD3Transformer2DModel(num_layers=3)
    assert stock_kinds(ditfuse.accelerate(model))["JointTransformerBlock"] == 3


def test_a_unet_with_only_its_timesteps_fused_warns():
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel()
    # PyTorch's own class would be fused by itself, even in blocks that have no values to trace.
    subclass = type("OwnGroupNorm", (nn.GroupNorm,), {})
    for module in unet.modules():
        if isinstance(module, nn.GroupNorm):
            module.__class__ = subclass
    with pytest.warns(RuntimeWarning, match="fused nothing in the repeated blocks"):
        ditfuse.accelerate(unet)
    assert [entry.kind for entry in ditfuse.explain(unet).fused] == ["Timesteps"]
    kinds = stock_kinds(unet)
    assert (kinds["ResnetBlock2D"], kinds["BasicTransformerBlock"]) == (22, 16)
    assert "GEGLU" not in kinds


def test_blocks_that_no_model_declares_are_named():
    class Mlp(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 3)
    assert stock_kinds(layers) == {"TransformerEncoderLayer": 3}
    pairs = nn.ModuleList(nn.ModuleList([nn.LayerNorm(4), Mlp()]) for _ in range(2))
    assert stock_kinds(pairs) == {"Mlp": 2}
