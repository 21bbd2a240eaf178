"""ControlNets. Each takes the inputs of the model that it steers, and a condition."""

import diffusers
import torch

from support.catalogue import images, unets, videos
from support.catalogue.entry import WIDTH, Entry, keywords, plus


def _latent(inputs):
    """The condition has the shape of the latents."""

    def with_condition(s):
        call = inputs(s)
        return call | keywords(controlnet_cond=s.noise(*call["hidden_states"].shape))

    return with_condition


def _pixels(s):
    return s.image(4, channels=3)


def _union(s):
    kinds = keywords(control_type=s.each([0, 1, 0, 0, 0, 0]), control_type_idx=[1])
    return unets.sdxl(s) | kinds | keywords(controlnet_cond=[_pixels(s)])


def _sparse(s):
    mask = torch.zeros_like(s.video(channels=1)).index_fill(2, torch.tensor(0), 1)
    return unets.motion(s) | keywords(controlnet_cond=s.video() * mask, conditioning_mask=mask)


def _cosmos(s):
    call = videos.cosmos2(s)
    call["latents"], padding = call.pop("hidden_states"), torch.zeros(1, 1, 16, 16, dtype=s.dtype)
    return call | keywords(controls_latents=s.video(channels=16), padding_mask=padding)


def _z_image(s):
    call = images.z_image(s)
    return call | keywords(control_context=[s.noise(33, *x.shape[1:]) for x in call["x"]])


def _borrow_z_image_embedders(model):
    transformer = images.IMAGES["ZImageTransformer2DModel"].make(diffusers.ZImageTransformer2DModel)
    model.gradient_checkpointing = False  # read in grad mode, but its constructor omits it
    return model.from_transformer(model, transformer)


_HINT = keywords(conditioning_embedding_out_channels=(8, 16))
_SD = unets.SD | _HINT | unets.levels(up=False)
_SDXL = _SD | unets.SDXL | unets.levels(up=False, plain_first=True)
_XS = keywords(ctrl_conditioning_embedding_out_channels=(8, 16), ctrl_block_out_channels=(16, 32))
_XS |= keywords(ctrl_num_attention_heads=2, ctrl_max_norm_num_groups=8, norm_num_groups=8)
_Z_IMAGE = keywords(control_layers_places=[0, 1], control_refiner_layers_places=[0, 1])
_Z_IMAGE |= keywords(control_in_dim=33, add_control_noise_refiner="control_noise_refiner")

CONTROLNETS = {
    "ControlNetModel": Entry(plus(unets.denoise, controlnet_cond=_pixels), **_SD),
    "ControlNetModel/sdxl": Entry(plus(unets.sdxl, controlnet_cond=_pixels), **_SDXL),
    "ControlNetUnionModel": Entry(
        _union, **_SDXL, num_trans_channel=32, num_trans_head=2, num_proj_channel=32
    ),
    "CosmosControlNetModel": Entry(
        _cosmos, **videos.COSMOS2, n_controlnet_blocks=2, model_channels=WIDTH
    ),
    "FluxControlNetModel": Entry(_latent(images.flux), guidance_embeds=True),
    "HunyuanDiT2DControlNetModel": Entry(
        _latent(images.hunyuan_dit), **images.HUNYUAN_DIT, transformer_num_layers=6
    ),
    "QwenImageControlNetModel": Entry(_latent(images.qwen)),
    "SanaControlNetModel": Entry(_latent(images.sana), **images.SANA),
    "SD3ControlNetModel": Entry(_latent(images.sd3)),
    # SD3.5's ControlNets have blocks without text, and take latents that are already embedded.
    "SD3ControlNetModel/sd35": Entry(
        plus(
            _latent(images.sd3),
            hidden_states=lambda s: s.tokens(channels=WIDTH),
            encoder_hidden_states=None,
        ),
        joint_attention_dim=None,
        use_pos_embed=False,
        pos_embed_type=None,
    ),
    "SparseControlNetConditioningEmbedding": Entry(
        lambda s: keywords(conditioning=_pixels(s)),
        conditioning_embedding_channels=32,
        block_out_channels=(8, 16),
    ),
    "SparseControlNetModel": Entry(
        _sparse, **_SD | unets.MOTION | unets.levels("Motion", up=False)
    ),
    "UNetControlNetXSModel": Entry(
        plus(unets.denoise, controlnet_cond=_pixels), **_XS, **unets.levels()
    ),
    "ZImageControlNetModel": Entry(_z_image, _borrow_z_image_embedders, **_Z_IMAGE),
}
