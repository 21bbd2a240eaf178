"""The steps of a UNet that lie between its residual blocks and its transformer blocks."""

import pickle

import diffusers
import peft
import pytest
import torch
from torch.utils._pytree import tree_map

import ditfuse
from support import catalogue
from support.call import launches
from support.small_models import assert_matches, kernel_counts, randomize

SDXL = "UNet2DConditionModel/sdxl"


def fused_kinds(model):
    return {entry.kind for entry in ditfuse.explain(model).fused}


def assert_matches_float64(model, inputs):
    """Returns the accelerated model, which has been called."""
    wide = tree_map(
        lambda x: x.double() if torch.is_tensor(x) and x.is_floating_point() else x, inputs
    )
    (exact,) = catalogue.run(model.double(), wide)
    (stock,) = catalogue.run(model.float(), inputs)
    (got,) = catalogue.run(ditfuse.accelerate(model), inputs)
    assert_matches(got.double(), exact)
    assert got.stride() == stock.stride()
    return model


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@torch.no_grad()
def test_transformers_and_upsamplers_are_fused(device, exact_convolutions, batch, layout):
    model, inputs = catalogue.build(SDXL, device, batch=batch)
    assert_matches_float64(model.to(memory_format=layout), inputs)
    assert {"Transformer2DModel", "Upsample2D", "BasicTransformerBlock"} <= fused_kinds(model)
    with launches() as ran:
        catalogue.run(model, inputs)
    assert kernel_counts(ran)["upsample"] == 1


@torch.no_grad()
def test_a_prompt_mask_and_a_lora_on_the_projections(device, exact_convolutions):
    model, inputs = catalogue.build(SDXL, device)
    config = peft.LoraConfig(r=4, target_modules=["proj_in", "proj_out"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)
    tokens = inputs["encoder_hidden_states"].shape[1]
    mask = torch.arange(tokens) < torch.tensor([[2], [tokens]])
    assert_matches_float64(model, inputs | {"encoder_attention_mask": mask.to(device)})
    assert "Transformer2DModel" in fused_kinds(model)


@pytest.fixture
def transformer(device):
    """A transformer inside a model, and an image that is not square."""
    settings = {"in_channels": 32, "norm_num_groups": 8, "use_linear_projection": True}
    model = torch.nn.ModuleList([diffusers.Transformer2DModel(2, 24, **settings)])
    return randomize(model.eval()).to(device), torch.randn(2, 32, 5, 7, device=device)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@torch.no_grad()
def test_the_transformer_returns_the_stock_strides(transformer, layout):
    model, x = transformer
    x = x.contiguous(memory_format=layout)
    (expected,) = model[0](x, return_dict=False)
    reopened = pickle.loads(pickle.dumps(ditfuse.accelerate(model, trace=False)))
    with launches() as ran:
        (got,) = reopened[0](x, return_dict=False)
    assert kernel_counts(ran)["gather"]
    assert_matches(got, expected)
    assert got.stride() == expected.stride()


@pytest.mark.parametrize("case", ["gradients", "output object", "mask of two axes"])
def test_other_calls_of_the_transformer_run_stock(transformer, case):
    model, x = transformer
    options = {"return_dict": case == "output object"}
    if case == "mask of two axes":
        options["attention_mask"] = (torch.rand(2, 35, device=x.device) < 0.5).float()
    with torch.set_grad_enabled(case == "gradients"):
        expected = model[0](x, **options)
        got = ditfuse.accelerate(model, trace=False)[0](x, **options)
    assert type(got) is type(expected) and got[0].requires_grad == expected[0].requires_grad
    assert_matches(got[0], expected[0])
    assert "Transformer2DModel" not in fused_kinds(model)
