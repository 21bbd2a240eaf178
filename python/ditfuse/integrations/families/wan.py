"""Wan 2.1 and 2.2."""

from typing import Any

import torch
from torch import Tensor

from ditfuse.integrations import mlps, streams
from ditfuse.integrations.attention import (
    CONTEXT_READERS,
    IMAGE_READERS,
    NO_ROTATION,
    QK_NORMS,
    TEXT_READERS,
    UNKNOWN_ARGUMENTS,
    Tokens,
    attend,
    library,
    project_out,
    share,
    wants,
)
from ditfuse.integrations.formulas import LAYER_NORM
from ditfuse.integrations.fusion import fuses
from ditfuse.integrations.sources import Source

_TEXT_TOKENS = 512  # the context holds any image tokens, then this many of text


def _no_wider(update: Tensor, residual: Tensor) -> Tensor:
    """Wan's gated sums keep the residual's dtype."""
    return update if residual.dtype in (update.dtype, torch.float32) else update.to(residual.dtype)


@fuses(Source("WanTransformerBlock"), bypasses=dict.fromkeys(("norm1", "norm3"), LAYER_NORM))
def block(
    block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
) -> Tensor:
    table = block.scale_shift_table.float()
    # A timestep for every token would make the sum six times the activation, in float32.
    per_token = temb.dim() == 4
    parts = temb.unbind(2) if per_token else (table + temb).chunk(6, 1)
    tables = table.unbind(1) if per_token else (None,) * 6

    def modulation(**positions: int) -> dict[str, Any]:
        rows = {name: parts[i] for name, i in positions.items()}
        return rows | {f"{name}_table": tables[i] for name, i in positions.items()}

    x = hidden_states
    fp8 = wants(block.attn1, IMAGE_READERS)
    update = block.attn1(
        streams.norm(block.norm1, x, fp8=fp8, **modulation(shift=0, scale=1)),
        None,
        None,
        rotary_emb,
    )
    update = _no_wider(update, x)
    if LAYER_NORM.fits(block.norm2):
        fp8 = wants(block.attn2, IMAGE_READERS)
        normed, x = streams.add_and_norm(block.norm2, x, update, fp8=fp8, **modulation(gate=2))
    else:
        # This norm alone has weights, so offloading hooks it. Some models have an Identity here.
        x = streams.add(x, update, **modulation(gate=2))
        normed = block.norm2(x.float()).type_as(x)
    update = block.attn2(normed, encoder_hidden_states, None, None)
    fp8, up, down = mlps.plan(block.ffn)
    normed, x = streams.add_and_norm(
        block.norm3, x, update, fp8=fp8, **modulation(shift=3, scale=4)
    )
    del update  # The MLP is where memory peaks.
    update = up(normed)
    del normed
    update = down(update)
    return streams.add(x, _no_wider(update, x), **modulation(gate=5))


@fuses(
    Source("WanAttention"),
    processor=Source("WanAttnProcessor", "__call__"),
    bypasses=QK_NORMS,
    takes_fp8=True,
)
def attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    attention_mask: Tensor | None = None,
    rotary_emb: Any = None,
    **others: Any,
) -> Any:
    if others:
        return UNKNOWN_ARGUMENTS

    def heads(*projections: Tensor) -> list[Tensor]:
        return [projection.unflatten(2, (attn.heads, -1)) for projection in projections]

    text, image = encoder_hidden_states, None
    if attn.add_k_proj is not None:
        cut = text.shape[1] - _TEXT_TOKENS
        image, text = text[:, :cut], text[:, cut:]
    if text is None:
        hidden_states = share(attn, hidden_states, IMAGE_READERS)
    text = share(attn, text, CONTEXT_READERS)
    q, k, v = heads(*library(attn)._get_qkv_projections(attn, hidden_states, text))
    tables = NO_ROTATION
    if rotary_emb is not None:
        # The model reads even cosines and odd sines, as the kernel reads a complex table.
        tables = rotary_emb[0].float()[..., 0::2], rotary_emb[1].float()[..., 1::2]
    q, k = Tokens(q, k, attn.norm_q, attn.norm_k, tables).norm_and_rotate()
    if image is not None:
        image = share(attn, image, TEXT_READERS)
        image_k, image_v = library(attn)._get_added_kv_projections(attn, image)
        image_k, image_v = heads(attn.norm_added_k(image_k), image_v)
        image = attend(attn, q, image_k, image_v, None, sharded=False)
    attended = attend(attn, q, k, v, attention_mask, sharded=text is None)
    return project_out(attn, attended if image is None else attended + image)
