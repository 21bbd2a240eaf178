"""diffusers' adaptive LayerNorms, which FLUX, Qwen-Image, HunyuanVideo and many others share."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ditfuse.integrations import streams
from ditfuse.integrations.formulas import LAYER_NORM
from ditfuse.integrations.fp8_inputs import Fp8, runs_fused
from ditfuse.integrations.fusion import Declined, fuses
from ditfuse.integrations.outcomes import FUSED, note_outcome
from ditfuse.integrations.slots import MARK
from ditfuse.integrations.sources import Source

NORM = {"norm": LAYER_NORM}
_OTHER_RANKS = Declined("its input is not [B, S, D] with an embedding of [B, D]")


def _modulate(layer: Any, x: Tensor, emb: Tensor, parts: int, fp8: Fp8 = None) -> Any:
    if x.dim() != 3 or emb.dim() != 2:
        return _OTHER_RANKS
    shift, scale, *rest = layer.linear(layer.silu(emb)).chunk(parts, 1)
    return streams.norm(layer.norm, x, scale, shift, fp8), *rest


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


FP8_PRODUCERS: dict[str, Callable[..., Any]] = {
    "adaptive_norms.zero": partial(_modulate, parts=6),
    "adaptive_norms.zero_single": partial(_modulate, parts=3),
}
"""By a fusion's name, its forward with one more argument: `fp8`, which its readers want."""


def modulate(layer: Any, x: Tensor, emb: Tensor, fp8: Fp8, *others: Any) -> Any:
    """Calls an adaptive norm. Its first result is FP8 if that is wanted and can be had."""
    if fp8 is not None and runs_fused(layer):
        producer = FP8_PRODUCERS.get(getattr(layer, MARK).fusion.name)
        results = _OTHER_RANKS if producer is None else producer(layer, x, emb, *others, fp8=fp8)
        if not isinstance(results, Declined):
            note_outcome(layer, FUSED)
            return results
    return layer(x, emb, *others) if others else layer(x, emb=emb)
