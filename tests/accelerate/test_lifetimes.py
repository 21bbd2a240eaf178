"""Where a block's memory peaks, its fused forward has freed what it will not read again."""

import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import ditfuse
from ditfuse.integrations.families import vision_towers
from support.small_models import assert_matches, blocks_of, build, infer_fused, output


def last_block(name, device):
    model, inputs = build(name, device)
    return blocks_of(ditfuse.accelerate(model))[-1], lambda: infer_fused(model, inputs)


def watch_result(layer, held):
    layer.register_forward_hook(lambda _, args, y: held.append(weakref.ref(y.untyped_storage())))


def are_alive(held):
    return [storage() is not None for storage in held]


@pytest.mark.parametrize(
    ("name", "producer", "consumer"),
    [
        ("wan", "attn2", "ffn"),
        ("glm4v", "attn", "mlp"),
        ("glm4v", "mlp.gate_proj", "mlp.down_proj"),
        ("qwen2_5_vl", "mlp.up_proj", "mlp.down_proj"),
    ],
)
def test_a_result_is_freed_before_a_later_layer(device, name, producer, consumer):
    (block, run), held, seen = last_block(name, device), [], []
    watch_result(block.get_submodule(producer), held)
    block.get_submodule(consumer).register_forward_pre_hook(lambda *_: seen.append(are_alive(held)))
    run()
    assert seen == [[False]]


@pytest.mark.parametrize(("name", "mlp"), [("wan", "ffn"), ("qwen_image", "img_mlp")])
def test_an_mlp_s_input_is_freed_before_its_second_product(device, name, mlp):
    (block, run), held, seen = last_block(name, device), [], []
    up, _, down = block.get_submodule(mlp).net
    up.proj.register_forward_pre_hook(lambda _, x: held.append(weakref.ref(x[0].untyped_storage())))
    down.register_forward_pre_hook(lambda *_: seen.append(are_alive(held)))
    run()
    assert seen == [[False]]


@pytest.mark.parametrize("name", ["flux", "hunyuan_video"])
def test_unnormalised_q_and_k_are_freed_before_attention(device, name, monkeypatch):
    (block, run), held, seen = last_block(name, device), [], []
    watch_result(block.attn.to_q, held)
    watch_result(block.attn.to_k, held)
    stock = F.scaled_dot_product_attention

    def attention(*args, **kwargs):
        seen.append(are_alive(held))
        return stock(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    run()
    assert seen[-1] == [False, False]


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_tower_s_activation_overwrites_its_gate_unless_a_hook_saw_that(device, is_hooked):
    (block, run), kept = last_block("glm4v", device), []
    if is_hooked:
        block.mlp.gate_proj.register_forward_hook(lambda _, x, y: kept.extend([y, y.clone()]))
    with mock.patch.object(vision_towers, "silu_mul", wraps=ditfuse.silu_mul) as activation:
        run()
    assert ("out" in activation.call_args.kwargs) != is_hooked
    assert not is_hooked or torch.equal(*kept)


def test_flux2_frees_q_and_k_before_its_mlp(device, monkeypatch):
    (block, run), held, seen = last_block("flux2", device), [], []
    block.attn.to_out.register_forward_pre_hook(lambda *_: seen.append(are_alive(held)))
    stock = F.scaled_dot_product_attention

    def attention(query, key, *args, **kwargs):
        held[:] = [weakref.ref(x.untyped_storage()) for x in (query, key)]
        return stock(query, key, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    run()
    assert seen == [[False, False]]


@pytest.mark.parametrize(
    ("name", "mlp"),
    [("flux", "ff"), ("flux2", "ff"), ("hunyuan_video", "ff"), ("qwen_image", "img_mlp")],
)
def test_attention_s_result_is_freed_before_the_mlp(device, name, mlp):
    (model, inputs), held, seen = build(name, device), [], []
    block = ditfuse.accelerate(model).transformer_blocks[0]
    watch_result(block.attn.to_out[0], held)
    block.get_submodule(mlp).register_forward_pre_hook(lambda *_: seen.append(are_alive(held)))
    infer_fused(model, inputs)
    assert seen == [[False]]


@pytest.mark.parametrize(
    ("name", "wide", "last"),
    [("flux", "proj_mlp", "proj_out"), ("flux2", "attn.to_qkv_mlp_proj", "attn.to_out")],
)
def test_a_single_block_frees_its_wide_product_before_its_last(device, name, wide, last):
    (block, run), held, seen = last_block(name, device), [], []
    watch_result(block.get_submodule(wide), held)
    block.get_submodule(last).register_forward_pre_hook(lambda *_: seen.append(are_alive(held)))
    run()
    assert seen == [[False]]


@pytest.mark.parametrize("trained", [None, "proj_out"])
def test_flux_s_first_single_block_frees_its_copy_of_the_streams(device, trained):
    (model, inputs), held, seen = build("flux", device), [], []
    block = model.requires_grad_(False).single_transformer_blocks[0]
    if trained:
        block.get_submodule(trained).requires_grad_()
    expected = output(model, inputs)
    ditfuse.accelerate(model)
    block.norm.register_forward_pre_hook(
        lambda _, x: held.append(weakref.ref(x[0].untyped_storage()))
    )
    block.attn.register_forward_pre_hook(lambda *_: seen.append(are_alive(held)))
    result = output(model, inputs)
    assert seen == [[False]]
    assert_matches(result, expected)
    if trained:
        weight = block.get_submodule(trained).weight
        assert_matches(*(torch.autograd.grad(y.sum(), weight)[0] for y in (result, expected)))
