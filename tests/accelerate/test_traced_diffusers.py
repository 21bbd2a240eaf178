"""A traced diffusers model keeps its adapters, offloading, caches and parallelism."""

import copy

import diffusers
import peft
import pytest
import torch
from diffusers import hooks

import accelerate
import ditfuse
from support import catalogue
from support.call import launches
from support.ranks import on_two_ranks
from support.small_models import assert_matches, infer, kernel_counts, reasons

pytestmark = pytest.mark.usefixtures("captures")

LTX = "LTXVideoTransformer3DModel"


def test_diffusers_compiles_its_repeated_blocks_after_accelerate(device, compiler):
    stock, inputs = catalogue.build(LTX, device)
    fused = ditfuse.accelerate(copy.deepcopy(stock))
    fused.compile_repeated_blocks(backend="ditfuse", fullgraph=True)
    with launches() as ran:
        assert_matches(infer(fused, inputs), infer(stock, inputs))
    assert kernel_counts(ran)["residual_norm"]


def test_ltx_samples_share_their_rotary_tables_unless_their_positions_differ(device):
    stock, _ = catalogue.build(LTX, device)
    fused, x = ditfuse.accelerate(copy.deepcopy(stock)), torch.zeros(3, 24, 8, device=device)
    per_sample = torch.rand(3, 1, 1, 1, 1, device=device)
    for options, is_shared in (
        ({}, True),
        ({"rope_interpolation_scale": (0.3, 32, 32)}, True),
        ({"rope_interpolation_scale": (per_sample, 32, 32)}, False),
        ({"video_coords": torch.rand(3, 3, 24, device=device)}, False),
    ):
        tables = fused.rope(x, 2, 3, 4, **options)
        torch.testing.assert_close(tables, stock.rope(x, 2, 3, 4, **options))
        assert [table.stride(0) == 0 for table in tables] == [is_shared] * 2


def test_ltx_compiles_as_one_graph_with_its_shared_tables(device, compiler):
    stock, inputs = catalogue.build(LTX, device)
    fused = compiler(ditfuse.accelerate(copy.deepcopy(stock)), backend="eager")
    assert_matches(infer(fused, inputs), infer(stock, inputs))


def test_lora_at_any_scale(device, captures):
    stock, inputs = catalogue.build(LTX, device)
    fused = ditfuse.accelerate(copy.deepcopy(stock))

    def both(action=lambda model: None, **extra):
        for model in (stock, fused):
            torch.manual_seed(1)
            action(model)
        assert_matches(infer(fused, inputs | extra), infer(stock, inputs | extra))
        assert not reasons(fused)

    both()
    config = peft.LoraConfig(r=4, target_modules=["to_q", "to_out.0"], init_lora_weights=False)
    both(lambda model: model.add_adapter(config))
    for step in range(1, 16):
        both(attention_kwargs={"scale": step / 10})
    assert captures.call_count <= 4
    both(lambda model: model.disable_adapters())
    both(lambda model: model.unload_lora())


def offload(level):
    def enable(model):
        options = {"offload_type": level, "num_blocks_per_group": 1}
        hooks.apply_group_offloading(model, model.device, **options)

    return enable


def cache(model):
    hooks.apply_first_block_cache(model, diffusers.FirstBlockCacheConfig(threshold=10))
    model._diffusers_hook = hooks.HookRegistry.check_if_exists_or_initialize(model)


FEATURES = {
    "block_offload": (offload("block_level"), True),
    "cache": (cache, True),
    "leaf_offload": (offload("leaf_level"), False),
    "sequential_offload": (lambda model: accelerate.cpu_offload(model, model.device), False),
    "layerwise_casting": (
        lambda m: m.enable_layerwise_casting(torch.bfloat16, torch.float32),
        False,
    ),
}


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("feature", FEATURES)
def test_features_that_hook_the_model(device, feature, order):
    enable, stays_whole = FEATURES[feature]
    (stock, inputs), (fused, _) = (catalogue.build(LTX, device) for _ in range(2))
    enable(stock)
    for step in (enable, ditfuse.accelerate)[:: 1 if order == "before" else -1]:
        step(fused)
    for factor in (1, 0.9):
        call = inputs | {"hidden_states": factor * inputs["hidden_states"]}
        with stock.cache_context("step"), fused.cache_context("step"):
            assert_matches(infer(fused, call), infer(stock, call))
    reason = reasons(fused).get("transformer_blocks.0")
    assert reason is None if stays_whole else "has hooks" in reason


def split_the_tokens():
    # diffusers asks for an accelerator to give each rank; here both share the CPU.
    torch._C._get_accelerator = lambda: torch.device("cpu")
    torch.accelerator.device_count = lambda: 1
    model, inputs = catalogue.build(LTX, size=1)
    inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"][:, :8]
    inputs["encoder_attention_mask"] = None
    model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2))
    expected = infer(model, inputs)
    assert_matches(infer(ditfuse.accelerate(model), inputs), expected)
    assert not reasons(model), reasons(model)


def test_context_parallelism(tmp_path):
    on_two_ranks(split_the_tokens, tmp_path)
