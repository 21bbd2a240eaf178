"""Ways to compute a Linear layer that save a pass over its input or its result. For inference."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ditfuse._core.torch_private import addmm_gelu

Maybe = Tensor | None

# With more samples than this, a product for each costs more than the copy that it saves.
_MAX_SEPARATE_SAMPLES = 4


def has_gelu_epilogue(x: Tensor, weight: Tensor, bias: Maybe) -> bool:
    """Whether cuBLASLt can apply tanh-GELU for nothing. It is only as exact as 16 bits need."""
    return (
        x.is_cuda
        and torch.version.hip is None
        and x.dtype in (torch.bfloat16, torch.float16)
        and bias is not None
        # For other widths cuBLASLt rounds the product before it adds the bias.
        and weight.shape[0] % 8 == 0
        and weight.shape[1] % 8 == 0
    )


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    rows = addmm_gelu(bias, x.flatten(0, -2), weight.mT)
    return rows.view(*x.shape[:-1], rows.shape[-1])


def can_split(left: Tensor, right: Tensor) -> bool:
    """In float16, the first of two products could overflow where their sum does not."""
    return left.dtype == right.dtype != torch.float16


def linear_of_parts(left: Tensor, right: Tensor, weight: Tensor, bias: Maybe) -> Tensor:
    """The Linear of `cat([left, right], -1)`, as two products."""
    width = left.shape[-1]
    result = F.linear(left.flatten(0, -2), weight[:, :width], bias)
    result.addmm_(right.flatten(0, -2), weight[:, width:].mT)
    return result.view(*left.shape[:-1], result.shape[-1])


def linear_by_sample(x: Tensor, weight: Tensor, bias: Maybe, out: Maybe = None) -> Tensor:
    """The Linear of [B, S, K], where x or `out` is some of the tokens of a longer tensor.

    Such a tensor is not one matrix, so PyTorch would copy it. Each of its samples is one.
    """
    if isinstance(x.shape[0], torch.SymInt) or x.shape[0] > _MAX_SEPARATE_SAMPLES:
        result = F.linear(x.contiguous(), weight, bias)
        return result if out is None else out.copy_(result)
    if out is None:
        out = x.new_empty((*x.shape[:-1], weight.shape[0]))
    for rows, results in zip(x.unbind(), out.unbind(), strict=True):
        if bias is None:
            torch.mm(rows, weight.mT, out=results)
        else:
            torch.addmm(bias, rows, weight.mT, out=results)
    return out
