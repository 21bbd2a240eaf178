"""What people use beside `accelerate`, enabled before it and after it."""

import contextlib

import diffusers
import peft
import pytest
import torch
from diffusers import hooks
from diffusers.models.attention_dispatch import attention_backend
from diffusers.models.transformers import transformer_flux
from torch import nn
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode

import accelerate
import ditfuse
from support.call import launches
from support.small_models import (
    DIFFUSION,
    TOWERS,
    assert_matches,
    blocks_of,
    build,
    each_diffusion_family,
    each_family,
    infer,
    infer_fused,
    randomize,
    relative_error,
)

pytestmark = pytest.mark.parametrize("order", ["before", "after"])


def pair(name, device, order, enable, **options):
    """A stock and an accelerated model, each with the feature enabled, and their inputs."""
    models = []
    for accelerated in (False, True):
        model, inputs = build(name, device, **options)
        if accelerated and order == "after":
            ditfuse.accelerate(model)
        torch.manual_seed(1)
        enable(model)
        if accelerated and order == "before":
            ditfuse.accelerate(model)
        models.append(model)
    return *models, inputs


def check(name, device, order, enable, **proof):
    """The feature acts alike on both, and still does once the model is restored."""
    stock, fused, inputs = pair(name, device, order, enable)
    expected = infer(stock, inputs)
    assert_matches(infer_fused(fused, inputs, **proof), expected)
    with launches() as ran:
        assert torch.equal(infer(ditfuse.restore(fused), inputs), expected)
    assert not ran
    return fused, expected


def linears(model):
    return [path for path, module in model.named_modules() if type(module) is nn.Linear]


def add_lora(model):
    convolutions = [path for path, module in model.named_modules() if type(module) is nn.Conv3d]
    config = peft.LoraConfig(
        r=4, lora_alpha=2, target_modules=linears(model) + convolutions, init_lora_weights=False
    )
    if hasattr(model, "load_lora_adapter"):
        model.add_adapter(config)
    else:
        peft.inject_adapter_in_model(config, model)


@each_diffusion_family
def test_lora_load_scale_fuse_unload(device, name, order):
    stock, fused, inputs = pair(name, device, order, add_lora)
    base, scaled = (
        infer(*build(name, device)),
        "joint_attention_kwargs" if "flux" in name else "attention_kwargs",
    )

    def both(action=lambda model: None, **extra):
        action(stock), action(fused)
        expected = infer(stock, inputs | extra)
        assert_matches(infer_fused(fused, inputs | extra), expected)
        return expected

    loaded = both()
    assert relative_error(loaded, base) > 0.01
    assert relative_error(both(**{scaled: {"scale": 0.25}}), loaded) > 0.01
    assert_matches(both(lambda model: model.fuse_lora()), loaded)
    assert_matches(both(lambda model: (model.unfuse_lora(), model.unload_lora())), base)


@pytest.mark.parametrize("name", TOWERS)
def test_lora_on_a_tower(device, name, order):
    _, result = check(name, device, order, add_lora)
    assert relative_error(result, infer(*build(name, device))) > 0.01


class Int8Linear(nn.Linear):
    """As bitsandbytes' layers: still a Linear, but its weight is not the matrix."""

    def forward(self, x):
        return nn.functional.linear(x, self.weight.to(x.dtype) * self.step, self.bias)


class DoubledWeight(torch.Tensor):
    """As torchao's weights: a plain Linear whose tensor gives `linear` its own meaning."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.detach:
            return result.as_subclass(cls)
        return 2 * result if function is nn.functional.linear else result


def quantise(linear):
    linear.step = float(linear.weight.detach().abs().max()) / 127
    linear.weight = nn.Parameter((linear.weight / linear.step).round().to(torch.int8), False)
    linear.__class__ = Int8Linear


def subclass_weight(linear):
    linear.weight = nn.Parameter((linear.weight.detach() / 2).as_subclass(DoubledWeight), False)


@each_family
@pytest.mark.parametrize("convert", [quantise, subclass_weight])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_quantised_linears_are_called(device, name, order, convert, dtype):
    def enable(model):
        for block in blocks_of(model):
            for path in linears(block):
                convert(block.get_submodule(path))

    if dtype == torch.float32:
        check(name, device, order, enable)
    else:  # where the GELU epilogue would be taken
        exact_model, _, exact_inputs = pair(name, device, order, enable)
        stock, fused, inputs = pair(name, device, order, enable, dtype=dtype)
        exact = infer(exact_model, exact_inputs)
        assert relative_error(infer_fused(fused, inputs), exact) <= 1.15 * relative_error(
            infer(stock, inputs), exact
        )


@pytest.mark.parametrize(
    "name", ["wan", "wan_image", "flux", "flux2", "qwen_image", "hunyuan_video"]
)
def test_fused_qkv_projections(device, name, order):
    def enable(model):
        for block in blocks_of(model):
            for module in list(block.modules()):
                if hasattr(module, "fuse_projections"):
                    module.fuse_projections()
        for path, module in model.named_modules():
            if path.endswith("qkv"):  # so that reading the separate layers would show
                module.weight.data *= 1.5

    check(name, device, order, enable)
    check(name, device, order, lambda model: model.fuse_qkv_projections()) if name in (
        "wan",
        "flux",
        "flux2",
    ) else None


class WatchAttention(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.backends = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is nn.functional.scaled_dot_product_attention:
            self.backends.append(torch.nn.attention._cur_sdpa_kernel_backends())
        return function(*args, **(kwargs or {}))


@each_diffusion_family
@pytest.mark.parametrize("how", ["model", "context"])
def test_attention_backends(device, name, order, how):
    def enable(model):
        if how == "model":
            for module in model.modules():
                if hasattr(getattr(module, "processor", None), "_attention_backend"):
                    module.processor._attention_backend = "_native_math"

    stock, fused, inputs = pair(name, device, order, enable)
    with attention_backend("_native_math") if how == "context" else contextlib.nullcontext():
        with WatchAttention() as stock_calls:
            expected = infer(stock, inputs)
        with WatchAttention() as calls:
            assert_matches(infer_fused(fused, inputs), expected)
    assert calls.backends == stock_calls.backends and calls.backends[-1] == [SDPBackend.MATH]


@pytest.mark.parametrize("name", ["flux", "flux2"])
def test_an_attention_mask_passed_through_the_model(device, name, order):
    stock, fused, inputs = pair(name, device, order, lambda model: None)
    mask = (torch.arange(30, device=device) % 3 > 0).expand(2, 1, 1, 30).contiguous()
    masked = inputs | {"joint_attention_kwargs": {"attention_mask": mask}}
    expected = infer(stock, masked)
    assert relative_error(expected, infer(stock, inputs)) > 0.01
    assert_matches(infer_fused(fused, masked), expected)


@pytest.mark.parametrize("name", ["flux", "qwen_image"])
def test_controlnet_residuals(device, name, order):
    stock, fused, inputs = pair(name, device, order, lambda model: None)
    names = ["controlnet_block_samples", "controlnet_single_block_samples"][: 1 + (name == "flux")]
    inputs |= {name: list(torch.randn(2, 2, 24, 64, device=device)) for name in names}
    assert_matches(infer_fused(fused, inputs), infer(stock, inputs))


CACHES = {
    "first block": lambda: diffusers.FirstBlockCacheConfig(threshold=1e9),
    "taylor": lambda: diffusers.TaylorSeerCacheConfig(
        cache_interval=9, disable_cache_before_step=1, taylor_factors_dtype=torch.float32
    ),
    "pyramid": lambda: diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=9, current_timestep_callback=lambda: 500
    ),
}


@pytest.mark.parametrize(
    ("name", "cache"),
    [
        *((name, "first block") for name in DIFFUSION if name != "flux2"),
        ("flux", "taylor"),
        ("flux", "pyramid"),
        ("wan", "pyramid"),
    ],
)
def test_caching_hooks_still_skip(device, name, order, cache):
    stock, fused, inputs = pair(
        name, device, order, lambda model: model.enable_cache(CACHES[cache]())
    )
    steps = [inputs | {"hidden_states": inputs["hidden_states"] * k} for k in (1, 0.8, 0.6, 0.4)]
    with stock.cache_context("steps"), fused.cache_context("steps"):
        for step in steps:
            cached = infer(stock, step)
            assert_matches(infer_fused(fused, step, ["norm"]), cached)
    stock.disable_cache(), fused.disable_cache()
    uncached = infer(stock, steps[-1])
    assert relative_error(cached, uncached) > 0.01
    assert_matches(infer_fused(fused, steps[-1]), uncached)


def test_layer_skipping(device, order):
    config = hooks.LayerSkipConfig([0], fqn="blocks")
    _, result = check("wan", device, order, lambda model: hooks.apply_layer_skip(model, config))
    assert relative_error(result, infer(*build("wan", device))) > 0.01


@each_diffusion_family
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@pytest.mark.parametrize("prefetch", [False, True])
def test_group_offload(device, name, order, level, prefetch):
    if prefetch and device == "cpu":
        pytest.skip("prefetching needs a CUDA stream")

    def enable(model):
        model.cpu().enable_group_offload(
            torch.device(device), offload_type=level, num_blocks_per_group=1, use_stream=prefetch
        )

    stock, fused, inputs = pair(name, device, order, enable)
    expected = infer(stock, inputs)
    for _ in range(2):  # the first call records the order in which to prefetch
        assert_matches(infer_fused(fused, inputs, ["norm"]), expected)
    assert all(p.is_cpu for p in blocks_of(fused)[-1].parameters())


@each_family
def test_sequential_offload(device, name, order):
    def enable(model):
        for block in blocks_of(model):
            accelerate.cpu_offload(block, torch.device(device))

    # The weighted norms have hooks, so they are called, and fused as layers of their own.
    programs = ["qk_norm_rope"] if name in TOWERS else ["rmsnorm", "residual_norm"]
    fused, _ = check(name, device, order, enable, programs=programs)
    assert all(p.is_meta for p in blocks_of(fused)[0].parameters())


@each_diffusion_family
def test_layerwise_casting(device, name, order):
    check(
        name,
        device,
        order,
        lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
    )


@each_family
def test_a_hook_on_any_one_module_is_called(name, order):
    """For each module of a block in turn: fusing past it would lose the hook's effect."""
    stock, fused, inputs = pair(name, "cpu", order, lambda model: None)
    firsts = {type(block): block for block in reversed(blocks_of(stock))}.values()
    paths = [
        path
        for path, module in stock.named_modules()
        if any(module in block.modules() for block in firsts)
    ]
    for path in paths:
        with contextlib.ExitStack() as stack:
            for model in (stock, fused):
                stack.enter_context(
                    model.get_submodule(path).register_forward_hook(
                        lambda _, args, out: (
                            out + 0.25 if torch.is_tensor(out) else tuple(x + 0.25 for x in out)
                        )
                    )
                )
            assert_matches(infer(fused, inputs), infer(stock, inputs))


def test_global_hooks_see_every_module(order):
    stock, fused, inputs = pair("flux", "cpu", order, lambda model: None)
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        infer(stock, inputs), infer(fused, inputs)
    assert sorted(map(str, seen[: len(seen) // 2])) == sorted(map(str, seen[len(seen) // 2 :]))


@each_diffusion_family
def test_the_user_s_own_processor_runs(device, name, order):
    def enable(model):
        def halved(processor):
            class Halved(type(processor)):
                def __call__(
                    self, attn, x, *args, image_rotary_emb=None, encoder_hidden_states=None, **named
                ):
                    named |= {
                        k: v
                        for k, v in {
                            "image_rotary_emb": image_rotary_emb,
                            "encoder_hidden_states": encoder_hidden_states,
                        }.items()
                        if v is not None
                    }
                    return super().__call__(attn, x / 2, *args, **named)

            return Halved()

        for block in blocks_of(model):
            for module in block.modules():
                if hasattr(module, "processor"):
                    module.set_processor(halved(module.processor))

    stock, fused, inputs = pair(name, device, order, enable)
    expected = infer(stock, inputs)
    if order == "after":
        assert_matches(infer_fused(fused, inputs, programs=["residual_norm"]), expected)
    ditfuse.accelerate(fused, trace=False)
    assert_matches(infer_fused(fused, inputs, programs=["residual_norm", "rmsnorm"]), expected)
    report = ditfuse.explain(fused)
    assert "its processor, Halved, is not one" in str(report)


def test_an_ip_adapter(device, order):
    def enable(model):
        for block in model.transformer_blocks:
            processor = transformer_flux.FluxIPAdapterAttnProcessor(64, 8)
            block.attn.set_processor(randomize(processor).to(device))

    stock, fused, inputs = pair("flux", device, order, enable)
    inputs["joint_attention_kwargs"] = {"ip_hidden_states": [torch.randn(2, 4, 8, device=device)]}
    assert_matches(infer_fused(fused, inputs), infer(stock, inputs))
