"""The models that `accelerate` covers, with random weights, and one step's inputs for each."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_map

from examples.my_dit import MyDiT

Inputs = dict[str, Any]
Grid = tuple[int, int, int]  # frames, height and width, in tokens


@dataclass(frozen=True)
class Model:
    label: str
    make: Callable[..., Any]  # takes the configuration
    make_inputs: Callable[["Model", Any, int], Inputs]
    config: dict[str, Any]
    grid: Grid
    text_tokens: int = 0
    batch: int = 1  # 2 where the pipeline runs guidance as one batch

    def build(self, dtype: torch.dtype) -> Any:
        """On the default device."""
        with _default_dtype(dtype):
            return cast(self.make(**self.config), dtype).eval()

    def inputs(self, model: Any) -> Inputs:
        """On the default device. Activations are float32, until `cast_inputs`."""
        return self.make_inputs(self, model.config, self.batch)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def cast(model: Any, dtype: torch.dtype) -> Any:
    """As `from_pretrained` does, which leaves some parameters in float32."""
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(torch.float32 if kept & set(name.split(".")) else dtype)
    return model


def cast_inputs(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    """Casts the activations. Timesteps, positions and masks keep their dtypes."""
    activations = re.compile(
        "hidden_states(?!_mask)|pooled_projections|image_embeds|cap_feats|added_cond|^sample$|^x$"
    )
    return {
        name: tree_map(lambda x: x.to(dtype), given) if activations.search(name) else given
        for name, given in inputs.items()
    }


def _fractions(batch: int) -> Tensor:
    """Of the noise schedule. Models scale them by 1000 in their own dtype, which these survive."""
    return 0.5 ** torch.arange(1, batch + 1)


def _latent(spec: Model, config: Any, batch: int) -> Tensor:
    frames, height, width = spec.grid
    return torch.randn(batch, config.in_channels, frames, 2 * height, 2 * width)


def _padding_mask(spec: Model, batch: int) -> Tensor:
    """Each sample's prompt is one token shorter than the one before."""
    return torch.arange(spec.text_tokens) < spec.text_tokens - torch.arange(batch)[:, None]


def _wan_inputs(spec: Model, config: Any, batch: int) -> Inputs:
    inputs = {
        "hidden_states": _latent(spec, config, batch),
        "encoder_hidden_states": torch.randn(batch, spec.text_tokens, config.text_dim),
        "timestep": 1000 * _fractions(batch),
    }
    if config.image_dim:
        inputs["encoder_hidden_states_image"] = torch.randn(batch, 257, config.image_dim)
    return inputs


def _wan_per_token_inputs(spec: Model, config: Any, batch: int) -> Inputs:
    inputs = _wan_inputs(spec, config, batch)
    is_noised = torch.arange(math.prod(spec.grid)) >= math.prod(spec.grid[1:])
    return inputs | {"timestep": inputs["timestep"][:, None] * is_noised}


def _token_inputs(spec: Model, config: Any, batch: int) -> Inputs:
    return {
        "hidden_states": torch.randn(batch, math.prod(spec.grid), config.in_channels),
        "encoder_hidden_states": torch.randn(batch, spec.text_tokens, config.joint_attention_dim),
        "timestep": _fractions(batch),
    }


def _flux_inputs(spec: Model, config: Any, batch: int) -> Inputs:
    positions = torch.cartesian_prod(*map(torch.arange, spec.grid)).float()
    axes = len(config.axes_dims_rope)
    inputs = _token_inputs(spec, config, batch) | {
        "img_ids": torch.nn.functional.pad(positions, (0, axes - 3)),
        "txt_ids": torch.arange(spec.text_tokens)[:, None] * torch.eye(axes)[-1],
        "guidance": torch.full((batch,), 4.0),
    }
    if "pooled_projection_dim" in config:
        inputs["pooled_projections"] = torch.randn(batch, config.pooled_projection_dim)
        return inputs
    # FLUX.2 gives each sample its own positions.
    return inputs | {ids: inputs[ids].expand(batch, -1, -1) for ids in ("img_ids", "txt_ids")}


def _qwen_inputs(spec: Model, config: Any, batch: int) -> Inputs:
    """Frames after the first are the reference images of editing."""
    frames, height, width = spec.grid
    return _token_inputs(spec, config, batch) | {
        "encoder_hidden_states_mask": _padding_mask(spec, batch) if batch > 1 else None,
        "img_shapes": [[(1, height, width)] * frames] * batch,
    }


def _hunyuan_inputs(spec: Model, config: Any, batch: int) -> Inputs:
    return {
        "hidden_states": _latent(spec, config, batch),
        "encoder_hidden_states": torch.randn(batch, spec.text_tokens, config.text_embed_dim),
        "encoder_attention_mask": _padding_mask(spec, batch),
        "pooled_projections": torch.randn(batch, config.pooled_projection_dim),
        "timestep": 1000 * _fractions(batch),
        "guidance": torch.full((batch,), 6000.0),
    }


def _z_image_inputs(spec: Model, config: Any, batch: int) -> Inputs:
    return {
        "x": list(_latent(spec, config, batch)),
        "t": _fractions(batch),
        "cap_feats": list(torch.randn(batch, spec.text_tokens, config.cap_feat_dim)),
    }


def _sd3_inputs(spec: Model, config: Any, batch: int) -> Inputs:
    return _token_inputs(spec, config, batch) | {
        "hidden_states": _latent(spec, config, batch)[:, :, 0],
        "pooled_projections": torch.randn(batch, config.pooled_projection_dim),
    }


def _chroma_inputs(spec: Model, config: Any, batch: int) -> Inputs:
    inputs = _token_inputs(spec, config, batch)
    image = torch.ones(batch, math.prod(spec.grid), dtype=torch.bool)
    return inputs | {
        "img_ids": torch.cartesian_prod(*map(torch.arange, spec.grid)).float(),
        "txt_ids": torch.zeros(spec.text_tokens, 3),
        "attention_mask": torch.cat([_padding_mask(spec, batch), image], 1),
    }


def _ltx_inputs(spec: Model, config: Any, batch: int) -> Inputs:
    return dict(zip(("num_frames", "height", "width"), spec.grid, strict=True)) | {
        "hidden_states": torch.randn(batch, math.prod(spec.grid), config.in_channels),
        "encoder_hidden_states": torch.randn(batch, spec.text_tokens, config.caption_channels),
        "encoder_attention_mask": _padding_mask(spec, batch),
        "timestep": 1000 * _fractions(batch),
    }


def _ltx2_inputs(spec: Model, config: Any, batch: int) -> Inputs:
    inputs, audio_frames = _ltx_inputs(spec, config, batch), 126
    return inputs | {
        "audio_hidden_states": torch.randn(batch, audio_frames, config.audio_in_channels),
        "audio_encoder_hidden_states": torch.randn_like(inputs["encoder_hidden_states"]),
        "audio_encoder_attention_mask": inputs["encoder_attention_mask"],
        "audio_num_frames": audio_frames,
    }


def _cogvideo_inputs(spec: Model, config: Any, batch: int) -> Inputs:
    angles = torch.randn(math.prod(spec.grid), config.attention_head_dim // 2)
    angles = angles.repeat_interleave(2, 1)
    return {
        "hidden_states": _latent(spec, config, batch).transpose(1, 2).contiguous(),
        "encoder_hidden_states": torch.randn(batch, spec.text_tokens, config.text_embed_dim),
        "timestep": (1000 * _fractions(batch)).long(),
        "image_rotary_emb": (angles.cos(), angles.sin()),
    }


def _hunyuan15_inputs(spec: Model, config: Any, batch: int) -> Inputs:
    glyphs, image_tokens = 256, 729
    return {
        "hidden_states": torch.randn(batch, config.in_channels, *spec.grid),
        "timestep": 1000 * _fractions(batch).bfloat16(),
        "encoder_hidden_states": torch.randn(batch, spec.text_tokens, config.text_embed_dim),
        "encoder_attention_mask": _padding_mask(spec, batch),
        "encoder_hidden_states_2": torch.randn(batch, glyphs, config.text_embed_2_dim),
        "encoder_attention_mask_2": torch.ones(batch, glyphs, dtype=torch.bool),
        "image_embeds": torch.randn(batch, image_tokens, config.image_embed_dim),
    }


def _sdxl_inputs(spec: Model, config: Any, batch: int) -> Inputs:
    return {
        "sample": torch.randn(batch, config.in_channels, *spec.grid[1:]),
        "timestep": 1000 * _fractions(1)[0],
        "encoder_hidden_states": torch.randn(batch, spec.text_tokens, config.cross_attention_dim),
        "added_cond_kwargs": {
            "text_embeds": torch.randn(batch, 1280),
            "time_ids": torch.tensor([1024.0, 1024, 0, 0, 1024, 1024]).repeat(batch, 1),
        },
    }


def _my_dit_inputs(spec: Model, config: Any, batch: int) -> Inputs:
    return {"x": torch.randn(batch, math.prod(spec.grid), config.channels), "t": _fractions(batch)}


def _tower_inputs(spec: Model, config: Any, batch: int) -> Inputs:
    """Packed images, each two rows of patches taller than the one before."""
    frames, height, width = spec.grid
    grids = [(frames, height + 2 * i, width) for i in range(batch)]
    patch = config.in_channels * config.temporal_patch_size * config.patch_size**2
    pixels = torch.randn(sum(map(math.prod, grids)), patch)
    return {"hidden_states": pixels, "grid_thw": torch.tensor(grids)}


def _tower(package: str, name: str) -> Callable[..., Any]:
    def make(**config: Any) -> Any:
        cls = getattr(getattr(getattr(transformers.models, package), f"modeling_{package}"), name)
        return cls(cls.config_class(attn_implementation="sdpa", **config))

    return make


_WAN = diffusers.WanTransformer3DModel
_WAN_1_3B = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
_WAN_5B = {
    "num_attention_heads": 24,
    "ffn_dim": 14336,
    "num_layers": 30,
    "in_channels": 48,
    "out_channels": 48,
}
_SD35_LARGE = {
    "num_layers": 38,
    "num_attention_heads": 38,
    "caption_projection_dim": 2432,
    "pos_embed_max_size": 192,
    "qk_norm": "rms_norm",
}
_COGVIDEOX_5B = {
    "num_layers": 42,
    "num_attention_heads": 48,
    "use_rotary_positional_embeddings": True,
}
_SDXL = {
    "sample_size": 128,
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}

MODELS = {
    "flux": Model(
        "FLUX.1, 1024²",
        diffusers.FluxTransformer2DModel,
        _flux_inputs,
        {"guidance_embeds": True},
        (1, 64, 64),
        512,
    ),
    "flux_512": Model(
        "FLUX.1, 512²",
        diffusers.FluxTransformer2DModel,
        _flux_inputs,
        {"guidance_embeds": True},
        (1, 32, 32),
        512,
    ),
    "sdxl": Model(
        "SDXL, 1024², batch 2",
        diffusers.UNet2DConditionModel,
        _sdxl_inputs,
        _SDXL,
        (1, 128, 128),
        77,
        batch=2,
    ),
    "qwen_image": Model(
        "Qwen-Image, 1024²",
        diffusers.QwenImageTransformer2DModel,
        _qwen_inputs,
        {},
        (1, 64, 64),
        128,
    ),
    "wan": Model("Wan 2.1 1.3B, 480p, 81 frames", _WAN, _wan_inputs, _WAN_1_3B, (21, 30, 52), 512),
    "wan_5b": Model(
        "Wan 2.2 5B, 720p, 121 frames", _WAN, _wan_per_token_inputs, _WAN_5B, (31, 22, 40), 512
    ),
    "flux2": Model(
        "FLUX.2, 1024²", diffusers.Flux2Transformer2DModel, _flux_inputs, {}, (1, 64, 64), 512
    ),
    "hunyuan_video": Model(
        "HunyuanVideo, 320×512, 61 frames",
        diffusers.HunyuanVideoTransformer3DModel,
        _hunyuan_inputs,
        {},
        (16, 20, 32),
        256,
    ),
    "z_image": Model(
        "Z-Image, 1024²", diffusers.ZImageTransformer2DModel, _z_image_inputs, {}, (1, 64, 64), 128
    ),
    "sd35": Model(
        "SD3.5 Large, 1024², batch 2",
        diffusers.SD3Transformer2DModel,
        _sd3_inputs,
        _SD35_LARGE,
        (1, 64, 64),
        333,
        batch=2,
    ),
    "ltx": Model(
        "LTX-Video, 7392 tokens, batch 2",
        diffusers.LTXVideoTransformer3DModel,
        _ltx_inputs,
        {},
        (21, 16, 22),
        128,
        batch=2,
    ),
    "ltx2": Model(
        "LTX-2, 512×768, 121 frames",
        diffusers.LTX2VideoTransformer3DModel,
        _ltx2_inputs,
        {"rope_type": "split"},
        (16, 16, 24),
        1024,
    ),
    "chroma": Model(
        "Chroma, 1024²", diffusers.ChromaTransformer2DModel, _chroma_inputs, {}, (1, 64, 64), 512
    ),
    "cogvideox": Model(
        "CogVideoX 5B, 480×720, 17 frames",
        diffusers.CogVideoXTransformer3DModel,
        _cogvideo_inputs,
        _COGVIDEOX_5B,
        (5, 30, 45),
        226,
    ),
    "hunyuan_15": Model(
        "HunyuanVideo 1.5, 480p, 17 frames",
        diffusers.HunyuanVideo15Transformer3DModel,
        _hunyuan15_inputs,
        {},
        (5, 30, 53),
        1000,
    ),
    "my_dit": Model(
        "examples/my_dit.py, 4096 tokens, batch 2",
        MyDiT,
        _my_dit_inputs,
        {"width": 2048, "heads": 16, "depth": 24},
        (1, 64, 64),
        batch=2,
    ),
    "glm4v": Model(
        "GLM-4V tower, 896²", _tower("glm4v", "Glm4vVisionModel"), _tower_inputs, {}, (1, 64, 64)
    ),
    "qwen2_5_vl": Model(
        "Qwen2.5-VL tower, 896²",
        _tower("qwen2_5_vl", "Qwen2_5_VisionTransformerPretrainedModel"),
        _tower_inputs,
        {"hidden_size": 1280},
        (1, 64, 64),
    ),
    "qwen3_vl": Model(
        "Qwen3-VL tower, 1024²",
        _tower("qwen3_vl", "Qwen3VLVisionModel"),
        _tower_inputs,
        {},
        (1, 64, 64),
    ),
}
