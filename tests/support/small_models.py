"""Small instances of every supported model, with weights that leave no mistake invisible."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import diffusers
import pytest
import torch
import transformers

import ditfuse
from support.call import launches

GRID = FRAMES, HEIGHT, WIDTH = 2, 4, 3  # of a diffusion model's image or video, in tokens
TEXT_TOKENS = 6
# The inputs that follow the model's dtype. Timesteps, positions and masks keep their own.
ACTIVATIONS = (
    "hidden_states",
    "encoder_hidden_states",
    "encoder_hidden_states_image",
    "pooled_projections",
)


class SmallModel(NamedTuple):
    make: Callable  # takes the entries of `config` as keywords
    make_inputs: Callable  # takes the model's own config and the batch size
    config: dict


def _noise_levels(batch):
    """Models multiply these by 1000 in their own dtype, which is exact for powers of two."""
    return 0.5 ** torch.arange(1, batch + 1)


def _prompt_mask(batch):
    """Each sample's prompt is one token shorter than the one before."""
    return torch.arange(TEXT_TOKENS) < TEXT_TOKENS - torch.arange(batch)[:, None]


def _video_inputs(config, batch, text_width, text_tokens=TEXT_TOKENS):
    return {
        "hidden_states": torch.randn(batch, config.in_channels, FRAMES, 2 * HEIGHT, 2 * WIDTH),
        "encoder_hidden_states": torch.randn(batch, text_tokens, text_width),
        "timestep": 1000 * _noise_levels(batch),
    }


def _wan_inputs(config, batch):
    if not config.image_dim:
        return _video_inputs(config, batch, config.text_dim)
    # With an image, Wan's attention takes the last 512 context tokens to be the text.
    inputs = _video_inputs(config, batch, config.text_dim, text_tokens=512)
    return inputs | {"encoder_hidden_states_image": torch.randn(batch, 257, config.image_dim)}


def _wan_per_token_inputs(config, batch):
    """The first frame is a clean conditioning image, so its tokens have timestep 0."""
    inputs = _wan_inputs(config, batch)
    is_noised = torch.arange(math.prod(GRID)) >= HEIGHT * WIDTH
    return inputs | {"timestep": inputs["timestep"][:, None] * is_noised}


def _hunyuan_inputs(config, batch):
    return _video_inputs(config, batch, config.text_embed_dim) | {
        "encoder_attention_mask": _prompt_mask(batch),
        "pooled_projections": torch.randn(batch, config.pooled_projection_dim),
        "guidance": torch.full((batch,), 6000.0),
    }


def _image_inputs(config, batch):
    return {
        "hidden_states": torch.randn(batch, math.prod(GRID), config.in_channels),
        "encoder_hidden_states": torch.randn(batch, TEXT_TOKENS, config.joint_attention_dim),
        "timestep": _noise_levels(batch),
    }


def _flux_inputs(config, batch):
    positions = torch.cartesian_prod(*map(torch.arange, GRID)).float()
    axes = len(config.axes_dims_rope)
    ids = {
        "img_ids": torch.nn.functional.pad(positions, (0, axes - 3)),
        "txt_ids": torch.arange(TEXT_TOKENS)[:, None] * torch.eye(axes)[-1],
    }
    inputs = _image_inputs(config, batch) | ids | {"guidance": torch.full((batch,), 4.0)}
    if "pooled_projection_dim" in config:
        return inputs | {"pooled_projections": torch.randn(batch, config.pooled_projection_dim)}
    # FLUX.2 has no pooled prompt, and gives each sample its own positions.
    return inputs | {name: value.expand(batch, -1, -1) for name, value in ids.items()}


def _qwen_inputs(config, batch):
    """The frames after the first stand for the reference images of an edit."""
    return _image_inputs(config, batch) | {
        "encoder_hidden_states_mask": _prompt_mask(batch) if batch > 1 else None,
        "img_shapes": [[(1, HEIGHT, WIDTH)] * FRAMES] * batch,
    }


def _tower(package, class_name, height, width, **config):
    """A vision tower whose input is packed images, each two patches taller than the one before."""

    def make(**config):
        module = getattr(getattr(transformers.models, package), f"modeling_{package}")
        cls = getattr(module, class_name)
        return cls(cls.config_class(attn_implementation="sdpa", **config))

    def make_inputs(config, batch):
        grids = [(1, height + 2 * i, width) for i in range(batch)]
        patch = config.in_channels * config.temporal_patch_size * config.patch_size**2
        pixels = torch.randn(sum(map(math.prod, grids)), patch)
        return {"hidden_states": pixels, "grid_thw": torch.tensor(grids)}

    return SmallModel(make, make_inputs, _TOWER | config)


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

_FLUX = _TOKENS | {"num_single_layers": 2}
_QWEN = _TOKENS | {"out_channels": 4}

_wan = partial(SmallModel, diffusers.WanTransformer3DModel)
_qwen = partial(SmallModel, diffusers.QwenImageTransformer2DModel, _qwen_inputs)
_hunyuan = partial(SmallModel, diffusers.HunyuanVideoTransformer3DModel, _hunyuan_inputs)

SMALL = {
    "wan": _wan(_wan_inputs, _WAN),
    "wan_image": _wan(_wan_inputs, _WAN | {"image_dim": 8, "added_kv_proj_dim": 64}),
    "wan_per_token": _wan(_wan_per_token_inputs, _WAN | {"in_channels": 48, "out_channels": 48}),
    "flux": SmallModel(
        diffusers.FluxTransformer2DModel,
        _flux_inputs,
        _FLUX | {"guidance_embeds": True, "pooled_projection_dim": 8},
    ),
    "flux2": SmallModel(
        diffusers.Flux2Transformer2DModel, _flux_inputs, _FLUX | {"axes_dims_rope": (4, 4, 4, 4)}
    ),
    "qwen_image": _qwen(_QWEN),
    "qwen_edit": _qwen(_QWEN | {"zero_cond_t": True}),
    "hunyuan_video": _hunyuan(_HUNYUAN),
    "hunyuan_replace": _hunyuan(_HUNYUAN | {"image_condition_type": "token_replace"}),
    # With fewer tokens, the ratio of its 16-bit error to the stock model's varies by 10% by chance.
    "glm4v": _tower("glm4v", "Glm4vVisionModel", 16, 16, image_size=32),
    "qwen2_5_vl": _tower(
        "qwen2_5_vl",
        "Qwen2_5_VisionTransformerPretrainedModel",
        4,
        8,
        window_size=16,
        fullatt_block_indexes=[1],
    ),
    "qwen3_vl": _tower(
        "qwen3_vl",
        "Qwen3VLVisionModel",
        4,
        8,
        num_position_embeddings=16,
        deepstack_visual_indexes=[0],
    ),
}
TOWERS = ["glm4v", "qwen2_5_vl", "qwen3_vl"]
DIFFUSION = ["wan", "flux", "flux2", "qwen_image", "hunyuan_video"]

each_model = pytest.mark.parametrize("name", SMALL)
each_family = pytest.mark.parametrize("name", DIFFUSION + TOWERS)
each_diffusion_family = pytest.mark.parametrize("name", DIFFUSION)


def randomize(model):
    """Moves norm weights away from 1 and biases from 0, to values that bfloat16 holds exactly."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("weight") and parameter.dim() > 1:
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            else:
                parameter.normal_(float(name.endswith("weight")), 0.3)
            parameter.copy_(parameter.bfloat16())
    return model


def cast(model, dtype):
    """Casts the parameters as `from_pretrained` does, which leaves some of them in float32."""
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(torch.float32 if kept & set(name.split(".")) else dtype)
    return model


def build(name, device="cpu", dtype=torch.float32, batch=2):
    """Returns a model and its inputs, with the same values at every call and in every dtype."""
    torch.manual_seed(0)
    spec = SMALL[name]
    model = cast(randomize(spec.make(**spec.config).eval()), dtype).to(device)
    inputs = spec.make_inputs(model.config, batch)
    inputs |= {k: v.bfloat16().to(dtype) for k, v in inputs.items() if k in ACTIVATIONS}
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


def reasons(model):
    return {entry.path: entry.reason for entry in ditfuse.explain(model).stock}


def blocks_of(model):
    return [
        *getattr(model, "blocks", ()),
        *getattr(model, "transformer_blocks", ()),
        *getattr(model, "single_transformer_blocks", ()),
    ]


def kernel_counts(ran):
    """Counts launches by kernel name, ignoring the device and the variant."""
    counts = Counter()
    for variant, count in ran.items():
        counts[variant.split("/")[1].removesuffix("+tables")] += count
    return counts


def infer_fused(model, inputs, programs=("norm", "residual_norm", "qk_norm_rope")):
    """Like `infer`, but also checks that each of the named kernels ran."""
    with launches() as ran:
        result = infer(model, inputs)
    assert set(programs) <= set(kernel_counts(ran))
    return result


def pictures(count, size, device):
    """Striped discs on gradients, in [-1, 1]. The error of a single small one varies by 9%."""
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, size)] * 2, indexing="ij")
    number = torch.arange(1, count + 1)[:, None, None]
    disc = (x.square() + y.square() < number / count).float()
    colors = [x * (1 - disc), (2 * number * y).sin() * disc, (number * x * y).cos()]
    return torch.stack(colors, 1).to(device)


def released(cls, name, device):
    try:
        return cls.from_pretrained(name).to(device)
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}"[:200])
