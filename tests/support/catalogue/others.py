"""Transformers for audio, embeddings and proteins, and those that UNets are made of."""

import torch

from support.catalogue.entry import HEAD, POOLED, TEXT, WIDTH, Entry, keywords


def _sound(s, channels):
    return s.randn(channels, s.area)


def _ace(s):
    more = keywords(timestep_r=s.cast_sigma, context_latents=s.tokens(2 * s.area, 128))
    return s.call(s.tokens(2 * s.area, 64), s.cast_sigma, s.text(WIDTH), **more)


def _longcat(s):
    more = keywords(attention_mask=s.mask(torch.bool, s.area), latent_cond=s.tokens(channels=64))
    return s.masked(s.tokens(channels=64), s.cast_sigma, torch.bool, **more)


def _stable_audio(s):
    """The global state is one more token, and half of each head rotates."""
    rotary = tuple(table[:, : HEAD // 2] for table in s.rotary(s.area + 1))
    more = keywords(global_hidden_states=s.text(POOLED, 1), rotary_embedding=rotary)
    return s.call(_sound(s, 64), s.sigma[:1], **more)


def _stable_audio3(s):
    return s.masked(_sound(s, 256), s.sigma, torch.bool, global_hidden_states=s.randn(POOLED))


def _spectrogram(s):
    notes = [(s.text(WIDTH), s.mask(torch.bool))]
    frames = s.tokens(channels=128)
    return keywords(
        encodings_and_masks=notes, decoder_input_tokens=frames, decoder_noise_time=s.sigma
    )


def _prior(s):
    """The configuration fixes the length of the sequence."""
    more = keywords(proj_embedding=s.randn(TEXT), attention_mask=s.mask(torch.bool, 13))
    return s.call(s.randn(TEXT), s.t.long(), s.text(words=13), **more)


def _protein(s):
    mask = s.mask(torch.bool, s.area)
    roles = keywords(is_in_context_conditioning=~mask, supports_local_latent=mask)
    state = keywords(bb_ca=s.tokens(channels=3), local_latents=s.tokens(channels=32))
    times = keywords(bb_ca_time=s.sigma, local_latents_time=s.sigma)
    tokens = keywords(token_type=torch.randint(7, mask.shape))
    return state | times | tokens | keywords(padding_mask=mask, conditioning=roles)


def _spatial(s):
    return s.call(s.image(1), None, s.text(WIDTH))


def _share_keys(model):
    """Sets the processor that DreamLite's UNet does, since the default needs a key per head."""
    from diffusers.models.unets.unet_dreamlite import DreamLiteAttnProcessor2_0

    for block in model.transformer_blocks:
        for attention in (block.attn1, block.attn2):
            attention.set_processor(DreamLiteAttnProcessor2_0())
    return model


def _dual(s):
    """Its two transformers take 77 tokens of text and 257 of an image."""
    return s.call(s.image(1, WIDTH), None, s.text(WIDTH, 77 + 257))


def _temporal(s):
    return keywords(hidden_states=s.video(1).transpose(1, 2).flatten(0, 1), num_frames=s.frames)


_SPATIAL = keywords(in_channels=WIDTH, norm_num_groups=8)
_DREAMLITE = keywords(qk_norm="rms_norm", num_kv_heads=1, use_linear_projection=True)
_STABLE_AUDIO = keywords(num_key_value_attention_heads=2, global_states_input_dim=POOLED)
_STABLE_AUDIO |= keywords(cross_attention_input_dim=TEXT, cross_attention_dim=32)
_STABLE_AUDIO3 = keywords(embed_dim=WIDTH, cond_token_dim=TEXT, global_cond_dim=POOLED)
_PROTEIN = keywords(nlayers=3, token_dim=WIDTH, nheads=4, dim_cond=32, pair_repr_dim=24)
# The other features need a real molecule, and only widen the first projections.
_PROTEIN |= keywords(feats_seq=("xt_bb_ca", "xt_local_latents", "token_type"))
_PROTEIN |= keywords(feats_pair_repr=("xt_bb_ca_pair_dists",))

OTHERS = {
    "AceStepTransformer1DModel": Entry(_ace, num_key_value_heads=2, sliding_window=4),
    "DreamLiteTransformer2DModel": Entry(_spatial, _share_keys, **_SPATIAL, **_DREAMLITE),
    "DualTransformer2DModel": Entry(_dual, **_SPATIAL),
    "LongCatAudioDiTTransformer": Entry(
        _longcat, dit_dim=WIDTH, dit_depth=2, dit_heads=4, dit_text_dim=TEXT
    ),
    "MiniMaxMusic3RVQDepthDecoder": Entry(
        lambda s: keywords(inputs_embeds=s.randn(5 + s.size, WIDTH)), audio_vocab_size=50
    ),
    "MiniMaxMusic3Transformer1DModel": Entry(
        lambda s: s.call(_sound(s, 128), s.cast_sigma, s.text(32, s.area)),
        ff_inner_dim=96,
        rotary_dim=HEAD // 2,
    ),
    "PriorTransformer": Entry(_prior, embedding_dim=TEXT, num_embeddings=13),
    "RFD4ProteinaTransformer": Entry(_protein, **_PROTEIN, tri_mult_c=16),
    "StableAudio3DiTModel": Entry(_stable_audio3, **_STABLE_AUDIO3, num_memory_tokens=3),
    "StableAudioDiTModel": Entry(_stable_audio, **_STABLE_AUDIO),
    "T5FilmDecoder": Entry(_spectrogram, d_model=WIDTH, d_kv=HEAD, d_ff=96),
    "Transformer2DModel": Entry(_spatial, **_SPATIAL),
    "TransformerTemporalModel": Entry(_temporal, **_SPATIAL, cross_attention_dim=None),
}
