"""A Linear layer of FP8 activations and weights. The product itself is PyTorch's."""

from typing import Any

import torch
from torch import Tensor

from ditfuse._core.autograd import require_no_gradient
from ditfuse._core.checks import Checks, same_shape
from ditfuse._core.operator import LIBRARY
from ditfuse._core.scaled_product import multiply
from ditfuse._core.torch_private import below_autograd, is_recording

Maybe = Tensor | None

_OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _check(
    data: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Maybe,
    dtype: torch.dtype,
) -> None:
    checks = Checks("fp8.linear", "data", data)
    for name, tensor, wanted in (
        ("data", data, torch.float8_e4m3fn),
        ("scale", scale, torch.float32),
        ("weight", weight, torch.float8_e4m3fn),
        ("weight_scale", weight_scale, torch.float32),
    ):
        checks.device(name, tensor)
        if tensor.dtype != wanted:
            checks.fail(f"{name} must be {wanted}, got {tensor.dtype}")
    if data.dim() == 0:
        checks.fail("data must have at least one axis, got []")
    checks.shape("scale", scale, (*data.shape[:-1], 1))
    if weight.dim() != 2 or weight.shape[1] != data.shape[-1]:
        checks.fail(f"weight must have shape [N, {data.shape[-1]}], got {list(weight.shape)}")
    outputs = weight.shape[0]
    shapes = ((outputs, 1), (outputs,), (1, outputs), (), (1,), (1, 1))
    if not any(same_shape(weight_scale.shape, shape) for shape in shapes):
        checks.fail(
            f"weight_scale must hold one value, or one for each of weight's {outputs} rows, "
            f"got {list(weight_scale.shape)}"
        )
    checks.floats(bias=bias)
    checks.shape("bias", bias, (outputs,))
    if dtype not in _OUT_DTYPES:
        checks.fail(f"out_dtype must be float16, bfloat16 or float32, got {dtype}")


def _fake(
    data: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Maybe,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    _check(data, scale, weight, weight_scale, bias, out_dtype)
    return data.new_empty((*data.shape[:-1], weight.shape[0]), dtype=out_dtype)


def _kernel(*arguments: Any) -> Tensor:
    _check(*arguments[:-1])
    return multiply(*arguments)


def _refuse_training(arguments: tuple[Any, ...]) -> None:
    names = ("data", "scale", "weight", "weight_scale", "bias")
    require_no_gradient("fp8.linear", dict(zip(names, arguments, strict=False)))


def _autograd(*arguments: Any) -> Any:
    _refuse_training(arguments)
    return below_autograd(OPERATOR, arguments)


# It is one op in a recorded graph, so that the method is chosen where the graph runs.
LIBRARY.define(
    "fp8_linear(Tensor data, Tensor scale, Tensor weight, Tensor weight_scale, Tensor? bias, "
    "ScalarType out_dtype, bool fast_accum) -> Tensor"
)
LIBRARY.impl("fp8_linear", _kernel, "CompositeExplicitAutograd")
LIBRARY.impl("fp8_linear", _autograd, "Autograd")
torch.library.register_fake("ditfuse::fp8_linear", _fake, lib=LIBRARY)
OPERATOR = torch.ops.ditfuse.fp8_linear.default


def unchecked_linear(*arguments: Any) -> Tensor:
    """Takes the op's arguments, from a caller that knows them to be right."""
    return OPERATOR(*arguments) if is_recording() else multiply(*arguments)


def linear(
    x: tuple[Tensor, Tensor],
    weight: Tensor,
    weight_scale: Tensor,
    bias: Maybe = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = True,
) -> Tensor:
    """`F.linear(data * scale, weight * weight_scale, bias)` for x = `(data, scale)`.

    The weight is float8_e4m3fn of [N, K], with a float32 scale for each row or one in all.
    `fast_accum` lets the tensor cores keep their sums in less than float32.
    """
    if not isinstance(x, (tuple, list)) or len(x) != 2:
        raise ValueError(f"ditfuse.fp8.linear: x must be (data, scale), got {type(x).__name__}")
    arguments = (*x, weight, weight_scale, bias, out_dtype, bool(fast_accum))
    _check(*arguments[:-1])
    _refuse_training(arguments)
    return unchecked_linear(*arguments)
