"""Concatenations, and the activations before them, with as few copies as the layers allow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ditfuse._core.autograd import needs_gradient
from ditfuse._core.torch_private import is_recording
from ditfuse.integrations import products
from ditfuse.integrations.formulas import LINEAR, is_plain
from ditfuse.integrations.outcomes import IN_PRODUCT, note_outcome
from ditfuse.ops.activation import gelu


def is_plain_inference(*tensors: Tensor | None) -> bool:
    """Whether nothing records or traces these tensors, so that `out=` and their memory are ours."""
    return not is_recording() and not needs_gradient(tensors) and all(map(is_plain, tensors))


def join_tokens(first: Tensor, second: Tensor) -> Tensor:
    """`cat` along axis 1, for a caller that only reads: neighbouring slices are joined in place."""
    if is_plain_inference(first, second) and _are_neighbours(first, second):
        shape = (first.shape[0], first.shape[1] + second.shape[1], *first.shape[2:])
        return first.as_strided(shape, first.stride())
    return torch.cat([first, second], 1)


def _are_neighbours(first: Tensor, second: Tensor) -> bool:
    return (
        first.untyped_storage() is second.untyped_storage()
        and first.dtype == second.dtype
        and first.stride() == second.stride()
        and (first.shape[0], *first.shape[2:]) == (second.shape[0], *second.shape[2:])
        and second.storage_offset() == first.storage_offset() + first.shape[1] * first.stride(1)
    )


def room_for_projections(parts: list[tuple[Any, Tensor]]) -> Tensor | None:
    """An empty `cat([linear(x) for linear, x in parts], 1)`, if `project_into` can fill it."""
    first_linear, first = parts[0]
    for linear, x in parts:
        # The rows of one sample's tokens are one matrix.
        if x.shape[0] != 1 or x.dtype != first.dtype or not _is_ours_to_compute(linear, x):
            return None
        if linear.bias is None or linear.weight.shape[0] != first_linear.weight.shape[0]:
            return None
    return first.new_empty((1, sum(x.shape[1] for _, x in parts), first_linear.weight.shape[0]))


def project_into(rows: Tensor | None, linear: Any, x: Tensor) -> Tensor:
    """`linear(x)`, written into its rows of that room if there is one."""
    if rows is None:
        return linear(x)  # type: ignore[no-any-return]
    return torch.addmm(linear.bias, x[0], linear.weight.mT, out=rows)


def tanh_gelu(x: Tensor, out: Tensor | None = None) -> Tensor:
    return gelu(x, approximate="tanh", out=out)


def has_gelu_epilogue(linear: Any, x: Tensor) -> bool:
    return (
        x.is_cuda
        and _is_ours_to_compute(linear, x)
        and products.has_gelu_epilogue(x, linear.weight, linear.bias)
    )


def would_have_gelu_epilogue(linear: Any) -> bool:
    """For an input like the weight, which is all that `explain` can assume before a call."""
    return LINEAR.fits(linear) and has_gelu_epilogue(linear, linear.weight)


def linear_tanh_gelu(module: Any, linear: Any, x: Tensor) -> Tensor:
    """`gelu(linear(x))`, for a fused module that launches no other kernel of ours."""
    if not has_gelu_epilogue(linear, x):
        return tanh_gelu(linear(x))
    note_outcome(module, IN_PRODUCT)
    return products.linear_gelu(x, linear.weight, linear.bias)


def project_joined(
    linear: Any,
    attended: Tensor,
    activation: Callable[..., Tensor] | None,
    *operands: Tensor,
) -> Tensor:
    """`linear(cat([attended, activation(*operands)], -1))`; None takes the one operand as it is."""
    hidden, width = operands[0], attended.shape[-1]
    alike = attended.dtype == hidden.dtype
    splits = products.can_split(attended, hidden) and _is_ours_to_compute(
        linear, attended, *operands
    )
    if activation and alike and not splits and is_plain_inference(attended, *operands):
        joined = attended.new_empty((*attended.shape[:-1], width + hidden.shape[-1]))
        joined[..., :width] = attended
        activation(*operands, out=joined[..., width:])
        return linear(joined)  # type: ignore[no-any-return]
    if activation:
        hidden = activation(*operands)
    if not splits:
        return linear(torch.cat([attended, hidden], -1))  # type: ignore[no-any-return]
    return products.linear_of_parts(attended, hidden, linear.weight, linear.bias)


def project_beside_mlp(block: Any, normed: Tensor, attend: Callable[[], Tensor]) -> Tensor:
    """The body of a single-stream block: attention and a GELU MLP side by side, projected."""
    if has_gelu_epilogue(block.proj_mlp, normed):
        hidden = products.linear_gelu(normed, block.proj_mlp.weight, block.proj_mlp.bias)
        activation = None
    else:
        hidden, activation = block.proj_mlp(normed), tanh_gelu
    return project_joined(block.proj_out, attend(), activation, hidden)


def _is_ours_to_compute(linear: Any, x: Tensor, *others: Tensor) -> bool:
    return (
        not is_recording()
        and LINEAR.fits(linear)
        and is_plain_inference(x, *others, linear.weight, linear.bias)
        and linear.weight.dtype == x.dtype
        and x.dim() > 1
        and not (x.is_meta or torch.is_autocast_enabled(x.device.type))
    )
