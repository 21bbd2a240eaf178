"""Pieces of a diffusers attention processor."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ditfuse.integrations.formulas import RMS_NORM, eps_of
from ditfuse.integrations.fp8_inputs import (
    Fp8,
    agreed,
    shared,
    takes_fp8,
    wanted_by,
    wanted_by_children,
)
from ditfuse.integrations.fusion import Declined
from ditfuse.integrations.joins import is_plain_inference, project_into, room_for_projections
from ditfuse.integrations.sources import Source, claims, recognises
from ditfuse.ops.rope import qk_norm_rope

Maybe = Tensor | None
Tables = tuple[Maybe, Maybe]

NO_ROTATION: Tables = (None, None)
UNKNOWN_ARGUMENTS = Declined("it was given arguments that its fused forward does not take")
DIFFUSERS_ATTENTION = Source("Attention")
QK_NORMS = {"norm_q": RMS_NORM, "norm_k": RMS_NORM}
JOINT_QK_NORMS = QK_NORMS | dict.fromkeys(
    ("norm_added_q", "norm_added_k"), dataclasses.replace(RMS_NORM, optional=True)
)
LACKS_TEXT_NORMS = {
    "it projects the text without normalising it": lambda attn: (
        getattr(attn, "add_q_proj", None) is not None
        and (attn.norm_added_q is None or attn.norm_added_k is None)
    )
}

# The layers that may read each input of an attention, whether or not its projections are fused.
IMAGE_READERS = ("to_q", "to_k", "to_v", "to_qkv", "to_qkv_mlp_proj")
TEXT_READERS = ("add_q_proj", "add_k_proj", "add_v_proj", "to_added_qkv", "to_added_kv")
CONTEXT_READERS = ("to_k", "to_v", "to_kv")

# Our forwards for FLUX and Wan call diffusers' own functions for the projections, even if someone
# has patched those. They pass an Fp8Activation only while the functions have this source.
_PROJECTIONS = (
    Source(
        "FluxProjections",
        "__call__",
        "_get_qkv_projections",
        "_get_projections",
        "_get_fused_projections",
        copies=["FluxAttnProcessor", "Flux2AttnProcessor"],
    ),
    Source(
        "WanProjections",
        "__call__",
        "_get_qkv_projections",
        "_get_added_kv_projections",
        copies=["WanAttnProcessor"],
    ),
)


def _wanted_by_projections(attn: Any, readers: Sequence[str]) -> Fp8:
    wanted = wanted_by_children(attn, readers)
    if wanted is None:
        return None
    processor = type(getattr(attn, "processor", None))
    for source in _PROJECTIONS:
        if claims(source.name, processor) and not recognises(source.name, processor):
            return None
    return wanted


def wants(attn: Any, readers: Sequence[str], options: Any = None) -> Fp8:
    """What the attention wants of one input (see `fp8_inputs`). With options it may run stock."""
    wanted = _wanted_by_projections(attn, readers)
    return wanted if wanted is not None and not options and takes_fp8(attn) else None


def wants_of_streams(attn: Any, options: Any = None) -> tuple[Fp8, Fp8]:
    """The same for the image and for the text of a joint attention."""
    return wants(attn, IMAGE_READERS, options), wants(attn, TEXT_READERS, options)


def wants_beside_mlp(block: Any, options: Any = None) -> Fp8:
    """The same for a single-stream block, whose MLP reads the attention's input too."""
    return agreed(wants(block.attn, IMAGE_READERS, options), wanted_by(block.proj_mlp))


def share(attn: Any, x: Any, readers: Sequence[str]) -> Any:
    """The attention's input, quantised once if all its readers want FP8."""
    return shared(x, _wanted_by_projections(attn, readers)) if isinstance(x, Tensor) else x


class Tokens(NamedTuple):
    """A range of tokens with norms and tables of its own. q and k are [B, S, H, d]."""

    q: Tensor
    k: Tensor
    q_norm: Any
    k_norm: Any
    tables: Tables = NO_ROTATION

    def norm_and_rotate(self, out: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        eps = eps_of(self.q_norm)
        if eps != eps_of(self.k_norm) or self.q.shape[0] != self.k.shape[0]:
            q_out, k_out = out or (None, None)
            q = _norm_and_rotate_one(self.q, self.q_norm, self.tables, q_out)
            return q, _norm_and_rotate_one(self.k, self.k_norm, self.tables, k_out)
        weights = self.q_norm.weight, self.k_norm.weight
        return qk_norm_rope(self.q, self.k, *weights, *self.tables, eps=eps, out=out)  # type: ignore[return-value]


def _norm_and_rotate_one(x: Tensor, norm: Any, tables: Tables, out: Maybe) -> Tensor:
    pair = None if out is None else (out, None)
    return qk_norm_rope(x, None, norm.weight, None, *tables, eps=eps_of(norm), out=pair)[0]


def joint_qk(first: Tokens, second: Tokens) -> tuple[Tensor, Tensor]:
    """q and k of both ranges, normalised and rotated straight into their joint tensors."""
    operands = [
        operand
        for part in (first, second)
        for operand in (part.q, part.k, part.q_norm.weight, part.k_norm.weight, *part.tables)
    ]
    alike = first.q.dtype == second.q.dtype and first.k.dtype == second.k.dtype
    if not (alike and is_plain_inference(*operands)):
        (q1, k1), (q2, k2) = first.norm_and_rotate(), second.norm_and_rotate()
        return torch.cat([q1, q2], 1), torch.cat([k1, k2], 1)
    counts = first.q.shape[1], second.q.shape[1]
    q, k = (x.new_empty((x.shape[0], sum(counts), *x.shape[2:])) for x in (first.q, first.k))
    (q1, q2), (k1, k2) = q.split_with_sizes(counts, 1), k.split_with_sizes(counts, 1)
    first.norm_and_rotate((q1, k1))
    second.norm_and_rotate((q2, k2))
    return q, k


def split_heads(size: int, *projections: Tensor) -> list[Tensor]:
    """By the size of a head, because tensor parallelism leaves each rank only some of them."""
    return [torch.unflatten(projection, -1, (-1, size)) for projection in projections]


def project_streams(attn: Any, image: Tensor, text: Tensor, *, text_first: bool) -> list[Tensor]:
    """The heads of the image's q and k, of the text's, and of the joint v."""
    image, text = share(attn, image, IMAGE_READERS), share(attn, text, TEXT_READERS)
    order = slice(None, None, -1 if text_first else 1)
    parts = [(attn.to_v, image), (attn.add_v_proj, text)]
    v = room_for_projections(parts[order])
    counts = [image.shape[1], text.shape[1]][order]
    image_rows, text_rows = (None, None) if v is None else v[0].split_with_sizes(counts)[order]
    q, k, image_v = attn.to_q(image), attn.to_k(image), project_into(image_rows, *parts[0])
    text_q, text_k = attn.add_q_proj(text), attn.add_k_proj(text)
    text_v = project_into(text_rows, *parts[1])
    if v is None:
        v = torch.cat([image_v, text_v][order], 1)
    return split_heads(attn.inner_dim // attn.heads, q, k, text_q, text_k, v)


def tables_on(x: Tensor, tables: Sequence[Tensor] | None, tokens: slice | None = None) -> Tables:
    if tables is None:
        return NO_ROTATION
    cos, sin = tables
    if tokens is not None:
        cos, sin = cos[tokens], sin[tokens]
    if cos.dtype == torch.float64:  # The op would fall back to plain PyTorch.
        cos, sin = cos.float(), sin.float()
    device = x.device
    return (cos, sin) if cos.device == sin.device == device else (cos.to(device), sin.to(device))


def complex_tables(turns: Tensor) -> Tables:
    cos, sin = torch.view_as_real(turns.resolve_conj()).float().unbind(-1)
    return cos, sin


def library(attn: Any) -> Any:
    """The module of the processor's code, whose helpers we call, patched or not."""
    return sys.modules[type(attn.processor).__call__.__module__]


def attend(
    attn: Any, q: Tensor, k: Tensor, v: Tensor, mask: Maybe, *, sharded: bool = True
) -> Tensor:
    """Attention on the processor's backend, as [B, S, H·d]. `sharded` says that k's tokens are."""
    attended: Tensor = library(attn).dispatch_attention_fn(
        q,
        k,
        v,
        attn_mask=mask,
        backend=attn.processor._attention_backend,
        parallel_config=attn.processor._parallel_config if sharded else None,
    )
    if attended.requires_grad and not torch.compiler.is_compiling():
        attended.register_hook(_without_gaps)
    return attended.flatten(2, 3).type_as(q)


def _without_gaps(gradient: Maybe) -> Maybe:
    """Before PyTorch 2.14, cuDNN's attention reads every gradient with the first one's strides."""
    return None if gradient is None else gradient.contiguous()


def project_out(attn: Any, attended: Tensor) -> Tensor:
    for layer in list(attn.to_out)[:2]:  # the projection and its dropout
        attended = layer(attended)
    return attended
