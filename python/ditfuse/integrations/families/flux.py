"""FLUX.1."""

from typing import Any

import torch
from torch import Tensor

from ditfuse.integrations import streams
from ditfuse.integrations.attention import (
    IMAGE_READERS,
    JOINT_QK_NORMS,
    TEXT_READERS,
    UNKNOWN_ARGUMENTS,
    Tokens,
    attend,
    joint_qk,
    library,
    project_out,
    share,
    split_heads,
    tables_on,
    wants_beside_mlp,
    wants_of_streams,
)
from ditfuse.integrations.families.adaptive_norms import modulate
from ditfuse.integrations.formulas import LAYER_NORM, TANH_GELU
from ditfuse.integrations.fusion import fuses
from ditfuse.integrations.joins import join_tokens, project_beside_mlp, smallest_parts
from ditfuse.integrations.sources import Source

SECOND_NORMS = dict.fromkeys(("norm2", "norm2_context"), LAYER_NORM)


@fuses(Source("FluxTransformerBlock"), bypasses=SECOND_NORMS)
def double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    image_fp8, text_fp8 = wants_of_streams(block.attn, joint_attention_kwargs)
    image, *image_parts = modulate(block.norm1, hidden_states, temb, image_fp8)
    text, *text_parts = modulate(block.norm1_context, encoder_hidden_states, temb, text_fp8)
    attended = list(
        block.attn(
            hidden_states=image,
            encoder_hidden_states=text,
            image_rotary_emb=image_rotary_emb,
            **(joint_attention_kwargs or {}),
        )
    )
    del image, text
    image = streams.finish_next(block.norm2, block.ff, hidden_states, attended, image_parts)
    if len(attended) > 1:  # an IP-Adapter's processor has a third result
        image = image + attended[1]
    text = streams.finish_next(
        block.norm2_context, block.ff_context, encoder_hidden_states, attended, text_parts
    )
    return streams.clip_half(text), image


@fuses(Source("FluxSingleTransformerBlock"), bypasses={"act_mlp": TANH_GELU})
def single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    x = join_tokens(encoder_hidden_states, hidden_states)
    options = joint_attention_kwargs or {}
    normed, gate = modulate(block.norm, x, temb, wants_beside_mlp(block, options))
    residual = smallest_parts(x, encoder_hidden_states, hidden_states)
    del x
    update = project_beside_mlp(
        block,
        normed,
        lambda: block.attn(hidden_states=normed, image_rotary_emb=image_rotary_emb, **options),
    )
    x = streams.clip_half(streams.add_to_parts(residual, update, streams.as_rows(gate)))
    cut = encoder_hidden_states.shape[1]
    return x[:, :cut], x[:, cut:]


def attend_jointly(
    attn: Any, image: Tensor, text: Tensor | None, mask: Tensor | None, rotary: Any
) -> Tensor:
    """Attention over the text, if any, and then the image, with one table for both."""
    return attend(attn, *_joint_qkv(attn, image, text, rotary), mask)


def _joint_qkv(
    attn: Any, image: Tensor, text: Tensor | None, rotary: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """This is kept separate so that the unnormalised q and k are freed before attention."""
    inputs = share(attn, image, IMAGE_READERS), share(attn, text, TEXT_READERS)
    projections = library(attn)._get_qkv_projections(attn, *inputs)
    q, k, v = split_heads(attn.head_dim, *projections[:3])
    if text is None:
        q, k = Tokens(q, k, attn.norm_q, attn.norm_k, tables_on(q, rotary)).norm_and_rotate()
        return q, k, v
    text_q, text_k, text_v = split_heads(attn.head_dim, *projections[3:])
    cut = text.shape[1]
    q, k = joint_qk(
        Tokens(
            text_q, text_k, attn.norm_added_q, attn.norm_added_k, tables_on(q, rotary, slice(cut))
        ),
        Tokens(q, k, attn.norm_q, attn.norm_k, tables_on(q, rotary, slice(cut, None))),
    )
    return q, k, torch.cat([text_v, v], 1)


@fuses(
    Source("FluxAttention"),
    processor=Source("FluxAttnProcessor", "__call__", "apply_rotary_emb"),
    bypasses=JOINT_QK_NORMS,
    takes_fp8=True,
)
def attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Any = None,
    **others: Any,
) -> Any:
    text = encoder_hidden_states
    # Blocks without an IP-Adapter of their own are handed its input too, and ignore it.
    unknown = [name for name in others if name not in ("ip_hidden_states", "ip_adapter_masks")]
    if unknown or (text is None) != (attn.added_kv_proj_dim is None):
        return UNKNOWN_ARGUMENTS
    attended = attend_jointly(attn, hidden_states, text, attention_mask, image_rotary_emb)
    if text is None:
        return attended
    cut = text.shape[1]
    image = project_out(attn, attended[:, cut:].contiguous())
    return image, attn.to_add_out(attended[:, :cut].contiguous())
