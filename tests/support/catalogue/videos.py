"""Transformers that denoise videos."""

import torch

from support.catalogue.entry import HEAD, POOLED, Entry, keywords, plus


def _plain(s):
    return s.call(s.video(), s.t)


def _token_timesteps(s):
    """The first frame is a clean conditioning image, so its tokens have timestep 0."""
    return s.t[:, None] * (torch.arange(s.volume) >= s.area)


def _wan_image(s):
    """With an image, the attention takes the last 512 context tokens to be the text."""
    image = s.text(s.config.image_dim)
    return s.call(s.video(), s.t, s.text(words=512), encoder_hidden_states_image=image)


def _rotary(s):
    """The cosines and sines of a grid, with each angle repeated for both members of its pair."""
    angles = (s.positions(*s.grid).float() @ torch.rand(3, HEAD // 2)).repeat_interleave(2, dim=1)
    return angles.cos(), angles.sin()


def _cogvideo(s):
    return s.call(s.video().transpose(1, 2).contiguous(), s.t.long())


def _cogvideo_fixed_text(s):
    """A table of positions covers the text too, which fixes its length."""
    return _cogvideo(s) | keywords(encoder_hidden_states=s.text(words=s.config.max_text_seq_length))


def _hunyuan15(s):
    glyphs = keywords(encoder_hidden_states_2=s.text(POOLED, 5))
    glyphs |= keywords(encoder_attention_mask_2=s.mask(s.dtype, 5))
    return s.masked(s.video(1), s.cast_t, s.dtype, image_embeds=s.text(32, 6), **glyphs)


def _ltx(s):
    grid = keywords(num_frames=s.frames, height=s.height, width=s.width)
    return s.masked(s.tokens(s.volume), s.t, torch.bool, **grid)


def _ltx2(s):
    steps = 13 + s.size
    audio = keywords(audio_hidden_states=s.randn(steps, 128), audio_num_frames=steps, sigma=s.t)
    prompt = keywords(audio_encoder_hidden_states=s.text(), audio_encoder_attention_mask=s.mask())
    return _ltx(s) | audio | prompt | keywords(encoder_attention_mask=s.mask())


def _ltx23(s):
    prompts = keywords(encoder_hidden_states=s.text(64), audio_encoder_hidden_states=s.text(32))
    return _ltx2(s) | prompts | keywords(use_cross_timestep=True)


_WAN_IMAGE = keywords(in_channels=36, image_dim=POOLED, added_kv_proj_dim=64)
_COGVIDEO = keywords(sample_height=6, sample_width=10, sample_frames=9, max_text_seq_length=7)
_LTX2 = keywords(audio_num_attention_heads=4, audio_attention_head_dim=8, rope_type="split")
_LTX2 |= keywords(audio_cross_attention_dim=32)
_LTX23 = keywords(gated_attn=True, cross_attn_mod=True, use_prompt_embeddings=False)
_LTX23 |= keywords(audio_gated_attn=True, audio_cross_attn_mod=True, perturbed_attn=True)

VIDEOS = {
    "CogVideoXTransformer3DModel": Entry(_cogvideo_fixed_text, **_COGVIDEO),
    "CogVideoXTransformer3DModel/rotary": Entry(
        plus(_cogvideo, image_rotary_emb=_rotary), use_rotary_positional_embeddings=True
    ),
    "HunyuanVideo15Transformer3DModel": Entry(
        _hunyuan15, text_embed_2_dim=POOLED, image_embed_dim=32
    ),
    "LTXVideoTransformer3DModel": Entry(_ltx),
    "LTXVideoTransformer3DModel/per_token": Entry(plus(_ltx, timestep=_token_timesteps)),
    "LTX2VideoTransformer3DModel": Entry(_ltx2, **_LTX2),
    "LTX2VideoTransformer3DModel/ltx23": Entry(_ltx23, **_LTX2, **_LTX23),
    "MochiTransformer3DModel": Entry(lambda s: s.masked(s.video(), s.cast_t, torch.bool)),
    "WanTransformer3DModel": Entry(_plain),
    "WanTransformer3DModel/image": Entry(_wan_image, **_WAN_IMAGE),
    "WanTransformer3DModel/per_token": Entry(plus(_plain, timestep=_token_timesteps)),
}
