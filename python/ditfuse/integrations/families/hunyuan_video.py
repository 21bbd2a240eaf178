"""HunyuanVideo, with and without token replacement."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ditfuse.integrations import streams
from ditfuse.integrations.attention import (
    DIFFUSERS_ATTENTION,
    IMAGE_READERS,
    JOINT_QK_NORMS,
    LACKS_TEXT_NORMS,
    UNKNOWN_ARGUMENTS,
    Tokens,
    attend,
    joint_qk,
    project_out,
    project_streams,
    share,
    split_heads,
    tables_on,
    wants_beside_mlp,
    wants_of_streams,
)
from ditfuse.integrations.families.adaptive_norms import FP8_PRODUCERS, NORM, modulate
from ditfuse.integrations.families.flux import SECOND_NORMS
from ditfuse.integrations.formulas import TANH_GELU
from ditfuse.integrations.fp8_inputs import Fp8
from ditfuse.integrations.fusion import fuses
from ditfuse.integrations.joins import join_tokens, project_beside_mlp
from ditfuse.integrations.sources import Source

Maybe = Tensor | None
Pair = tuple[Tensor, Tensor]


def _is_first_frame(x: Tensor, tokens: int) -> Tensor:
    """The index of token replacement, which gives the first frame the second row."""
    return (torch.arange(x.shape[1], device=x.device) < tokens).int()


def _both_rows(parts: list[Tensor]) -> list[Tensor]:
    """The ordinary parts and then the first frame's, as [B, 2, D] each."""
    half = len(parts) // 2
    return [torch.stack(pair, 1) for pair in zip(parts[:half], parts[half:], strict=True)]


def _replacing_norm(
    layer: Any, x: Tensor, emb: Tensor, first_emb: Tensor, tokens: int, parts: int, fp8: Fp8 = None
) -> Any:
    rows = [layer.linear(layer.silu(embedding)) for embedding in (emb, first_emb)]
    shift, scale = torch.stack(rows, 1).chunk(parts, -1)[:2]
    normed = streams.norm(layer.norm, x, scale, shift, fp8, index=_is_first_frame(x, tokens))
    return normed, *rows[0].chunk(parts, 1)[2:], *rows[1].chunk(parts, 1)[2:]


@fuses(Source("HunyuanVideoTokenReplaceAdaLayerNormZero"), bypasses=NORM)
def replacing_norm(
    layer: Any,
    hidden_states: Tensor,
    emb: Tensor,
    token_replace_emb: Tensor,
    first_frame_num_tokens: int,
) -> Any:
    return _replacing_norm(layer, hidden_states, emb, token_replace_emb, first_frame_num_tokens, 6)


@fuses(Source("HunyuanVideoTokenReplaceAdaLayerNormZeroSingle"), bypasses=NORM)
def replacing_norm_single(
    layer: Any,
    hidden_states: Tensor,
    emb: Tensor,
    token_replace_emb: Tensor,
    first_frame_num_tokens: int,
) -> Any:
    return _replacing_norm(layer, hidden_states, emb, token_replace_emb, first_frame_num_tokens, 3)


FP8_PRODUCERS["hunyuan_video.replacing_norm"] = partial(_replacing_norm, parts=6)
FP8_PRODUCERS["hunyuan_video.replacing_norm_single"] = partial(_replacing_norm, parts=3)


def _double(
    block: Any, inputs: Pair, temb: Tensor, mask: Maybe, rotary: Any, replacement: Any = None
) -> Pair:
    # A stock patch embedding leaves the video transposed, and every stock sum would keep it so.
    residual, text_residual = inputs[0].contiguous(), inputs[1]
    video_fp8, text_fp8 = wants_of_streams(block.attn)
    if replacement:
        video, *parts = modulate(block.norm1, residual, temb, video_fp8, *replacement)
        parts, index = _both_rows(parts), _is_first_frame(residual, replacement[1])
    else:
        (video, *parts), index = modulate(block.norm1, residual, temb, video_fp8), None
    text, *text_parts = modulate(block.norm1_context, text_residual, temb, text_fp8)
    attended = list(
        block.attn(
            hidden_states=video,
            encoder_hidden_states=text,
            attention_mask=mask,
            image_rotary_emb=rotary,
        )
    )
    del video, text
    video = streams.finish_next(block.norm2, block.ff, residual, attended, parts, index)
    return video, streams.finish_next(
        block.norm2_context, block.ff_context, text_residual, attended, text_parts
    )


def _single(
    block: Any, inputs: Pair, temb: Tensor, mask: Maybe, rotary: Any, replacement: Any = None
) -> Pair:
    x, cut = join_tokens(*inputs), inputs[0].shape[1]
    fp8 = wants_beside_mlp(block)
    if replacement:
        normed, *gates = modulate(block.norm, x, temb, fp8, *replacement)
        (gate,), index = _both_rows(gates), _is_first_frame(x, replacement[1])
    else:
        (normed, gate), index = modulate(block.norm, x, temb, fp8), None

    def attend_to_both() -> Any:
        video, text = block.attn(
            hidden_states=normed[:, :cut],
            encoder_hidden_states=normed[:, cut:],
            attention_mask=mask,
            image_rotary_emb=rotary,
        )
        return join_tokens(video, text)

    update = project_beside_mlp(block, normed, attend_to_both)
    x = streams.add(x, update, streams.as_rows(gate), index=index)
    return x[:, :cut], x[:, cut:]


@fuses(Source("HunyuanVideoTransformerBlock"), bypasses=SECOND_NORMS)
def double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Maybe = None,
    freqs_cis: Any = None,
    *unused: Any,
    **ignored: Any,
) -> Pair:
    return _double(block, (hidden_states, encoder_hidden_states), temb, attention_mask, freqs_cis)


@fuses(Source("HunyuanVideoSingleTransformerBlock"), bypasses={"act_mlp": TANH_GELU})
def single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Maybe = None,
    image_rotary_emb: Any = None,
    *unused: Any,
    **ignored: Any,
) -> Pair:
    inputs = hidden_states, encoder_hidden_states
    return _single(block, inputs, temb, attention_mask, image_rotary_emb)


@fuses(Source("HunyuanVideoTokenReplaceTransformerBlock"), bypasses=SECOND_NORMS)
def replacing_double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Maybe = None,
    freqs_cis: Any = None,
    token_replace_emb: Maybe = None,
    num_tokens: Any = None,
) -> Pair:
    inputs, replacement = (hidden_states, encoder_hidden_states), (token_replace_emb, num_tokens)
    return _double(block, inputs, temb, attention_mask, freqs_cis, replacement)


@fuses(Source("HunyuanVideoTokenReplaceSingleTransformerBlock"), bypasses={"act_mlp": TANH_GELU})
def replacing_single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Maybe = None,
    image_rotary_emb: Any = None,
    token_replace_emb: Maybe = None,
    num_tokens: Any = None,
) -> Pair:
    inputs, replacement = (hidden_states, encoder_hidden_states), (token_replace_emb, num_tokens)
    return _single(block, inputs, temb, attention_mask, image_rotary_emb, replacement)


@fuses(
    DIFFUSERS_ATTENTION,
    processor=Source(
        "HunyuanVideoAttnProcessor2_0", "__call__", "diffusers.models.embeddings:apply_rotary_emb"
    ),
    bypasses=JOINT_QK_NORMS,
    unless=LACKS_TEXT_NORMS,
    takes_fp8=True,
)
def attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Maybe = None,
    attention_mask: Maybe = None,
    *,
    image_rotary_emb: Any = None,
    **others: Any,
) -> Any:
    """The text comes last and is not rotated. In single blocks it shares the video's layers."""
    text, cut, size = encoder_hidden_states, hidden_states.shape[1], attn.inner_dim // attn.heads
    if others or text is None:
        return UNKNOWN_ARGUMENTS
    shares_layers = attn.add_q_proj is None
    norms = attn.norm_q, attn.norm_k
    if shares_layers:
        x = share(attn, join_tokens(hidden_states, text), IMAGE_READERS)
        q, k, v = split_heads(size, attn.to_q(x), attn.to_k(x), attn.to_v(x))
        text_tokens = Tokens(q[:, cut:], k[:, cut:], *norms)
    else:
        q, k, text_q, text_k, v = project_streams(attn, hidden_states, text, text_first=False)
        text_tokens = Tokens(text_q, text_k, attn.norm_added_q, attn.norm_added_k)
    q, k = joint_qk(
        Tokens(q[:, :cut], k[:, :cut], *norms, tables_on(q, image_rotary_emb)), text_tokens
    )
    del text_tokens  # In a single block it holds all of the unnormalised q and k.
    attended = attend(attn, q, k, v, attention_mask)
    video, text = attended[:, :cut], attended[:, cut:]
    if attn.to_out is not None:
        video = project_out(attn, video)
    return video, text if attn.to_add_out is None else attn.to_add_out(text)
