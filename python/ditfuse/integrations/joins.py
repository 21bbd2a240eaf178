"""Concatenations, and the activations before them, with as few copies as the layers allow."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ditfuse._core.autograd import needs_gradient
from ditfuse._core.torch_private import attribute, is_recording
from ditfuse.integrations import products
from ditfuse.integrations.formulas import LINEAR, is_plain
from ditfuse.integrations.fp8_inputs import FP8_FORMS, runs_fused, wanted_by
from ditfuse.integrations.outcomes import IN_PRODUCT, note_outcome
from ditfuse.integrations.quantized import Activation, Fp8Activation
from ditfuse.ops.activation import gelu


def is_plain_inference(*tensors: Tensor | None) -> bool:
    """Whether nothing records or traces these tensors, so that `out=` and their memory are ours."""
    return not is_recording() and not needs_gradient(tensors) and all(map(is_plain, tensors))


def join_tokens(first: Any, second: Any) -> Any:
    """`cat` along axis 1, for a caller that only reads: neighbouring slices are joined in place."""
    if isinstance(first, Fp8Activation):
        data = _join(first.data, second.data, not is_recording())
        return Fp8Activation(data, join_tokens(first.scale, second.scale), first.dtype)
    return _join(first, second, is_plain_inference(first, second))


def _join(first: Tensor, second: Tensor, may_share: bool) -> Tensor:
    if may_share and _are_neighbours(first, second):
        shape = (first.shape[0], first.shape[1] + second.shape[1], *first.shape[2:])
        return first.as_strided(shape, first.stride())
    return torch.cat([first, second], 1)


def smallest_parts(joined: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    """What to keep of `join_tokens(first, second)`: the two parts, if that frees a copy."""
    if is_plain_inference(joined) and joined.untyped_storage() is not first.untyped_storage():
        return first, second
    return (joined,)


def _are_neighbours(first: Tensor, second: Tensor) -> bool:
    return (
        first.untyped_storage() is second.untyped_storage()
        and first.dtype == second.dtype
        and first.stride() == second.stride()
        and (first.shape[0], *first.shape[2:]) == (second.shape[0], *second.shape[2:])
        and second.storage_offset() == first.storage_offset() + first.shape[1] * first.stride(1)
    )


def room_for_projections(parts: list[tuple[Any, Any]]) -> Tensor | None:
    """An empty `cat([linear(x) for linear, x in parts], 1)`, if `project_into` can fill it."""
    first_linear, first = parts[0]
    for linear, x in parts:
        # The rows of one sample's tokens are one matrix.
        if x.shape[0] != 1 or x.dtype != first.dtype or not _is_ours_to_compute(linear, x):
            return None
        if linear.bias is None or linear.weight.shape[0] != first_linear.weight.shape[0]:
            return None
    tokens = sum(x.shape[1] for _, x in parts)
    room: Tensor = first.new_empty((1, tokens, first_linear.weight.shape[0]))
    return room


def project_into(rows: Tensor | None, linear: Any, x: Any) -> Tensor:
    """`linear(x)`, written into its rows of that room if there is one."""
    if rows is None:
        return linear(x)  # type: ignore[no-any-return]
    return torch.addmm(linear.bias, x[0], linear.weight.mT, out=rows)


def has_gelu_epilogue(linear: Any, x: Activation) -> bool:
    return (
        isinstance(x, Tensor)
        and x.is_cuda
        and _is_ours_to_compute(linear, x)
        and products.has_gelu_epilogue(x, linear.weight, linear.bias)
    )


def would_have_gelu_epilogue(linear: Any) -> bool:
    """For an input like the weight, which is all that `explain` can assume before a call."""
    return LINEAR.fits(linear) and has_gelu_epilogue(linear, linear.weight)


def linear_tanh_gelu(module: Any, linear: Any, x: Tensor) -> Tensor:
    """`gelu(linear(x))`, for a fused module that launches no other kernel of ours."""
    if not has_gelu_epilogue(linear, x):
        return gelu(linear(x), approximate="tanh")
    note_outcome(module, IN_PRODUCT)
    return products.linear_gelu(x, linear.weight, linear.bias)


def project_joined(
    linear: Any,
    attended: Tensor,
    activation: Callable[..., Tensor] | None,
    *operands: Tensor,
    **settings: Any,
) -> Tensor:
    """`linear(cat([attended, activation(*operands)], -1))`; None takes the one operand as it is."""
    return prepare_projection(linear, attended, activation, *operands, **settings)()


def prepare_projection(
    linear: Any,
    attended: Tensor,
    activation: Callable[..., Tensor] | None,
    *operands: Tensor,
    **settings: Any,
) -> Callable[[], Tensor]:
    """`project_joined` up to its product, which the returned call computes.

    A caller that drops the operands first has them freed before the result is allocated.
    """
    hidden, width = operands[0], attended.shape[-1]
    alike = attended.dtype == hidden.dtype
    if activation and alike and (min_scale := wanted_by(linear)) is not None:
        function = FP8_FORMS[activation]
        data, scale = function(*operands, **settings, min_scale=min_scale, prefix=attended)
        return partial(linear, Fp8Activation(data, scale, hidden.dtype))
    splits = products.can_split(attended, hidden) and _is_ours_to_compute(
        linear, attended, *operands
    )
    if activation and alike and not splits and is_plain_inference(attended, *operands):
        joined = attended.new_empty((*attended.shape[:-1], width + hidden.shape[-1]))
        joined[..., :width] = attended
        activation(*operands, **settings, out=joined[..., width:])
        return partial(linear, joined)
    if activation:
        hidden = activation(*operands, **settings)
    if not splits:
        return partial(linear, torch.cat([attended, hidden], -1))
    return partial(products.linear_of_parts, attended, hidden, linear.weight, linear.bias)


def project_beside_mlp(block: Any, normed: Any, attend: Callable[[], Tensor]) -> Tensor:
    """The body of a single-stream block: attention and a GELU MLP side by side, projected."""
    in_product = has_gelu_epilogue(block.proj_mlp, normed)
    # If attention goes first, q, k and v are freed before the wide product is allocated. Hooks,
    # other processors and an adapter's dropout could notice that order.
    goes_first = isinstance(normed, Fp8Activation) or (in_product and runs_fused(block.attn))
    attended = attend() if goes_first else None
    if in_product:
        hidden = products.linear_gelu(normed, block.proj_mlp.weight, block.proj_mlp.bias)
    else:
        hidden = block.proj_mlp(normed)
    attended = attend() if attended is None else attended
    activation = None if in_product else gelu
    project = prepare_projection(block.proj_out, attended, activation, hidden, approximate="tanh")
    del attended, hidden
    return project()


def _is_ours_to_compute(linear: Any, x: Tensor, *others: Tensor) -> bool:
    if is_recording() or not LINEAR.fits(linear):  # This also finds its weights to be plain.
        return False
    weight = attribute(linear, "weight")
    return (
        weight.dtype == x.dtype
        and all(map(is_plain, (x, *others)))
        and not needs_gradient((x, *others, weight, attribute(linear, "bias")))
        and x.dim() > 1
        and not (x.is_meta or torch.is_autocast_enabled("cuda" if x.is_cuda else x.device.type))
    )
