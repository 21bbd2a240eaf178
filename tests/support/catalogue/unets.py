"""UNets. Most have two levels, and the Sampler's grid is that of the lower one."""

import torch

from support.catalogue.entry import POOLED, TEXT, WIDTH, Entry, keywords


def denoise(s, sample=None, **more):
    """Pipelines give a UNet one timestep for the whole batch."""
    sample = s.image(channels=4) if sample is None else sample
    return keywords(sample=sample, timestep=s.t[0], encoder_hidden_states=s.text(WIDTH)) | more


def sdxl(s):
    added = keywords(text_embeds=s.randn(POOLED), time_ids=s.each([48, 80, 0, 0, 48, 80]))
    return denoise(s, added_cond_kwargs=added)


def _video(s):
    return denoise(s, s.video())


def motion(s):
    return _video(s) | keywords(encoder_hidden_states=s.text(WIDTH).repeat_interleave(s.frames, 0))


def _i2vgen(s):
    image = keywords(image_latents=s.video(), image_embeddings=s.text(WIDTH, 1))
    return _video(s) | image | keywords(fps=s.each(16, torch.int64))


def _svd(s):
    """It attends to one token, the embedding of the first frame."""
    more = keywords(encoder_hidden_states=s.text(WIDTH, 1), added_time_ids=s.each([6, 127, 0]))
    return denoise(s, s.video().transpose(1, 2).contiguous()) | more


def _dreamlite(s):
    more = keywords(encoder_hidden_states=s.text(), encoder_attention_mask=s.mask())
    return denoise(s, s.image(4), added_cond_kwargs={"time_ids": s.each([96, 160])}) | more


def _kandinsky3(s):
    """It has four levels."""
    sample = s.randn(4, 16, 8 * s.height)
    return denoise(s, sample, encoder_attention_mask=s.mask(torch.bool))


def _cascade(s):
    """It takes sines of 10000 times the timestep in its own dtype, so only a tiny one is stable."""
    clip = keywords(clip_text_pooled=s.text(POOLED, 1), clip_text=s.text(), clip_img=s.text(32, 1))
    return keywords(sample=s.image(1), timestep_ratio=s.cast_sigma / 2048, **clip)


def _uvit(s):
    ids = torch.randint(50, (s.batch, 4 + 2 * s.size, 4 + 2 * s.size))
    more = keywords(pooled_text_emb=s.randn(POOLED), micro_conds=s.each([64, 64, 0, 0, 6]))
    return keywords(input_ids=ids, encoder_hidden_states=s.text(), **more)


def levels(kind="2D", up=True, plain_first=False):
    """One level with attention and one without, which SDXL puts first."""
    prefixes = ("", "CrossAttn") if plain_first else ("CrossAttn", "")
    config = keywords(down_block_types=tuple(f"{p}DownBlock{kind}" for p in prefixes))
    if up:
        config |= keywords(up_block_types=tuple(f"{p}UpBlock{kind}" for p in prefixes[::-1]))
    return config | keywords(block_out_channels=(32, 64))


# These classes refuse `num_attention_heads`, and most take their count from `attention_head_dim`.
SD = keywords(num_attention_heads=None, attention_head_dim=4, norm_num_groups=8, layers_per_block=1)
SDXL = keywords(use_linear_projection=True, transformer_layers_per_block=(1, 2))
SDXL |= keywords(addition_embed_type="text_time", addition_time_embed_dim=8)
SDXL |= keywords(projection_class_embeddings_input_dim=POOLED + 6 * 8)
MOTION = keywords(motion_num_attention_heads=2, norm_num_groups=8, layers_per_block=1)
_SD_3D = SD | levels("3D") | keywords(attention_head_dim=16)
_DDPM = keywords(block_out_channels=(32, 64), norm_num_groups=8, layers_per_block=1)
_DDPM |= keywords(down_block_types=("DownBlock2D", "AttnDownBlock2D"))
_DDPM |= keywords(up_block_types=("AttnUpBlock2D", "UpBlock2D"))
_DREAMLITE = keywords(block_out_channels=(32, 32, 64), use_linear_projection=True)
_DREAMLITE |= keywords(encoder_hid_dim=TEXT, encoder_hid_dim_type="text_proj_rms")
_DREAMLITE |= keywords(addition_embed_type="time", addition_time_embed_dim=8)
_DREAMLITE |= keywords(projection_class_embeddings_input_dim=2 * 8)
_KANDINSKY3 = keywords(block_out_channels=(32, 32, 64, 64), layers_per_block=2, groups=4)
_KANDINSKY3 |= keywords(time_embedding_dim=32, encoder_hid_dim=WIDTH)
_CASCADE = keywords(conditioning_dim=48, block_out_channels=(64, 64), num_attention_heads=(4, 4))
_CASCADE |= keywords(down_num_layers_per_block=(1, 1), up_num_layers_per_block=(1, 1))
_CASCADE |= keywords(clip_text_pooled_in_channels=POOLED, clip_text_in_channels=TEXT)
_CASCADE |= keywords(clip_image_in_channels=32)
_UVIT = keywords(cond_embed_dim=POOLED, micro_cond_encode_dim=8, micro_cond_embed_dim=5 * 8)
_UVIT |= keywords(encoder_hidden_size=TEXT, vocab_size=50, codebook_size=48, in_channels=32)
_UVIT |= keywords(block_out_channels=32, num_res_blocks=1, block_num_heads=2)

UNETS = {
    "DreamLiteUNetModel": Entry(_dreamlite, **SD, **_DREAMLITE),
    "I2VGenXLUNet": Entry(_i2vgen, **_SD_3D),
    "Kandinsky3UNet": Entry(_kandinsky3, **_KANDINSKY3),
    "StableCascadeUNet": Entry(_cascade, **_CASCADE, switch_level=(False,)),
    "UNet1DModel": Entry(
        lambda s: keywords(sample=s.randn(2, 16 * s.height), timestep=s.sigma[0]),
        extra_in_channels=16,
        time_embedding_dim=16,
    ),
    "UNet2DConditionModel": Entry(denoise, **SD, **levels()),
    "UNet2DConditionModel/sdxl": Entry(sdxl, **SD, **SDXL, **levels(plain_first=True)),
    "UNet2DModel": Entry(lambda s: keywords(sample=s.image(), timestep=s.t[0].long()), **_DDPM),
    "UNet3DConditionModel": Entry(_video, **_SD_3D),
    "UNetMotionModel": Entry(motion, **MOTION, **levels("Motion")),
    "UNetSpatioTemporalConditionModel": Entry(
        _svd,
        **levels("SpatioTemporal"),
        layers_per_block=1,
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=3 * 8,
    ),
    "UVit2DModel": Entry(_uvit, **_UVIT),
}
