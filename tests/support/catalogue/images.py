"""Transformers that denoise images."""

import torch

from support.catalogue.entry import POOLED, Entry, keywords, plus


def packed(s, timestep=None, **more):
    """Flux and its relatives take tokens, and positions that the samples share."""
    ids = {"img_ids": s.positions(1, s.height, s.width), "txt_ids": torch.zeros(s.words, 3)}
    ids = {name: value.to(s.dtype) for name, value in ids.items()}
    return s.call(s.tokens(), s.cast_sigma if timestep is None else timestep, **ids | more)


def flux(s):
    return packed(s, pooled_projections=s.randn(POOLED), guidance=s.each(4, torch.float32))


def _joint_mask(s):
    return torch.cat([s.mask(s.dtype), s.each([1] * s.area)], dim=1)


def qwen(s, images=1):
    shapes = [[(1, s.height, s.width)] * images] * s.batch
    mask = s.mask() if s.batch > 1 else None
    latents = s.tokens(images * s.area)
    return s.call(latents, s.cast_sigma, encoder_hidden_states_mask=mask, img_shapes=shapes)


def sd3(s):
    return s.call(s.image(), s.t, pooled_projections=s.randn(POOLED))


def sana(s):
    return s.masked(s.image(1), s.t)


def _pixart(s):
    return s.masked(s.image(), s.t.long())


def z_image(s):
    """Sequences are padded to a multiple of 32 tokens, so the lengths differ by that much."""
    latents = s.randn(16, 1, 2 * (s.height + 6 * s.size), 2 * s.width)
    prompts = [s.noise(s.words + 32 * (s.size + i % 2), 24) for i in range(s.batch)]
    return keywords(x=list(latents), t=s.sigma, cap_feats=prompts)


SANA = keywords(num_cross_attention_heads=2, cross_attention_head_dim=32)
_SD35 = keywords(qk_norm="rms_norm", dual_attention_layers=(0,))

IMAGES = {
    "ChromaTransformer2DModel": Entry(
        plus(packed, attention_mask=_joint_mask), approximator_hidden_dim=48, approximator_layers=2
    ),
    "FluxTransformer2DModel": Entry(flux, guidance_embeds=True),
    "Lumina2Transformer2DModel": Entry(
        lambda s: s.masked(s.image(), s.sigma), num_kv_heads=2, multiple_of=32
    ),
    "PixArtTransformer2DModel": Entry(_pixart, use_additional_conditions=False),
    "QwenImageTransformer2DModel": Entry(qwen),
    "QwenImageTransformer2DModel/edit": Entry(lambda s: qwen(s, images=2), zero_cond_t=True),
    "SanaTransformer2DModel": Entry(sana, **SANA),
    "SanaTransformer2DModel/qk_norm": Entry(sana, **SANA, qk_norm="rms_norm_across_heads"),
    "SD3Transformer2DModel": Entry(sd3, pos_embed_max_size=32),
    "SD3Transformer2DModel/sd35": Entry(sd3, pos_embed_max_size=32, **_SD35),
    "ZImageTransformer2DModel": Entry(z_image),
}
