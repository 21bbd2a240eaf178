"""One file for each family of models. Importing a file registers its fusions."""

from ditfuse.integrations.families import (
    adaptive_norms,
    flux,
    flux2,
    fp8_linear,
    hunyuan_video,
    layers,
    ltx,
    qwen_image,
    spatial_transformer,
    vision_towers,
    wan,
    wan_vae,
)

__all__ = [
    "adaptive_norms",
    "flux",
    "flux2",
    "fp8_linear",
    "hunyuan_video",
    "layers",
    "ltx",
    "qwen_image",
    "spatial_transformer",
    "vision_towers",
    "wan",
    "wan_vae",
]
