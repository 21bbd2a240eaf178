"""Pieces of a diffusers attention processor."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ditfuse.integrations.formulas import RMS_NORM, eps_of
from ditfuse.integrations.joins import is_plain_inference
from ditfuse.integrations.sources import Source
from ditfuse.ops.rope import qk_norm_rope

Maybe = Tensor | None
Tables = tuple[Maybe, Maybe]

NO_ROTATION: Tables = (None, None)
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


class Tokens(NamedTuple):
    """A range of tokens with norms and tables of its own. q and k are [B, S, H, d]."""

    q: Tensor
    k: Tensor
    q_norm: Any
    k_norm: Any
    tables: Tables = NO_ROTATION

    def norm_and_rotate(self, out: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if eps_of(self.q_norm) != eps_of(self.k_norm) or self.q.shape[0] != self.k.shape[0]:
            q_out, k_out = out or (None, None)
            q = _norm_and_rotate_one(self.q, self.q_norm, self.tables, q_out)
            return q, _norm_and_rotate_one(self.k, self.k_norm, self.tables, k_out)
        weights = self.q_norm.weight, self.k_norm.weight
        return qk_norm_rope(  # type: ignore[return-value]
            self.q, self.k, *weights, *self.tables, eps=eps_of(self.q_norm), out=out
        )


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
    cut = first.q.shape[1]
    total = cut + second.q.shape[1]
    q, k = (x.new_empty((x.shape[0], total, *x.shape[2:])) for x in (first.q, first.k))
    first.norm_and_rotate((q[:, :cut], k[:, :cut]))
    second.norm_and_rotate((q[:, cut:], k[:, cut:]))
    return q, k


def split_heads(size: int, *projections: Tensor) -> list[Tensor]:
    """By the size of a head, because tensor parallelism leaves each rank only some of them."""
    return [projection.unflatten(-1, (-1, size)) for projection in projections]


def tables_on(x: Tensor, tables: Sequence[Tensor] | None, tokens: slice = slice(None)) -> Tables:
    if tables is None:
        return NO_ROTATION
    cos, sin = tables
    return cos[tokens].to(x.device), sin[tokens].to(x.device)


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
    return attended.flatten(2, 3).to(q.dtype)


def _without_gaps(gradient: Maybe) -> Maybe:
    """Before PyTorch 2.14, cuDNN's attention reads every gradient with the first one's strides."""
    return None if gradient is None else gradient.contiguous()


def project_out(attn: Any, attended: Tensor) -> Tensor:
    for layer in list(attn.to_out)[:2]:  # the projection and its dropout
        attended = layer(attended)
    return attended
