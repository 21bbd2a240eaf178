"""Qwen-Image, and its editing models."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ditfuse.integrations import streams
from ditfuse.integrations.attention import (
    DIFFUSERS_ATTENTION,
    JOINT_QK_NORMS,
    LACKS_TEXT_NORMS,
    NO_ROTATION,
    UNKNOWN_ARGUMENTS,
    Tokens,
    attend,
    complex_tables,
    joint_qk,
    project_out,
    project_streams,
    wants_of_streams,
)
from ditfuse.integrations.formulas import LAYER_NORM
from ditfuse.integrations.fusion import fuses
from ditfuse.integrations.sources import Source


@fuses(
    Source("QwenImageTransformerBlock", "forward", "_modulate"),
    bypasses=dict.fromkeys(("img_norm1", "img_norm2", "txt_norm1", "txt_norm2"), LAYER_NORM),
)
def block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    modulate_index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    modulation, index = block.img_mod(temb), modulate_index
    if index is not None:  # the second half of the batch is each sample's row for reference tokens
        modulation = modulation.unflatten(0, (2, -1)).transpose(0, 1)
    shift, scale, *image_parts = modulation.chunk(6, -1)
    text_modulation = block.txt_mod(temb.chunk(2)[0] if block.zero_cond_t else temb)
    text_shift, text_scale, *text_parts = text_modulation.chunk(6, -1)
    image_fp8, text_fp8 = wants_of_streams(block.attn, joint_attention_kwargs)
    attended = list(
        block.attn(
            hidden_states=streams.norm(
                block.img_norm1, hidden_states, scale, shift, image_fp8, index=index
            ),
            encoder_hidden_states=streams.norm(
                block.txt_norm1, encoder_hidden_states, text_scale, text_shift, text_fp8
            ),
            encoder_hidden_states_mask=encoder_hidden_states_mask,
            image_rotary_emb=image_rotary_emb,
            **(joint_attention_kwargs or {}),
        )
    )
    image = streams.finish_next(
        block.img_norm2, block.img_mlp, hidden_states, attended, image_parts, index
    )
    text = streams.finish_next(
        block.txt_norm2, block.txt_mlp, encoder_hidden_states, attended, text_parts
    )
    return streams.clip_half(text), streams.clip_half(image)


@fuses(
    DIFFUSERS_ATTENTION,
    processor=Source("QwenDoubleStreamAttnProcessor2_0", "__call__", "apply_rotary_emb_qwen"),
    bypasses=JOINT_QK_NORMS,
    unless=LACKS_TEXT_NORMS,
    takes_fp8=True,
)
def attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    *,
    encoder_hidden_states_mask: Tensor | None = None,
    image_rotary_emb: Any = None,
    **others: Any,
) -> Any:
    image, text, mask = hidden_states, encoder_hidden_states, encoder_hidden_states_mask
    if others or text is None or attention_mask is not None:
        return UNKNOWN_ARGUMENTS
    if mask is not None:
        mask = F.pad(mask, (0, image.shape[1]), value=True)[:, None, None]
    q, k, text_q, text_k, v = project_streams(attn, image, text, text_first=True)
    image_tables = text_tables = NO_ROTATION
    if image_rotary_emb is not None:
        image_tables, text_tables = map(complex_tables, image_rotary_emb)
    q, k = joint_qk(
        Tokens(text_q, text_k, attn.norm_added_q, attn.norm_added_k, text_tables),
        Tokens(q, k, attn.norm_q, attn.norm_k, image_tables),
    )
    attended = attend(attn, q, k, v, mask)
    cut = text.shape[1]
    image = project_out(attn, attended[:, cut:].contiguous())
    return image, attn.to_add_out(attended[:, :cut].contiguous())
