"""The vision towers of GLM-4V, Qwen2.5-VL and Qwen3-VL, whose blocks are copies of one another."""

import itertools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ditfuse._core.torch_private import attention_stores_scores, is_recording
from ditfuse.integrations import streams
from ditfuse.integrations.formulas import LAYER_NORM, LINEAR, RMS_NORM, SILU, TANH_GELU, Formula
from ditfuse.integrations.fp8_inputs import (
    activate_for,
    is_fp8,
    shared,
    wanted_by,
    wanted_through,
)
from ditfuse.integrations.fusion import Declined, fuses
from ditfuse.integrations.joins import (
    is_plain_inference,
    linear_tanh_gelu,
    would_have_gelu_epilogue,
)
from ditfuse.integrations.sources import Source
from ditfuse.ops.activation import gelu, silu_mul
from ditfuse.ops.rope import qk_norm_rope

_TOWERS = ("Glm4v", "Qwen2_5_VL", "Qwen3VL")

_NORM = Formula(
    "a LayerNorm or an RMSNorm",
    LAYER_NORM.sources + RMS_NORM.sources,
    lambda norm: (LAYER_NORM if LAYER_NORM.is_computed_by(norm) else RMS_NORM).settings_fit(norm),
)

_CHECKPOINTED = Declined("transformers checkpoints it, which may happen inside its stock forward")

_segments_seen = WeakTensorKeyDictionary()


@fuses(
    Source("Glm4vVisionBlock", copies=[f"{tower}VisionBlock" for tower in _TOWERS]),
    bypasses={"norm1": _NORM, "norm2": _NORM},
)
def block(
    block: Any,
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: Any = None,
    **options: Any,
) -> Any:
    if block.gradient_checkpointing and block.training:  # which the stock forward may hold
        return _CHECKPOINTED
    update = block.attn(
        streams.norm(block.norm1, hidden_states, fp8=wanted_through(block.attn, ["qkv"])),
        cu_seqlens=cu_seqlens,
        position_embeddings=position_embeddings,
        **options,
    )
    fp8 = wanted_through(block.mlp, ["gate_proj", "up_proj", "linear_fc1"])
    normed, x = streams.add_and_norm(block.norm2, hidden_states, update, fp8=fp8)
    del update  # The MLP is where memory peaks.
    return x + block.mlp(normed)


@fuses(Source("Glm4VisionMlp", copies=["Qwen2_5_VLMLP"]), bypasses={"act_fn": SILU}, takes_fp8=True)
def swiglu_mlp(mlp: Any, hidden_state: Tensor) -> Any:
    x = shared(hidden_state, wanted_by(mlp.gate_proj, mlp.up_proj))
    return mlp.down_proj(_swiglu(mlp, mlp.gate_proj(x), mlp.up_proj(x)))


def _swiglu(mlp: Any, gate: Tensor, up: Tensor) -> Any:
    # Memory peaks here. Nothing else holds the result of a plain Linear, so it can be overwritten.
    is_ours = LINEAR.fits(mlp.gate_proj) and is_plain_inference(gate, up) and gate.dtype == up.dtype
    if is_ours and not is_fp8(mlp.down_proj):
        return silu_mul(gate, up, out=gate)
    return activate_for(mlp.down_proj, silu_mul, gate, up)


@fuses(
    Source("Qwen3VLVisionMLP"),
    bypasses={"act_fn": TANH_GELU},
    in_product=lambda mlp: would_have_gelu_epilogue(mlp.linear_fc1),
    takes_fp8=True,
)
def gelu_mlp(mlp: Any, hidden_state: Tensor) -> Any:
    if is_fp8(mlp.linear_fc2):
        up, down = mlp.linear_fc1, mlp.linear_fc2
        return down(activate_for(down, gelu, up(hidden_state), approximate="tanh"))
    return mlp.linear_fc2(linear_tanh_gelu(mlp, mlp.linear_fc1, hidden_state))


@fuses(
    Source(
        "Glm4vVisionAttention",
        "forward",
        "apply_rotary_pos_emb_vision",
        "rotate_half",
        copies=[f"{tower}VisionAttention" for tower in _TOWERS],
    ),
    takes_fp8=True,
)
def attention(
    attn: Any,
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: Any = None,
    max_seqlen: int | None = None,
    **options: Any,
) -> Any:
    library = sys.modules[type(attn).forward.__module__]
    q, k, v = attn.qkv(hidden_states).unflatten(-1, (3, attn.num_heads, -1)).unbind(1)
    cos, sin = position_embeddings
    rotated: Any = qk_norm_rope(q, k, None, None, cos, sin, norm_type=None, interleaved=False)
    backend = library.ALL_ATTENTION_FUNCTIONS.get_interface(
        attn.config._attn_implementation, library.eager_attention_forward
    )
    options |= {"attention_mask": None, "scaling": attn.scaling, "is_causal": False}
    options["dropout"] = attn.attention_dropout if attn.training else 0.0
    if library.is_flash_attention_requested(attn.config):  # which takes the packed images at once
        longest = library.get_max_seqlen(cu_seqlens, attn.config, {"max_seqlen": max_seqlen})
        options |= {"cu_seq_lens_q": cu_seqlens, "cu_seq_lens_k": cu_seqlens}
        options |= {"max_length_q": longest, "max_length_k": longest}
        runs = [(1, q.shape[0])]
    else:
        runs = _runs_of_equal_length(cu_seqlens, q.shape[0])
        runs = [batch for run in runs for batch in _batches(attn, v, *run, options["dropout"])]
    sizes = [count * length for count, length in runs]
    pieces = []
    for (count, length), *qkv in zip(runs, *(x.split(sizes) for x in (*rotated, v)), strict=True):
        batches = [x.view(count, length, *x.shape[1:]).transpose(1, 2) for x in qkv]
        pieces.append(backend(attn, *batches, **options)[0].flatten(2).flatten(0, 1))
    return attn.proj(pieces[0] if len(pieces) == 1 else torch.cat(pieces))


def _batches(
    attn: Any, v: Tensor, count: int, length: int, dropout: float
) -> list[tuple[int, int]]:
    """Cuts a run into batches whose attention scores take no more memory than v does."""
    if count == 1:
        return [(count, length)]
    tokens, _, size = v.shape
    most = max(tokens * size // max(length * length, 1), 1)
    if count <= most or not _stores_scores(attn, v[None, :length].transpose(1, 2), dropout):
        return [(count, length)]
    return [(min(most, count - done), length) for done in range(0, count, most)]


def _stores_scores(attn: Any, heads: Tensor, dropout: float) -> bool:
    if attn.config._attn_implementation != "sdpa":
        return True
    return attention_stores_scores(heads, dropout)


def _runs_of_equal_length(boundaries: Tensor, tokens: int) -> list[tuple[int, int]]:
    """(count, length) of neighbouring images or windows, which can be attended as one batch."""
    if boundaries.shape[0] == 2:
        return [(1, tokens)]
    if is_recording():  # Traced lengths cannot be compared.
        return [(1, length) for length in boundaries.diff().tolist()]
    # Reading them waits for the GPU, so only the first block does. An inference tensor has no
    # version by which to notice a change, and is read every time.
    version = None if boundaries.is_inference() else boundaries._version
    seen: tuple[int | None, list[tuple[int, int]]] | None = _segments_seen.get(boundaries)
    if seen is None or version is None or seen[0] != version:
        groups = itertools.groupby(boundaries.diff().tolist())
        seen = version, [(len(list(equal)), length) for length, equal in groups]
        _segments_seen[boundaries] = seen
    return seen[1]
