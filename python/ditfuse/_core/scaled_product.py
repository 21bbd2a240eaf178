"""PyTorch's FP8 matrix product with a scale for each row, and what runs where it has none.

Which cards, dtypes and builds have one changes from release to release, and some that lack it
return wrong values instead of an error. So each method is tried once on a small known product.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse._core.torch_private import scaled_mm

Maybe = Tensor | None
Product = Callable[[Tensor, Tensor, Tensor, Tensor, Maybe, torch.dtype, bool], Tensor]
"""Takes x [M, K], its scale [M, 1], the weight [N, K], its scale [1, N], the bias, the result's
dtype, and whether to accumulate fast."""

# cuBLASLt and CUTLASS need this of their addresses in bytes, and of K and N.
_ALIGNMENT = 16


def _by_row(
    x: Tensor,
    x_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    bias: Maybe,
    dtype: torch.dtype,
    fast: bool,
) -> Tensor:
    if bias is not None:
        if dtype == torch.float32:  # PyTorch takes a bias only with 16 bits.
            return _by_row(x, x_scale, w, w_scale, None, dtype, fast).add_(bias)
        bias = _aligned(bias if bias.dtype == dtype else bias.to(dtype))
    return scaled_mm(
        _aligned(x), _aligned(w).t(), _aligned(x_scale), _aligned(w_scale), bias, dtype, fast
    )


def _unscaled(
    x: Tensor,
    x_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    bias: Maybe,
    dtype: torch.dtype,
    fast: bool,
) -> Tensor:
    one = x_scale.new_ones(())
    sums = scaled_mm(_aligned(x), _aligned(w).t(), one, one, None, _with_range(dtype), fast)
    return _apply_scales(sums, x_scale, w_scale, bias).to(dtype)


def _converted(
    x: Tensor,
    x_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    bias: Maybe,
    dtype: torch.dtype,
    fast: bool,
) -> Tensor:
    wide = _with_range(dtype)
    # Autocast leaves a product with `out` alone.
    sums = torch.mm(x.to(wide), w.to(wide).t(), out=x.new_empty((len(x), len(w)), dtype=wide))
    return _apply_scales(sums, x_scale, w_scale, bias).to(dtype)


def _with_range(dtype: torch.dtype) -> torch.dtype:
    """Unscaled sums overflow float16."""
    return torch.float32 if dtype == torch.float16 else dtype


def _apply_scales(sums: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Maybe) -> Tensor:
    sums.mul_(w_scale)
    return sums.mul_(x_scale) if bias is None else torch.addcmul(bias, sums, x_scale, out=sums)


def _aligned(tensor: Tensor) -> Tensor:
    is_ready = tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)


class Method(NamedTuple):
    product: Product
    drawback: str | None


_BY_ROW = Method(_by_row, None)
_UNSCALED = Method(
    _unscaled,
    "this PyTorch has no working row-scaled FP8 product here, so the scales take two more passes",
)
_CONVERTED = Method(
    _converted, "this PyTorch has no FP8 product here, so the weight is converted at every call"
)
_ODD_SIZE = Method(
    _converted,
    f"its sizes are not multiples of {_ALIGNMENT}, so the weight is converted at every call",
)

_found: dict[tuple[torch.device, torch.dtype, bool], Method] = {}


def choose_method(weight: Tensor, dtype: torch.dtype, has_bias: bool) -> Method:
    """The fastest method that works for this weight now."""
    outputs, inputs = weight.shape
    if outputs % _ALIGNMENT or inputs % _ALIGNMENT or outputs * inputs == 0:
        return _ODD_SIZE
    device = weight.device
    key = device, dtype, has_bias
    method = _found.get(key)
    if method is None:
        # A trial has to read its result.
        if weight.is_meta or (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
            return _CONVERTED
        working = (method for method in (_BY_ROW, _UNSCALED) if _works(method.product, *key))
        method = _found[key] = next(working, _CONVERTED)
    is_unsafe = method is _BY_ROW and _ignores_streams(device)
    if is_unsafe and torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
        return _UNSCALED
    return method


def multiply(
    x: Tensor,
    x_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    bias: Maybe,
    dtype: torch.dtype,
    fast: bool,
) -> Tensor:
    """`fp8.linear` of checked arguments."""
    # A view costs the host a tenth of a launch, so none is made that is not needed.
    shape, outputs = x.shape, w.shape[0]
    is_matrix = len(shape) == 2
    if not is_matrix:
        count = x_scale.numel()
        x, x_scale = x.reshape(count, shape[-1]), x_scale.reshape(count, 1)
    product = choose_method(w, dtype, bias is not None).product if x.shape[0] else _converted
    is_column = w_scale.shape == (outputs, 1)
    w_scale = w_scale.t() if is_column else w_scale.reshape(1, -1).expand(1, outputs)
    rows = product(x, x_scale, w, w_scale, bias, dtype, fast)
    return rows if is_matrix else rows.view(*shape[:-1], outputs)


@functools.cache
def _ignores_streams(device: torch.device) -> bool:
    """See https://github.com/pytorch/pytorch/issues/177651."""
    is_ada = device.type == "cuda" and torch.cuda.get_device_capability(device) == (8, 9)
    return is_ada and torch.__version__ < "2.12"


def _works(product: Product, device: torch.device, dtype: torch.dtype, has_bias: bool) -> bool:
    # These values, and the results, are small integers, which every dtype here holds exactly.
    steps = torch.arange(_ALIGNMENT, dtype=torch.float32, device="cpu")
    x, w = (steps[:, None] + steps) % 3, (steps[:, None] * steps) % 5 % 2
    x_scale, w_scale, bias = steps[:, None] % 2 + 1, steps[None] % 3 + 1, steps * has_bias
    expected = (x[:, None] * w).sum(-1) * x_scale * w_scale + bias
    x, w = (values.to(torch.float8_e4m3fn).to(device) for values in (x, w))
    given_bias = bias.to(device, dtype) if has_bias else None
    try:
        result = product(x, x_scale.to(device), w, w_scale.to(device), given_bias, dtype, True)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):
        return False
    return torch.equal(result.float().cpu(), expected)
