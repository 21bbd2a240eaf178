"""Small real instances of every family, with weights that hide nothing."""

import dataclasses
from collections import Counter

import diffusers
import pytest
import torch
import transformers

import ditfuse
from bench.zoo import MODELS, cast, cast_inputs
from support.call import launches


def _small(name, grid=(2, 4, 3), text_tokens=6, **config):
    spec = MODELS[name]
    return dataclasses.replace(
        spec, config=spec.config | config, grid=grid, text_tokens=text_tokens
    )


_DIT = {"num_attention_heads": 4, "attention_head_dim": 16, "num_layers": 2}
_WAN = _DIT | {"ffn_dim": 96, "text_dim": 24, "freq_dim": 32, "rope_max_seq_len": 32}
_TOKENS = _DIT | {"in_channels": 16, "joint_attention_dim": 24, "axes_dims_rope": (4, 6, 6)}
_HUNYUAN = _DIT | {
    "num_single_layers": 2,
    "num_refiner_layers": 1,
    "text_embed_dim": 24,
    "pooled_projection_dim": 8,
    "rope_axes_dim": (4, 6, 6),
}
_TOWER = {
    "depth": 2,
    "hidden_size": 64,
    "num_heads": 4,
    "intermediate_size": 44,
    "out_hidden_size": 48,
    "patch_size": 4,
}

SMALL = {
    "wan": _small("wan", **_WAN),
    "wan_image": _small("wan", text_tokens=512, image_dim=8, added_kv_proj_dim=64, **_WAN),
    "wan_per_token": _small("wan_5b", **_WAN),
    "flux": _small("flux", num_single_layers=2, pooled_projection_dim=8, **_TOKENS),
    "flux2": _small("flux2", num_single_layers=2, **_TOKENS | {"axes_dims_rope": (4, 4, 4, 4)}),
    "qwen_image": _small("qwen_image", out_channels=4, **_TOKENS),
    "qwen_edit": _small("qwen_image", out_channels=4, zero_cond_t=True, **_TOKENS),
    "hunyuan_video": _small("hunyuan_video", **_HUNYUAN),
    "hunyuan_replace": _small("hunyuan_video", image_condition_type="token_replace", **_HUNYUAN),
    # With fewer tokens, the ratio of its 16-bit error to stock's varies by a tenth by chance.
    "glm4v": _small("glm4v", (1, 16, 16), image_size=32, **_TOWER),
    "qwen2_5_vl": _small(
        "qwen2_5_vl", (1, 4, 8), window_size=16, fullatt_block_indexes=[1], **_TOWER
    ),
    "qwen3_vl": _small(
        "qwen3_vl", (1, 4, 8), num_position_embeddings=16, deepstack_visual_indexes=[0], **_TOWER
    ),
}
TOWERS = ["glm4v", "qwen2_5_vl", "qwen3_vl"]
DIFFUSION = ["wan", "flux", "flux2", "qwen_image", "hunyuan_video"]

each_model = pytest.mark.parametrize("name", SMALL)
each_family = pytest.mark.parametrize("name", DIFFUSION + TOWERS)
each_diffusion_family = pytest.mark.parametrize("name", DIFFUSION)


def randomize(model):
    """No norm weight stays 1 and no bias 0, and every value is one that bfloat16 holds."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("weight") and parameter.dim() > 1:
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            else:
                parameter.normal_(float(name.endswith("weight")), 0.3)
            parameter.copy_(parameter.bfloat16())
    return model


def build(name, device="cpu", dtype=torch.float32, batch=2):
    """A model and its inputs, the same at every call."""
    torch.manual_seed(0)
    spec = SMALL[name]
    model = cast(randomize(spec.build(torch.float32)), dtype).to(device)
    inputs = cast_inputs(cast_inputs(spec.inputs(model, batch), torch.bfloat16), dtype)
    return model, {k: v.to(device) if torch.is_tensor(v) else v for k, v in inputs.items()}


def pipeline():
    transformer, _ = build("wan")
    encoder = transformers.UMT5EncoderModel(
        transformers.UMT5Config(
            vocab_size=300, d_model=24, d_kv=8, d_ff=32, num_layers=2, num_heads=2
        )
    )
    pipe = diffusers.WanPipeline(
        tokenizer=transformers.ByT5Tokenizer(extra_ids=0),
        text_encoder=randomize(encoder).eval(),
        transformer=transformer,
        vae=diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1).eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def output(model, inputs):
    if "grid_thw" in inputs:
        return model(**inputs).pooler_output
    return model(**inputs, return_dict=False)[0]


def infer(model, inputs):
    with torch.no_grad():
        return output(model, inputs)


def relative_error(got, expected):
    return float(torch.dist(got.double(), expected.double()) / expected.double().norm())


def assert_matches(got, expected):
    """The bound for float32: 1e-4 of the norm, and for each element 1e-4 of the largest."""
    got, expected = got.detach(), expected.detach()
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
    assert relative_error(got, expected) <= 1e-4


def fused_blocks(model):
    return [entry for entry in ditfuse.explain(model).fused if entry.kind.endswith("Block")]


def blocks_of(model):
    return [
        *getattr(model, "blocks", ()),
        *getattr(model, "transformer_blocks", ()),
        *getattr(model, "single_transformer_blocks", ()),
    ]


def kernel_counts(ran):
    """Launches by program, whatever the device and the tile."""
    counts = Counter()
    for variant, count in ran.items():
        counts[variant.split("/")[1].removesuffix("+tables")] += count
    return counts


def infer_fused(model, inputs, programs=("norm", "residual_norm", "qk_norm_rope")):
    """`infer`, with proof that blocks and attention ran on our kernels."""
    with launches() as ran:
        result = infer(model, inputs)
    assert set(programs) <= set(kernel_counts(ran))
    return result
