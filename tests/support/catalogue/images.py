"""Transformers that denoise images."""

import torch
from diffusers.models import embeddings

from support.catalogue.entry import HEAD, HEADS, POOLED, TEXT, WIDTH, Entry, keywords, plus


def _packed(s):
    """Flux and its relatives take tokens, and positions that the samples share."""
    image, text = s.positions(1, s.height, s.width), torch.zeros(s.words, 3)
    return s.call(s.tokens(), s.cast_sigma, img_ids=image.to(s.dtype), txt_ids=text.to(s.dtype))


def flux(s):
    return _packed(s) | keywords(pooled_projections=s.randn(POOLED), guidance=s.each(4.0).float())


def _four_axes(s):
    image, text = s.positions(1, s.height, s.width, 1), s.positions(1, 1, 1, s.words)
    return s.call(s.tokens(), s.cast_sigma, img_ids=image, txt_ids=text)


def _flux3_edit(s):
    ids = s.positions(1, s.height, 2, 1) + torch.tensor([10, 0, 0, 0])
    return _four_axes(s) | keywords(image_cond_hidden_states=s.tokens(len(ids)), image_cond_ids=ids)


def _flux2(s):
    call = _four_axes(s) | keywords(guidance=s.each(4.0).float())
    return call | {name: s.each(call[name], torch.int64) for name in ("img_ids", "txt_ids")}


def _joint_mask(s):
    return torch.cat([s.mask(s.dtype), s.each([1] * s.area)], dim=1)


def _joint_positions(s):
    return torch.cat([torch.zeros(s.words, 3).long(), s.positions(1, s.height, s.width)])


def _fibo(s):
    mask = {"attention_mask": _joint_mask(s).bool()[:, None, None]} if s.batch > 1 else {}
    more = keywords(text_encoder_layers=[s.text() for _ in range(4)], joint_attention_kwargs=mask)
    return _packed(s) | more | keywords(timestep=s.cast_t)


def _fibo2(s):
    return s.masked(s.image(), s.sigma, torch.bool, text=s.randn(2, s.words, TEXT))


def qwen(s, images=1):
    shapes = [[(1, s.height, s.width)] * images] * s.batch
    mask = s.mask() if s.batch > 1 else None
    latents = s.tokens(images * s.area)
    return s.call(latents, s.cast_sigma, encoder_hidden_states_mask=mask, img_shapes=shapes)


def _qwen21(s):
    """Each slot of the image mask stands for four tokens."""
    slots = s.each([False] * s.words + [True] * 2 * s.height, torch.bool)
    shapes = keywords(img_shapes=[[(1, 2 * s.height, 4)]] * s.batch, img_mask=slots)
    return qwen(s) | shapes | keywords(hidden_states=s.tokens(8 * s.height))


def _qwen21_cached(s):
    """After the first step, the keys and values of the text come from a cache."""
    from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

    cache = QwenImage21KVCache(2)
    for layer in cache.layer_caches:
        layer.store(*s.noise(2, s.batch, s.words, HEADS, HEAD).to(s.device))
    return _qwen21(s) | keywords(kv_cache=cache, kv_cache_mode="cached")


def sd3(s):
    return s.call(s.image(), s.t, pooled_projections=s.randn(POOLED))


def sana(s):
    return s.masked(s.image(1), s.t)


def z_image(s):
    """Sequences are padded to a multiple of 32 tokens, so the lengths differ by that much."""
    latents = s.randn(16, 1, 2 * (s.height + 6 * s.size), 2 * s.width)
    prompts = [s.noise(s.words + 32 * (s.size + i % 2), TEXT) for i in range(s.batch)]
    return keywords(x=list(latents), t=s.sigma, cap_feats=prompts)


def hunyuan_dit(s):
    """The configuration fixes the lengths of both prompts."""
    clip = keywords(text_embedding_mask=s.mask(words=7), image_rotary_emb=s.rotary(*s.grid[1:]))
    t5 = keywords(encoder_hidden_states_t5=s.text(32, 6), text_embedding_mask_t5=s.mask(words=6))
    return s.call(s.image(), s.cast_t, s.text(WIDTH, 7), **clip, **t5)


def glyphs(s, dtype=torch.int64):
    mask = s.mask(dtype, 5)
    return keywords(encoder_hidden_states_2=s.text(POOLED, 5), encoder_attention_mask_2=mask)


def _crop(s):
    return keywords(target_size=s.each([96, 160]), crop_coords=s.each([0, 0]))


def _cogview(s):
    return s.call(s.image(), s.t, original_size=s.each([96, 160]), **_crop(s))


def _glm(s):
    prior = torch.randint(50, (s.batch, s.area))
    dropped = torch.zeros_like(prior, dtype=torch.bool)
    return s.call(s.image(), s.t, prior_token_id=prior, prior_token_drop=dropped, **_crop(s))


def _dit(s):
    """It takes square images only."""
    latents, labels = s.randn(4, 8 + 2 * s.size, 8 + 2 * s.size), torch.arange(s.batch)
    return keywords(hidden_states=latents, timestep=s.t.long(), class_labels=labels)


def _ernie(s):
    prompt = keywords(text_bth=s.text(), text_lens=s.mask().sum(1))
    return keywords(hidden_states=s.image(1), timestep=s.cast_t, **prompt)


def _hidream(s):
    """The image is square, which spares it padding to the largest size configured."""
    llama = s.noise(4, s.batch, s.words, TEXT)
    prompts = keywords(encoder_hidden_states_t5=s.text(), encoder_hidden_states_llama3=llama)
    latents = s.randn(16, 8 + 2 * s.size, 8 + 2 * s.size)
    return keywords(hidden_states=latents, timesteps=s.t, pooled_embeds=s.randn(POOLED), **prompts)


def _ideogram(s):
    """Text (role 3) and image (role 2) share one sequence."""
    roles = s.each([3] * s.words + [2] * s.area, torch.int64)
    layout = keywords(indicator=roles, segment_ids=torch.ones_like(roles))
    layout |= keywords(position_ids=s.each(_joint_positions(s), torch.int64))
    length = s.words + s.area
    return s.call(s.tokens(length), s.cast_sigma, s.text(words=length), **layout)


def _joy(s):
    return s.call(s.randn(2, 16, 1, 2 * s.height, 2 * s.width), s.t)


def _joy_plus(s):
    shapes = [[(1, s.height, s.width)] * 2] * s.batch
    latents = s.randn(2 * s.area, 16, 1, 2, 2)
    return s.call(latents, s.t, encoder_hidden_states_mask=s.mask(), shape_list=shapes)


def _krea(s):
    more = keywords(text=s.randn(s.words, 3, 32), position_ids=_joint_positions(s).float())
    return s.masked(s.tokens(), s.cast_sigma, torch.bool, **more)


def _lumina(s):
    rotary = embeddings.get_2d_rotary_pos_embed_lumina(HEAD, 32, 32)
    more = keywords(encoder_mask=s.mask(), image_rotary_emb=rotary, cross_attention_kwargs={})
    return s.call(s.image(), s.sigma, s.text(WIDTH), **more)


def minimax(s, **counts):
    """One sequence holds the text and then `counts` tokens of each other modality."""
    counts = {"text": s.words} | counts
    tag_of = {"image": 0, "video": 0, "text": 1, "audio": 2}
    tags = torch.tensor([tag_of[name] for name, count in counts.items() for _ in range(count)])
    layout = {f"{name}_indices": (tags == tag_of[name]).nonzero()[:, 0] for name in counts}
    layout |= keywords(token_tags=tags, timestep_indices=tags % 2)
    layout |= keywords(position_ids=torch.randint(8, (len(tags), 3)).double())
    return s.call(s.tokens(int((tags == 0).sum()), 96), torch.tensor([0.25, 0.5]), **layout)


def _omnigen(s):
    """The text attends causally, and the image to everything."""
    rows = torch.arange(s.words + 1 + s.area)
    mask = s.each((rows[:, None] >= rows) | (rows[:, None] > s.words), torch.float32)
    layout = keywords(attention_mask=mask, position_ids=s.each(rows, torch.int64))
    layout |= keywords(input_img_latents=[], input_image_sizes={})
    ids = torch.randint(50, (s.batch, s.words))
    return keywords(hidden_states=s.image(), timestep=s.sigma, input_ids=ids, **layout)


SANA = keywords(num_cross_attention_heads=2, cross_attention_head_dim=32)
SD35 = keywords(qk_norm="rms_norm", dual_attention_layers=(0,))
HUNYUAN_DIT = keywords(in_channels=4, patch_size=2, text_len=7, text_len_t5=6)
HUNYUAN_DIT |= keywords(cross_attention_dim_t5=32, use_style_cond_and_image_meta_size=False)
MINIMAX = keywords(time_embed_hidden_dim=48, rope_freq_dim=2)
_FIBO2 = keywords(injection_layer_ids=(1,), min_num_gist_tokens=4, max_num_gist_tokens=12)
_FIBO2 |= keywords(gist_step=2, gist_min_text_len=4, gist_max_text_len=16)
_HIDREAM = keywords(patch_size=2, in_channels=16, caption_channels=[TEXT] * 2, text_emb_dim=POOLED)
_HIDREAM |= keywords(axes_dims_rope=(8, 4, 4), llama_layers=[0, 1, 2, 3], max_resolution=(32, 32))
_KREA = keywords(num_key_value_heads=2, text_hidden_dim=32, num_text_layers=3)
_KREA |= keywords(text_num_attention_heads=2, text_num_key_value_heads=2, text_intermediate_size=48)
_NUCLEUS = keywords(num_key_value_heads=2, num_experts=4, moe_intermediate_dim=32, out_channels=16)
# Four blocks are dense. Every expert takes every token, or rounding would change the routing.
_NUCLEUS |= keywords(num_layers=6, capacity_factors=4.0)
_OMNIGEN = keywords(num_key_value_heads=4, vocab_size=50, pad_token_id=0)
_OMNIGEN |= keywords(rope_scaling={"short_factor": [1.05] * 8, "long_factor": [2.0] * 8})

IMAGES = {
    "AuraFlowTransformer2DModel": Entry(
        lambda s: s.call(s.image(), s.cast_sigma),
        num_mmdit_layers=2,
        num_single_dit_layers=2,
        pos_embed_max_size=256,
    ),
    "BriaFibo2Transformer2DModel": Entry(_fibo2, **_FIBO2),
    "BriaFiboTransformer2DModel": Entry(_fibo, text_encoder_dim=TEXT),
    "BriaTransformer2DModel": Entry(plus(_packed, timestep=lambda s: s.t)),
    "ChromaTransformer2DModel": Entry(
        plus(_packed, attention_mask=_joint_mask), approximator_hidden_dim=48, approximator_layers=2
    ),
    "CogView3PlusTransformer2DModel": Entry(_cogview),
    "CogView4Transformer2DModel": Entry(_cogview, rope_axes_dim=(32, 32)),
    "DiTTransformer2DModel": Entry(_dit, out_channels=8, sample_size=8),
    "ErnieImageTransformer2DModel": Entry(_ernie, ffn_hidden_size=96, text_in_dim=TEXT),
    "Flux2Transformer2DModel": Entry(_flux2, axes_dims_rope=(4, 4, 4, 4)),
    "Flux3Transformer2DModel": Entry(_four_axes, axes_dims_rope=(4, 4, 4, 4)),
    "Flux3Transformer2DModel/edit": Entry(_flux3_edit, axes_dims_rope=(4, 4, 4, 4)),
    "FluxTransformer2DModel": Entry(flux, guidance_embeds=True),
    "GlmImageTransformer2DModel": Entry(_glm, prior_vq_quantizer_codebook_size=50),
    "HiDreamImageTransformer2DModel": Entry(_hidream, **_HIDREAM),
    "HunyuanDiT2DModel": Entry(hunyuan_dit, **HUNYUAN_DIT, num_layers=4),  # the last has a skip
    "HunyuanImageTransformer2DModel": Entry(
        lambda s: s.masked(s.image(1), s.cast_t, **glyphs(s)), rope_axes_dim=(8, 8)
    ),
    "Ideogram4Transformer2DModel": Entry(
        _ideogram, adaln_dim=32, llm_features_dim=TEXT, mrope_section=(4, 2, 2)
    ),
    "JoyImageEditPlusTransformer3DModel": Entry(_joy_plus),
    "JoyImageEditTransformer3DModel": Entry(_joy),
    "Krea2Transformer2DModel": Entry(_krea, **_KREA),
    "LongCatImageTransformer2DModel": Entry(_packed),
    "Lumina2Transformer2DModel": Entry(
        lambda s: s.masked(s.image(), s.sigma), num_kv_heads=2, multiple_of=32
    ),
    "LuminaNextDiT2DModel": Entry(_lumina, num_kv_heads=2, multiple_of=32),
    "MiniMaxH3ImageTransformer2DModel": Entry(
        lambda s: minimax(s, image=s.area) | keywords(pdd_step_index=1), **MINIMAX
    ),
    "NucleusMoEImageTransformer2DModel": Entry(
        plus(qwen, img_shapes=lambda s: [(1, s.height, s.width)] * s.batch), **_NUCLEUS
    ),
    "OmniGenTransformer2DModel": Entry(_omnigen, **_OMNIGEN),
    "OvisImageTransformer2DModel": Entry(_packed),
    "PixArtTransformer2DModel": Entry(
        lambda s: s.masked(s.image(), s.t.long()), use_additional_conditions=False
    ),
    "PRXTransformer2DModel": Entry(
        lambda s: s.call(s.image(), s.sigma, attention_mask=s.mask(torch.bool)), axes_dim=[8, 8]
    ),
    "QwenImage21Transformer2DModel": Entry(_qwen21),
    "QwenImage21Transformer2DModel/cached": Entry(_qwen21_cached),
    "QwenImageTransformer2DModel": Entry(qwen),
    "QwenImageTransformer2DModel/edit": Entry(lambda s: qwen(s, images=2), zero_cond_t=True),
    "SanaTransformer2DModel": Entry(sana, **SANA),
    "SanaTransformer2DModel/qk_norm": Entry(sana, **SANA, qk_norm="rms_norm_across_heads"),
    "SD3Transformer2DModel": Entry(sd3),
    "SD3Transformer2DModel/sd35": Entry(sd3, **SD35),
    "ZImageTransformer2DModel": Entry(z_image),
}
