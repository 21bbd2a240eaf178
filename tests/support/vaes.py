"""Small VAEs with random weights, and inputs for their encoders and decoders."""

from functools import partial

import diffusers
import torch

from support.small_models import cast, randomize

_KL = {
    "block_out_channels": (16, 32),
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "layers_per_block": 1,
    "latent_channels": 4,
    "norm_num_groups": 4,
}
_WAN = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2, 2, 4], "num_res_blocks": 1}
_WAN_22 = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
_LTX = {
    "latent_channels": 4,
    "block_out_channels": (16, 32),
    "decoder_block_out_channels": (16, 32),
    "down_block_types": ["LTXVideoDownBlock3D"] * 2,
    "layers_per_block": (1, 1, 1),
    "decoder_layers_per_block": (1, 1, 1),
    "spatio_temporal_scaling": (True, False),
    "decoder_spatio_temporal_scaling": (True, False),
    "patch_size": 2,
}

VAES = {
    "kl": partial(diffusers.AutoencoderKL, **_KL),
    "flux2": partial(diffusers.AutoencoderKLFlux2, **_KL),
    "wan": partial(diffusers.AutoencoderKLWan, **_WAN),
    "wan22": partial(
        diffusers.AutoencoderKLWan,
        **_WAN | _WAN_22 | {"dim_mult": [1, 2, 4, 4]},
        scale_factor_spatial=16,
    ),
    "qwen_image": partial(diffusers.AutoencoderKLQwenImage, **_WAN),
    "hunyuan_video": partial(
        diffusers.AutoencoderKLHunyuanVideo,
        latent_channels=4,
        block_out_channels=(8, 8, 16, 32),
        layers_per_block=1,
        norm_num_groups=4,
    ),
    "ltx": partial(diffusers.AutoencoderKLLTXVideo, **_LTX),
    "ltx_timestep": partial(
        diffusers.AutoencoderKLLTXVideo,
        **_LTX | {"decoder_block_out_channels": (32, 32)},
        timestep_conditioning=True,
        decoder_inject_noise=(True, False, True),
    ),
}
HAND_WRITTEN = ["wan", "wan22", "qwen_image"]
IMAGES = ["kl", "flux2"]


def build(name, device="cpu", dtype=torch.float32):
    """Has the same weights at every call and in every dtype."""
    torch.manual_seed(0)
    vae = randomize(VAES[name]().eval())
    for key, parameter in vae.named_parameters():
        if key.endswith("gamma"):
            parameter.data = (parameter.data + 1).bfloat16().float()
    return cast(vae, dtype).to(device)


def _random(vae, *shape, seed):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.bfloat16().to(vae.device, vae.dtype)


def _frames(vae, count):
    is_image = isinstance(vae, (diffusers.AutoencoderKL, diffusers.AutoencoderKLFlux2))
    return () if is_image else (count,)


def latents(vae, frames=3, size=(4, 6), batch=2, seed=1):
    return _random(vae, batch, 4, *_frames(vae, frames), *size, seed=seed)


def pixels(vae, frames=9, size=(32, 48), batch=2, seed=1):
    return _random(vae, batch, 3, *_frames(vae, frames), *size, seed=seed)


@torch.no_grad()
def decode(vae, z):
    torch.manual_seed(0)  # LTX's decoder may add noise.
    timestep = [z.new_full(z.shape[:1], 0.0625)] if vae.config.get("timestep_conditioning") else []
    return vae.decode(z, *timestep).sample


@torch.no_grad()
def encode(vae, x):
    return vae.encode(x).latent_dist.parameters
