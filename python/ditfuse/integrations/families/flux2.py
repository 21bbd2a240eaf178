"""FLUX.2."""

from typing import Any

from torch import Tensor

from ditfuse.integrations import streams
from ditfuse.integrations.attention import (
    IMAGE_READERS,
    JOINT_QK_NORMS,
    QK_NORMS,
    UNKNOWN_ARGUMENTS,
    Tokens,
    attend,
    project_out,
    split_heads,
    tables_on,
    wants,
    wants_of_streams,
)
from ditfuse.integrations.families.flux import SECOND_NORMS, attend_jointly
from ditfuse.integrations.formulas import LAYER_NORM, SILU
from ditfuse.integrations.fusion import fuses
from ditfuse.integrations.joins import join_tokens, prepare_projection
from ditfuse.integrations.mlps import SWIGLU
from ditfuse.integrations.sources import Source
from ditfuse.ops.activation import silu_mul


@fuses(
    Source("Flux2TransformerBlock", "forward", "Flux2Modulation.split"),
    bypasses=SECOND_NORMS | dict.fromkeys(("norm1", "norm1_context"), LAYER_NORM),
)
def double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_img: Tensor,
    temb_mod_txt: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    shift, scale, *image_parts = temb_mod_img.chunk(6, -1)
    text_shift, text_scale, *text_parts = temb_mod_txt.chunk(6, -1)
    image_fp8, text_fp8 = wants_of_streams(block.attn, joint_attention_kwargs)
    attended = list(
        block.attn(
            hidden_states=streams.norm(block.norm1, hidden_states, scale, shift, image_fp8),
            encoder_hidden_states=streams.norm(
                block.norm1_context, encoder_hidden_states, text_scale, text_shift, text_fp8
            ),
            image_rotary_emb=image_rotary_emb,
            **(joint_attention_kwargs or {}),
        )
    )
    image = streams.finish_next(block.norm2, block.ff, hidden_states, attended, image_parts)
    text = streams.finish_next(
        block.norm2_context, block.ff_context, encoder_hidden_states, attended, text_parts
    )
    return streams.clip_half(text), image


@fuses(
    Source("Flux2SingleTransformerBlock", "forward", "Flux2Modulation.split"),
    bypasses={"norm": LAYER_NORM},
)
def single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None,
    temb_mod: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    split_hidden_states: bool = False,
    text_seq_len: int | None = None,
) -> Any:
    x, cut = hidden_states, text_seq_len
    if encoder_hidden_states is not None:
        x, cut = join_tokens(encoder_hidden_states, x), encoder_hidden_states.shape[1]
    shift, scale, gate = streams.as_rows(temb_mod).chunk(3, -1)
    fp8 = wants(block.attn, IMAGE_READERS, joint_attention_kwargs)
    update = block.attn(
        hidden_states=streams.norm(block.norm, x, scale, shift, fp8),
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    x = streams.clip_half(streams.add(x, update, gate))
    return (x[:, :cut], x[:, cut:]) if split_hidden_states else x


@fuses(SWIGLU.sources[0], bypasses={"gate_fn": SILU})
def swiglu(layer: Any, x: Tensor) -> Tensor:
    return silu_mul(*x.chunk(2, -1))


@fuses(
    Source("Flux2Attention"),
    processor=Source("Flux2AttnProcessor", "__call__", "apply_rotary_emb"),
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
    if others or text is None or attn.added_kv_proj_dim is None:
        return UNKNOWN_ARGUMENTS
    attended = attend_jointly(attn, hidden_states, text, attention_mask, image_rotary_emb)
    cut = text.shape[1]
    text = attn.to_add_out(attended[:, :cut])
    return project_out(attn, attended[:, cut:]), text


@fuses(
    Source("Flux2ParallelSelfAttention"),
    processor=Source("Flux2ParallelSelfAttnProcessor", "__call__", "apply_rotary_emb"),
    bypasses=QK_NORMS | {"mlp_act_fn": SWIGLU},
    takes_fp8=True,
)
def attention_beside_mlp(
    attn: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Any = None,
    **others: Any,
) -> Any:
    if others:
        return UNKNOWN_ARGUMENTS
    packed = attn.to_qkv_mlp_proj(hidden_states)
    # Tensor parallelism leaves each rank the same share of both parts.
    qkv_width = 3 * attn.inner_dim
    cut = packed.shape[-1] * qkv_width // (qkv_width + attn.mlp_hidden_dim * attn.mlp_mult_factor)
    q, k, v = split_heads(attn.head_dim, *packed[..., :cut].chunk(3, -1))
    q, k = Tokens(q, k, attn.norm_q, attn.norm_k, tables_on(q, image_rotary_emb)).norm_and_rotate()
    attended = attend(attn, q, k, v, attention_mask)
    del q, k  # The MLP is where memory peaks.
    project = prepare_projection(attn.to_out, attended, silu_mul, *packed[..., cut:].chunk(2, -1))
    del packed, v, attended
    return project()
