"""diffusers' adaptive LayerNorms, which FLUX, Qwen-Image, HunyuanVideo and many others share."""

from typing import Any

from torch import Tensor

from ditfuse.integrations import streams
from ditfuse.integrations.formulas import LAYER_NORM
from ditfuse.integrations.fusion import Declined, fuses
from ditfuse.integrations.sources import Source

NORM = {"norm": LAYER_NORM}
_OTHER_RANKS = Declined("its input is not [B, S, D] with an embedding of [B, D]")


def _modulate(layer: Any, x: Tensor, emb: Tensor, parts: int) -> Any:
    if x.dim() != 3 or emb.dim() != 2:
        return _OTHER_RANKS
    shift, scale, *rest = layer.linear(layer.silu(emb)).chunk(parts, 1)
    return streams.norm(layer.norm, x, scale, shift), *rest


@fuses(
    Source("AdaLayerNormZero"),
    bypasses=NORM,
    unless={"it embeds the timestep itself": lambda layer: layer.emb is not None},
)
def zero(
    layer: Any,
    x: Tensor,
    timestep: Any = None,
    class_labels: Any = None,
    hidden_dtype: Any = None,
    emb: Any = None,
) -> Any:
    return _modulate(layer, x, emb, 6)


@fuses(Source("AdaLayerNormZeroSingle"), bypasses=NORM)
def zero_single(layer: Any, x: Tensor, emb: Any = None) -> Any:
    return _modulate(layer, x, emb, 3)


@fuses(Source("AdaLayerNormContinuous"), bypasses=NORM)
def continuous(layer: Any, x: Tensor, conditioning_embedding: Tensor) -> Any:
    emb = conditioning_embedding
    if x.dim() != 3 or emb.dim() != 2:
        return _OTHER_RANKS
    scale, shift = layer.linear(layer.silu(emb).to(x.dtype)).chunk(2, 1)
    return streams.norm(layer.norm, x, scale, shift)
