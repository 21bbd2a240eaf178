"""VAE decoders at full size, as models whose step is one decoding."""

from functools import partial
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from bench.zoo import Inputs, Model

_FLUX = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
    "latent_channels": 16,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
}
_SDXL = _FLUX | {
    "latent_channels": 4,
    "use_quant_conv": True,
    "use_post_quant_conv": True,
    "scaling_factor": 0.13025,
    "shift_factor": None,
    "force_upcast": False,
}


class Decoding(nn.Module):
    def __init__(self, cls: Any, **config: Any) -> None:
        super().__init__()
        self.vae = cls(**config)
        self.config = self.vae.config

    def forward(self, hidden_states: Tensor) -> Any:
        return self.vae.decode(hidden_states).sample


def make_channels_last(model: nn.Module) -> None:
    for weight in model.parameters():
        if weight.dim() in (4, 5):
            layout = torch.channels_last if weight.dim() == 4 else torch.channels_last_3d
            weight.data = weight.data.contiguous(memory_format=layout)


def compile_decoder(vae: Any, autotune: bool = False) -> None:
    """The best recipe for the compiler: channels-last weights, and the decoder as one graph."""
    make_channels_last(vae.decoder)
    # Wan's decoder breaks the graph, so each of its blocks is compiled for each state of its cache.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    vae.decoder.compile(dynamic=False, mode="max-autotune-no-cudagraphs" if autotune else None)


def _latents(spec: Model, config: Any, batch: int) -> Inputs:
    channels = config.get("z_dim") or config.latent_channels
    space = spec.grid if spec.grid[0] else spec.grid[1:]
    return {"hidden_states": torch.randn(batch, channels, *space)}


def _decoder(label: str, cls: Any, frames: int, height: int, width: int, **config: Any) -> Model:
    """The sizes are the latent's. An image VAE has 0 frames."""
    return Model(label, partial(Decoding, cls), _latents, config, (frames, height, width))


VAES = {
    "vae_flux": _decoder("FLUX.1 VAE, 1024²", diffusers.AutoencoderKL, 0, 128, 128, **_FLUX),
    "vae_sdxl": _decoder("SDXL VAE, 1024²", diffusers.AutoencoderKL, 0, 128, 128, **_SDXL),
    "vae_qwen": _decoder("Qwen-Image VAE, 1024²", diffusers.AutoencoderKLQwenImage, 1, 128, 128),
    "vae_wan": _decoder("Wan 2.1 VAE, 480p, 81 frames", diffusers.AutoencoderKLWan, 21, 60, 104),
    "vae_hunyuan": _decoder(
        "HunyuanVideo VAE, 256², 17 frames", diffusers.AutoencoderKLHunyuanVideo, 5, 32, 32
    ),
    "vae_ltx": _decoder(
        "LTX-Video VAE, 512×704, 161 frames", diffusers.AutoencoderKLLTXVideo, 21, 16, 22
    ),
}
