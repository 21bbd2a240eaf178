"""Transformers that denoise videos."""

import torch

from support.catalogue.entry import HEAD, HEADS, POOLED, TEXT, WIDTH, Entry, keywords, plus
from support.catalogue.images import MINIMAX, SANA, glyphs, minimax


def _plain(s):
    return s.call(s.video(), s.t)


def _frames_first(s):
    return s.video().transpose(1, 2).contiguous()


def _channels_last(s, patch=2, channels=33, frames=None):
    return s.video(patch, channels, frames).movedim(1, -1).contiguous()


def _frame_timesteps(s):
    """The first frame is a clean conditioning image, so it has timestep 0."""
    return s.t[:, None] * (torch.arange(s.frames) > 0)


def _token_timesteps(s):
    return _frame_timesteps(s).repeat_interleave(s.area, dim=1)


def _wan_image(s, frames=None):
    """With an image, the attention takes the last 512 context tokens to be the text."""
    latents, image = s.video(frames=frames), s.text(POOLED)
    return s.call(latents, s.t, s.text(words=512), encoder_hidden_states_image=image)


def _vace(s):
    control, scales = s.video(channels=96), torch.tensor([1, 0.5], dtype=s.dtype)
    return _plain(s) | keywords(control_hidden_states=control, control_hidden_states_scale=scales)


def _animate(s):
    """The first frame is the reference, and there are four face crops to each of the others."""
    pose, face = s.video(channels=16, frames=s.frames - 1), s.randn(3, 4 * s.frames - 7, 8, 8)
    return _wan_image(s) | keywords(pose_hidden_states=pose, face_pixel_values=face)


def _animate2(s, mode="extract"):
    """The pass over the reference video fills the cache, and the denoising steps read it."""
    from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

    cache, grid = WanAnimate2KVCache(2), torch.tensor([s.grid] * s.batch)
    more = keywords(kv_cache=cache, kv_cache_mode=mode, seq_len=s.volume, offset_grid_sizes=grid)
    if mode == "cached":
        for layer in cache.layer_caches:
            layer.store(*s.noise(2, s.batch, s.volume, HEADS, HEAD).to(s.device))
        with torch.compiler.set_stance("force_eager"):  # or it compiles the mask, for many seconds
            s.model.block_masks[s.frames, s.area] = s.model.create_mask(s.frames, s.area, s.device)
        more |= keywords(origin_len=4 * s.frames - 3, origin_area=[16 * s.height, 16 * s.width])
    more |= keywords(reference_grid_sizes=grid, encoder_hidden_states_image=s.text(1280, 5))
    more |= keywords(condition_latents=list(s.video(channels=20)))
    return s.call(list(s.video(channels=16)), s.t, list(s.text()), **more)


def _anyflow(s):
    return s.call(_frames_first(s), _frame_timesteps(s), r_timestep=_frame_timesteps(s) / 2)


def _anyflow_far(s):
    """A step that attends to one cached frame."""
    names = "full_cache", "compressed_cache"
    cache = [{name: s.noise(2, s.batch, HEADS, s.area, HEAD) for name in names} for _ in range(2)]
    flags = keywords(num_cached_chunks=1, is_cache_step=False)
    return _anyflow(s) | keywords(
        chunk_partition=[1, s.frames], kv_cache=cache, kv_cache_flag=flags
    )


def _history(s, **frames):
    """Earlier frames, which the model compresses more the older they are."""
    latents = {name: s.video(frames=count) for name, count in frames.items()}
    return latents | {f"indices_{k}": s.each(range(v), torch.int64) for k, v in frames.items()}


def _helios(s):
    past = _history(s, latents_history_short=1, latents_history_mid=2, latents_history_long=4)
    return s.call(s.video(), s.t.long(), **past)


def _hunyuan(s):
    more = keywords(pooled_projections=s.randn(POOLED), guidance=s.each(6016))
    return s.masked(s.video(), s.cast_t, s.dtype, **more)


def _framepack(s):
    past = _history(s, latents_clean=1, latents_history_2x=2, latents_history_4x=4)
    past = {k: v[0] if k.startswith("indices") else v for k, v in past.items()}
    more = keywords(image_embeds=s.text(32, 6), indices_latents=torch.arange(s.frames) + 4)
    return _hunyuan(s) | past | more


def _hunyuan15(s):
    return s.masked(s.video(1), s.cast_t, s.dtype, image_embeds=s.text(32, 6), **glyphs(s, s.dtype))


def _cogvideo(s):
    """A table of positions covers the text too, which fixes its length."""
    return s.call(_frames_first(s), s.t.long(), s.text(words=s.config.max_text_seq_length))


def _cogvideo_rotary(s):
    return s.call(_frames_first(s), s.t.long(), image_rotary_emb=s.rotary(*s.grid))


def _consisid(s):
    face = keywords(id_cond=s.randn(POOLED), id_vit_hidden=[s.text(32, 6) for _ in range(2)])
    return _cogvideo_rotary(s) | face


def _allegro(s):
    """Each axis rotates a third of a head."""
    angles = [torch.arange(length)[:, None] * torch.rand(4).repeat(2) for length in s.grid]
    rotary = [(x.cos(), x.sin()) for x in angles], list(s.positions(*s.grid).T[:, None])
    return s.masked(s.video(), s.t, image_rotary_emb=rotary)


def _cosmos(s):
    return s.call(s.video(channels=16), s.cast_sigma)


def cosmos2(s):
    timestep = (_frame_timesteps(s) / 1000).to(s.dtype)[:, None, :, None, None]
    is_given = (timestep == 0).expand(-1, -1, -1, 2 * s.height, 2 * s.width).to(s.dtype)
    return _cosmos(s) | keywords(timestep=timestep, condition_mask=is_given)


def _cosmos3(s):
    """It takes one packed sequence, whatever the batch size."""
    rows = torch.arange(s.words + s.volume)
    text, video = rows[: s.words], rows[s.words :]
    return keywords(
        input_ids=torch.randint(50, (s.words,)),
        text_indexes=text,
        position_ids=torch.cat([text.expand(3, -1), s.words + s.positions(*s.grid).T], 1).float(),
        und_len=s.words,
        sequence_length=len(rows),
        vision_tokens=[s.video(channels=48)[:1]],
        vision_token_shapes=[s.grid],
        vision_sequence_indexes=video,
        vision_mse_loss_indexes=video,
        vision_timesteps=torch.full((s.volume,), 500.0),
        vision_noisy_frame_indexes=[torch.arange(s.frames)],
    )


def _kandinsky6(s):
    return s.call(_channels_last(s), s.t, pooled_projections=s.randn(POOLED))


def _kandinsky5(s):
    axes = [torch.arange(length) for length in s.grid]
    more = keywords(visual_rope_pos=axes, text_rope_pos=torch.arange(s.words), timestep=s.cast_t)
    return _kandinsky6(s) | more


def _kandinsky_sr(s):
    """Its attention works on tiles of 8 by 8 tokens."""
    return keywords(hidden_states=s.randn(1 + s.size, 8, 8, 17), timestep=s.t)


def _kandinsky_speech(s):
    """It takes one sample, whatever the batch size. The memory's scales each give one token."""
    s = type(s)(s.model, s.device, s.dtype, 1, s.size)
    call, steps = _kandinsky5(s), torch.arange(s.frames).repeat_interleave(4)
    return call | keywords(
        hidden_states=_channels_last(s, channels=16),
        audio_hidden_states=s.text(32, len(steps)),
        audio_rope_pos=steps,
        reference_hidden_states=_channels_last(s, channels=16, frames=1),
        reference_rope_pos=[torch.tensor([40]), *call["visual_rope_pos"][1:]],
        memory_hidden_states=[s.randn(scale, 2 * scale, 2 * scale, 16) for scale in (4, 2, 1)],
        memory_rope_pos=[[torch.tensor([i])] * 3 for i in range(3)],
    )


def _ltx(s):
    grid = keywords(num_frames=s.frames, height=s.height, width=s.width)
    return s.masked(s.tokens(s.volume), s.t, torch.bool, **grid)


def _ltx2(s):
    steps = 13 + s.size
    audio = keywords(audio_hidden_states=s.randn(steps, 128), audio_num_frames=steps, sigma=s.t)
    prompt = keywords(audio_encoder_hidden_states=s.text(), audio_encoder_attention_mask=s.mask())
    return _ltx(s) | audio | prompt | keywords(encoder_attention_mask=s.mask())


def _ltx23(s):
    prompts = keywords(encoder_hidden_states=s.text(WIDTH), audio_encoder_hidden_states=s.text(32))
    return _ltx2(s) | prompts | keywords(use_cross_timestep=True)


def _sana_refiner(s):
    layout = s.batch, list(range(s.frames)), s.height, s.width, "cpu", 24.0
    rotary = s.model.build_rotary_emb_for_absolute_positions(*layout)
    return s.masked(s.tokens(s.volume), _token_timesteps(s), video_rotary_emb=rotary)


def _sana_world(s):
    """Each token's 4 by 4 pose is given, since on the CPU the model derives it only in float32."""
    poses = torch.eye(4).repeat(s.volume, 1, 1)
    poses[:, :3, 3] = s.positions(*s.grid) / 8
    rays = {"P": s.each(poses), "absmap": s.video(1, 3)}
    more = keywords(camera_conditions=s.randn(s.frames, 20), cam_pos_embeds=rays)
    more |= keywords(chunk_plucker=s.video(1, 48), text=s.text()[:, None])
    return s.masked(s.video(1), _frame_timesteps(s)[:, None], **more)


COSMOS2 = keywords(extra_pos_embed_type=None, use_crossattn_projection=True, text_embed_dim=32)
COSMOS2 |= keywords(crossattn_proj_in_channels=TEXT, encoder_hidden_states_channels=32)
_WAN_IMAGE = keywords(in_channels=36, image_dim=POOLED, added_kv_proj_dim=WIDTH)
_ANIMATE = keywords(motion_encoder_size=8, motion_encoder_channel_sizes={"4": 16, "8": 8})
_ANIMATE |= keywords(motion_style_dim=24, motion_dim=8, motion_encoder_dim=24)
_ANIMATE |= keywords(face_encoder_hidden_dim=32, inject_face_latents_blocks=2)
_COGVIDEO = keywords(sample_height=6, sample_width=10, sample_frames=9, max_text_seq_length=7)
_CONSISID = keywords(use_rotary_positional_embeddings=True, is_train_face=True, LFE_num_scale=2)
_CONSISID |= keywords(cross_attn_dim_head=8, cross_attn_num_heads=2, LFE_depth=2, LFE_vit_dim=32)
_CONSISID |= keywords(LFE_id_dim=POOLED, LFE_dim_head=8, LFE_num_heads=2, LFE_num_querie=6)
_CONSISID |= keywords(LFE_output_dim=int(WIDTH / 3 * 2))
_LATTE = keywords(in_channels=4, out_channels=8, patch_size=2, video_length=3, attention_bias=True)
_LATTE |= keywords(activation_fn="gelu-approximate", norm_type="ada_norm_single", norm_eps=1e-6)
_LATTE |= keywords(norm_elementwise_affine=False, num_embeds_ada_norm=1000)
_KANDINSKY5 = keywords(in_visual_dim=16, out_visual_dim=16, visual_cond=True)
_KANDINSKY6 = keywords(model_dim_a=32, ff_dim_a=48, ca_rope=True, cross_gates=True)
_LTX2 = keywords(audio_num_attention_heads=4, audio_attention_head_dim=8, rope_type="split")
_LTX2 |= keywords(audio_cross_attention_dim=32)
_LTX23 = keywords(gated_attn=True, cross_attn_mod=True, use_prompt_embeddings=False)
_LTX23 |= keywords(audio_gated_attn=True, audio_cross_attn_mod=True, perturbed_attn=True)
_MOTIF = keywords(
    num_single_layers=4, num_decoder_layers=2, enable_text_cross_attention_single=True
)

VIDEOS = {
    "AllegroTransformer3DModel": Entry(
        _allegro, num_attention_heads=2, attention_head_dim=24, cross_attention_dim=48
    ),
    "AnyFlowFARTransformer3DModel": Entry(_anyflow_far),
    "AnyFlowTransformer3DModel": Entry(_anyflow),
    "ChronoEditTransformer3DModel": Entry(lambda s: _wan_image(s, frames=2), **_WAN_IMAGE),
    "CogVideoXTransformer3DModel": Entry(_cogvideo, **_COGVIDEO),
    "CogVideoXTransformer3DModel/rotary": Entry(
        _cogvideo_rotary, use_rotary_positional_embeddings=True
    ),
    "ConsisIDTransformer3DModel": Entry(_consisid, **_CONSISID),
    "Cosmos3OmniTransformer": Entry(
        _cosmos3, num_key_value_heads=2, vocab_size=50, rope_scaling={"mrope_section": [4, 2, 2]}
    ),
    # The released ones add a channel for a padding mask, which takes torchvision to resize.
    "CosmosTransformer3DModel": Entry(_cosmos, max_size=(8, 32, 32), concat_padding_mask=False),
    "CosmosTransformer3DModel/per_frame": Entry(
        cosmos2, **COSMOS2, in_channels=17, concat_padding_mask=False
    ),
    "EasyAnimateTransformer3DModel": Entry(
        lambda s: s.call(s.video(), s.cast_t),
        in_channels=16,
        out_channels=16,
        patch_size=2,
        add_norm_text_encoder=True,
    ),
    "HeliosTransformer3DModel": Entry(_helios),
    "HunyuanVideo15Transformer3DModel": Entry(_hunyuan15, image_embed_dim=32),
    "HunyuanVideoFramepackTransformer3DModel": Entry(
        _framepack, has_image_proj=True, image_proj_dim=32, has_clean_x_embedder=True
    ),
    "HunyuanVideoTransformer3DModel": Entry(_hunyuan),
    "HunyuanVideoTransformer3DModel/token_replace": Entry(
        _hunyuan, image_condition_type="token_replace"
    ),
    "Kandinsky5Transformer3DModel": Entry(_kandinsky5, **_KANDINSKY5),
    "Kandinsky6SRTransformer3DModel": Entry(_kandinsky_sr, in_visual_dim=8, out_visual_dim=24),
    "Kandinsky6Transformer3DModel": Entry(
        plus(_kandinsky6, audio_hidden_states=lambda s: s.randn(13 + s.size, 20)), **_KANDINSKY6
    ),
    "KandinskyS2VTransformer3DModel": Entry(
        _kandinsky_speech, in_audio_dim=32, audio_inject_layers=(0,)
    ),
    "LatteTransformer3DModel": Entry(lambda s: s.call(s.video(), s.t.long()), **_LATTE),
    "LTX2VideoTransformer3DModel": Entry(_ltx2, **_LTX2),
    "LTX2VideoTransformer3DModel/ltx23": Entry(_ltx23, **_LTX2, **_LTX23),
    "LTXVideoTransformer3DModel": Entry(_ltx),
    "LTXVideoTransformer3DModel/per_token": Entry(plus(_ltx, timestep=_token_timesteps)),
    "MiniMaxH3Transformer3DModel": Entry(
        lambda s: minimax(s, audio=13, video=s.volume) | {"audio_hidden_states": s.randn(13, 32)},
        **MINIMAX,
    ),
    "MochiTransformer3DModel": Entry(lambda s: s.masked(s.video(), s.cast_t, torch.bool)),
    "MotifVideoTransformer3DModel": Entry(lambda s: s.masked(s.video(), s.t), **_MOTIF),
    "PAN2Transformer3DModel": Entry(_plain),
    "SanaVideoTransformer3DModel": Entry(lambda s: s.masked(s.video(), s.t), **SANA),
    "SanaWMLTX2RefinerTransformer3DModel": Entry(_sana_refiner, **_LTX2),
    "SanaWMTransformer3DModel": Entry(
        _sana_world, num_layers=4, softmax_every_n=2, linear_head_dim=HEAD
    ),
    "SkyReelsV2Transformer3DModel": Entry(_plain),
    "SkyReelsV2Transformer3DModel/per_frame": Entry(
        plus(_plain, timestep=_frame_timesteps, enable_diffusion_forcing=True)
    ),
    "WanAnimate2Transformer3DModel": Entry(lambda s: _animate2(s, "cached"), text_len=32),
    "WanAnimate2Transformer3DModel/reference": Entry(_animate2, text_len=32),
    "WanAnimateTransformer3DModel": Entry(_animate, **_WAN_IMAGE, **_ANIMATE),
    "WanTransformer3DModel": Entry(_plain),
    "WanTransformer3DModel/image": Entry(_wan_image, **_WAN_IMAGE),
    "WanTransformer3DModel/per_token": Entry(plus(_plain, timestep=_token_timesteps)),
    "WanVACETransformer3DModel": Entry(_vace, vace_layers=[0, 1]),
}
