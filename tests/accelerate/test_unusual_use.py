"""What stock models happen to allow, which an accelerated one must allow too."""

import pytest
import torch
from diffusers.models.normalization import AdaLayerNormZeroSingle, FP32LayerNorm
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import ditfuse
from support.small_models import (
    assert_matches,
    build,
    each_diffusion_family,
    infer,
    infer_fused,
    output,
    randomize,
    relative_error,
)


@each_diffusion_family
def test_a_processor_that_inherits_its_code_is_fused(name):
    model, inputs = build(name)
    for module in model.modules():
        if hasattr(module, "processor") and hasattr(module, "set_processor"):
            module.set_processor(type("Configured", (type(module.processor),), {})())
    expected = infer(model, inputs)
    assert_matches(infer_fused(ditfuse.accelerate(model), inputs), expected)


@pytest.mark.parametrize("name", ["wan", "flux", "flux2", "qwen_image"])
def test_one_prompt_for_the_whole_batch(device, name):
    model, inputs = build(name, device)
    inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"][:1]
    inputs.pop("encoder_hidden_states_mask", None)
    expected = infer(model, inputs)
    assert_matches(infer_fused(ditfuse.accelerate(model), inputs), expected)


@pytest.mark.parametrize("path", ["attn1", "ffn"])
@pytest.mark.parametrize(
    "steer", [lambda y: y.float() + 0.1, lambda y: y.mean((0, 1), True)], ids=["wider", "averaged"]
)
def test_a_hook_may_change_an_update_s_dtype_or_shape(path, steer):
    model, inputs = build("wan", dtype=torch.bfloat16)
    model.blocks[0].get_submodule(path).register_forward_hook(lambda module, x, y: steer(y))
    expected = infer(model, inputs)
    got = infer_fused(ditfuse.accelerate(model), inputs)
    assert got.dtype == expected.dtype and relative_error(got, expected) < 0.02


@pytest.mark.parametrize("name", ["qwen_image", "hunyuan_video"])
@pytest.mark.parametrize("layer", ["to_q", "add_k_proj"])
def test_later_projections_see_a_hook_s_edit_of_their_input(device, name, layer):
    model, inputs = build(name, device, batch=1)
    attention = model.transformer_blocks[0].attn
    attention.get_submodule(layer).register_forward_pre_hook(lambda _, x: x[0].mul_(0.5))
    expected = infer(model, inputs)
    assert_matches(infer_fused(ditfuse.accelerate(model), inputs), expected)


def test_training_on_embeddings_made_in_inference_mode():
    model, inputs = build("qwen_image")
    with torch.inference_mode():
        inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"].clone()

    def gradient():
        return torch.autograd.grad(output(model, inputs).square().mean(), model.txt_norm.weight)[0]

    expected = gradient()
    ditfuse.accelerate(model)
    assert_matches(gradient(), expected)


def doubled_modulation(model):
    block = model.transformer_blocks[0]
    stock = block._modulate
    block._modulate = lambda *arguments: [2 * part for part in stock(*arguments)]


def no_text_norms(model):
    model.transformer_blocks[0].attn.norm_added_q = None


def unused_layer(model):
    model.transformer_blocks[0].attn.to_out.append(nn.Tanh())


@pytest.mark.parametrize(
    ("change", "reasons"),
    [
        (doubled_modulation, {"its _modulate was replaced"}),
        (no_text_norms, {"it projects the text without normalising it"}),
        (unused_layer, set()),
    ],
)
def test_surgery_on_one_block_is_followed(change, reasons):
    model, inputs = build("qwen_image")
    change(ditfuse.accelerate(model, trace=False))
    assert {entry.reason for entry in ditfuse.explain(model).stock} == reasons
    assert_matches(infer_fused(model, inputs), infer(ditfuse.restore(model), inputs))


def test_a_patched_helper_of_a_convolution_runs(monkeypatch):
    conv, x = ditfuse.accelerate(nn.Conv2d(3, 8, 2, 2)), torch.randn(2, 3, 4, 4)
    before, stock = conv(x), nn.Conv2d._conv_forward
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", lambda *arguments: -stock(*arguments))
    assert_matches(conv(x), -before)


@pytest.mark.parametrize("axes", [(0, 2, 3, 1), (0, 2, 1, 3)])
def test_a_norm_keeps_permuted_axes(axes):
    norm, x = randomize(LlamaRMSNorm(8)), torch.randn(2, 8, 3, 8).permute(axes)
    expected, got = norm(x), ditfuse.accelerate(norm)(x)
    assert_matches(got, expected)
    assert got.stride() == expected.stride()


def with_property(cls, name):
    def keep(module, value):
        module.kept = value

    return type(cls.__name__, (cls,), {name: property(lambda module: module.kept, keep)})


@pytest.mark.parametrize(
    ("cls", "unread"),
    [(nn.RMSNorm, "variance_epsilon"), (with_property(LlamaRMSNorm, "variance_epsilon"), "eps")],
)
def test_a_norm_uses_the_eps_that_its_code_reads(cls, unread):
    norm, x = randomize(cls(8, 1e-2)), 0.01 * torch.randn(2, 8)
    setattr(norm, unread, 1e-6)
    expected = norm(x)
    assert_matches(ditfuse.accelerate(norm)(x), expected)
    assert ditfuse.explain(norm).fused


def test_a_norm_s_axes_may_be_a_property():
    layer, inputs = AdaLayerNormZeroSingle(8), (torch.randn(2, 4, 8), torch.randn(2, 8))
    layer.norm = with_property(FP32LayerNorm, "normalized_shape")((4, 8), elementwise_affine=False)
    expected = layer(*inputs)[0]
    with pytest.warns(RuntimeWarning, match="fused nothing"):
        assert_matches(ditfuse.accelerate(layer, trace=False)(*inputs)[0], expected)


def test_a_norm_takes_a_nested_tensor():
    norm = randomize(nn.RMSNorm(8, 1e-6))
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)], layout=torch.jagged)
    expected = norm(x).values()
    assert_matches(ditfuse.accelerate(norm)(x).values(), expected)


@pytest.mark.filterwarnings("ignore:ditfuse.accelerate fused nothing")
@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (lambda: FP32LayerNorm(4).to(torch.float8_e4m3fn), torch.float32),
        (lambda: nn.Conv2d(3, 8, 2, 2, dtype=torch.complex64), torch.complex64),
    ],
)
def test_weights_of_other_dtypes_stay_stock(layer, dtype):
    layer, x = layer(), torch.randn(2, 3, 4, 4, dtype=dtype)
    expected = layer(x)
    assert torch.equal(ditfuse.accelerate(layer)(x), expected)
    assert "dtype" in ditfuse.explain(layer).stock[0].reason


def test_wan_without_a_norm_before_cross_attention(device):
    model, inputs = build("wan", device)
    for block in model.blocks:
        block.norm2 = nn.Identity()
    expected = infer(model, inputs)
    assert_matches(infer_fused(ditfuse.accelerate(model), inputs), expected)


@pytest.mark.parametrize("name", ["flux", "qwen_image"])
def test_float64_rotary_tables_still_reach_the_kernel(device, name):
    model, inputs = build(name, device)
    wide = torch.float64 if name == "flux" else torch.complex128
    model.pos_embed.register_forward_hook(lambda _, args, tables: tuple(t.to(wide) for t in tables))
    expected = infer(model, inputs)
    assert_matches(infer_fused(ditfuse.accelerate(model), inputs), expected)
