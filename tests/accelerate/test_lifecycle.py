"""Accelerating, restoring, explaining, copying and saving; and code that is not what we know."""

import copy
import inspect
import io
import subprocess
import sys
import textwrap
from functools import wraps

import pytest
import torch
from diffusers import modular_pipelines
from diffusers.models.transformers import transformer_flux
from torch import nn

import ditfuse
from ditfuse.integrations.fusion import FUSIONS
from support.call import launches
from support.small_models import (
    assert_matches,
    blocks_of,
    build,
    each_family,
    fused_blocks,
    infer,
    infer_fused,
    kernel_counts,
)


def attributes(model):
    return [(type(module), dict(vars(module))) for module in model.modules()]


def reasons(model, kind):
    return {entry.reason for entry in ditfuse.explain(model).entries if entry.kind == kind}


@each_family
def test_restore_leaves_no_trace_and_a_second_call_changes_nothing(name):
    model, inputs = build(name)
    expected, before = infer(model, inputs), attributes(model)
    once = attributes(ditfuse.accelerate(model))
    assert attributes(ditfuse.accelerate(model)) == once != before
    assert ditfuse.restore(model) is model
    assert attributes(model) == before
    with launches() as ran:
        assert torch.equal(infer(model, inputs), expected)
    assert not ran and not ditfuse.explain(model).fused


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@each_family
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_accelerated_and_has_its_own_weights(device, name, duplicate):
    model, inputs = build(name, device)
    expected = infer(model, inputs)
    twin = duplicate(ditfuse.accelerate(model))
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_matches(infer_fused(twin, inputs), expected)
    assert torch.equal(infer(ditfuse.restore(twin), inputs), expected)


def test_a_pickle_opens_stock_where_its_fusion_is_gone(monkeypatch):
    norm, x = ditfuse.accelerate(nn.RMSNorm(8, 1e-6)), torch.randn(2, 8)
    monkeypatch.delitem(FUSIONS, "layers.torch_rms_norm")
    with launches() as ran:
        assert torch.equal(pickled(norm)(x), nn.functional.rms_norm(x, [8], eps=1e-6))
    assert not ran


@each_family
def test_moving_and_loading_are_followed(device, name):
    stock, inputs = build(name, device)
    model = ditfuse.accelerate(build(name, dtype=torch.bfloat16)[0])
    for parameter in model.parameters():
        parameter.data.normal_()
    model.to(device, torch.float32).load_state_dict(stock.state_dict(), assign=True)
    assert_matches(infer_fused(model, inputs), infer(stock, inputs))


@each_family
def test_saved_files_are_the_stock_model_s(tmp_path, name):
    model, _ = build(name)
    model.save_pretrained(tmp_path / "stock")
    ditfuse.accelerate(model).save_pretrained(tmp_path / "fused")
    stock, fused = (
        {f.name: f.read_bytes() for f in (tmp_path / d).iterdir()} for d in ("stock", "fused")
    )
    assert fused == stock


def test_nothing_to_fuse_warns_and_no_model_raises():
    with pytest.warns(RuntimeWarning, match="fused nothing in this Linear"):
        ditfuse.accelerate(nn.Linear(2, 2))
    for function in (ditfuse.accelerate, ditfuse.restore, ditfuse.explain):
        with pytest.raises(ValueError, match=f"ditfuse.{function.__name__}: .* got str"):
            function("a/model")


def test_a_modular_pipeline_with_nothing_loaded_is_told_so():
    pipe = modular_pipelines.FluxAutoBlocks().init_pipeline()
    with pytest.raises(ValueError, match="has no model loaded; call its load_components"):
        ditfuse.accelerate(pipe)


def test_the_libraries_are_not_imported():
    program = (
        "import sys, torch, ditfuse; ditfuse.accelerate(torch.nn.RMSNorm(4, 1e-6))(torch.ones(4));"
        "assert not {'diffusers', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def edited(function, old, new, folder):
    """The function as a later release might have it, in a file of its own."""
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source
    path = folder / "release.py"
    path.write_text(source.replace(old, new))
    defined = {}
    exec(compile(path.read_text(), str(path), "exec"), function.__globals__, defined)
    return defined[function.__name__]


CHANGES = {
    "block": (
        transformer_flux.FluxTransformerBlock,
        "forward",
        "(1 + scale_mlp",
        "(2 + scale_mlp",
        "FluxTransformerBlock",
    ),
    "processor": (
        transformer_flux.FluxAttnProcessor,
        "__call__",
        "attn.norm_k(key)",
        "attn.norm_q(key)",
        "FluxAttention",
    ),
    "helper": (
        transformer_flux,
        "apply_rotary_emb",
        "[-x_imag, x_real]",
        "[x_imag, -x_real]",
        "FluxAttention",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("accelerated_first", [False, True])
def test_changed_code_is_noticed_and_left_alone(monkeypatch, tmp_path, change, accelerated_first):
    owner, name, old, new, kind = CHANGES[change]
    (model, inputs), (stock, _) = build("flux"), build("flux")
    original = infer(stock, inputs)
    if accelerated_first:
        infer_fused(ditfuse.accelerate(model), inputs)
    monkeypatch.setattr(owner, name, edited(getattr(owner, name), old, new, tmp_path))
    expected = infer(stock, inputs)
    assert not torch.allclose(expected, original, atol=1e-2)
    if accelerated_first:  # The rewriter takes over.
        assert_matches(infer(model, inputs), expected)
        assert reasons(model, kind) == {None}
    assert_matches(infer(ditfuse.accelerate(model, trace=False), inputs), expected)
    assert all("ditfuse was tested against" in reason for reason in reasons(model, kind))


def test_code_that_is_reloaded_in_place_is_noticed(monkeypatch, tmp_path):
    owner, name, old, new, kind = CHANGES["block"]
    model, inputs = build("flux")
    before = infer_fused(ditfuse.accelerate(model, trace=False), inputs)
    function = getattr(owner, name)
    with monkeypatch.context() as patch:
        patch.setattr(function, "__code__", edited(function, old, new, tmp_path).__code__)
        assert not torch.allclose(infer(model, inputs), before, atol=1e-2)
    assert None not in reasons(model, kind)
    assert torch.equal(infer_fused(model, inputs), before) and reasons(model, kind) == {None}


def test_comments_and_layout_are_no_change(monkeypatch, tmp_path):
    block = transformer_flux.FluxTransformerBlock
    same = edited(block.forward, "(1 + scale_mlp", "(  # a remark\n(1) + scale_mlp", tmp_path)
    monkeypatch.setattr(block, "forward", same)
    assert reasons(ditfuse.accelerate(build("flux")[0]), block.__name__) == {None}


def test_a_decorated_or_overridden_forward_is_a_change(monkeypatch):
    model, _ = build("flux")

    class Longer(transformer_flux.FluxSingleTransformerBlock):
        def forward(self, **named):
            return super().forward(**named)

    for block in model.single_transformer_blocks:
        block.__class__ = Longer
    stock = transformer_flux.FluxTransformerBlock.forward
    monkeypatch.setattr(
        transformer_flux.FluxTransformerBlock,
        "forward",
        wraps(stock)(lambda *a, **k: stock(*a, **k)),
    )
    assert not fused_blocks(ditfuse.accelerate(model))


def test_a_patched_pytorch_layer_is_called(monkeypatch):
    model, inputs = build("flux")
    stock = nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", wraps(stock)(lambda self, x: stock(self, x) * 0.9))
    expected = infer(model, inputs)
    assert_matches(infer_fused(ditfuse.accelerate(model), inputs), expected)


@pytest.mark.parametrize("accelerated_first", [False, True])
def test_a_forward_of_the_user_s_own_is_kept(accelerated_first):
    model, inputs = build("wan")

    def halve(block):
        inner = block.forward
        block.forward = lambda *args: inner(*args) / 2

    stock = build("wan")[0]
    if accelerated_first:
        ditfuse.accelerate(model)
    for block in blocks_of(model) + blocks_of(stock):
        halve(block)
    expected = infer(stock, inputs)
    with launches() as ran:
        assert_matches(infer(ditfuse.accelerate(model), inputs), expected)
    assert (
        bool(kernel_counts(ran)["residual_norm"]) == bool(fused_blocks(model)) == accelerated_first
    )
    assert torch.equal(infer(ditfuse.restore(model), inputs), expected)
