"""Every use that the ops and fusions make of PyTorch's private interfaces.

These may change with any release of PyTorch, so they are kept where one review covers them all.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import SDPBackend
from torch.nn.modules import module as module_globals
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

Function = TypeVar("Function", bound=Callable[..., Any])

ORDINARY_TENSOR_TYPES = (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)
"""Ordinary tensors, and the types that stand for them while a graph is traced."""

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch

any_requires_grad = _any_requires_grad


def is_recording() -> bool:
    """True under Dynamo, export, `make_fx`, `jit.trace`, dispatch modes and `is_transformed`.

    Eager inference may take shortcuts: the private ops, `out=` buffers, views that join
    neighbouring slices. A graph that held one would give wrong values or gradients when run again.
    """
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
        # This is `is_transformed`, written out because every eager call of an op pays for it.
        or forward_ad._current_level >= 0
        or _are_functorch_transforms_active()
        # Pre-dispatch tracing has a mode stack of its own, and always sets a function mode too.
        # Function modes alone, such as `with torch.device(...)`, record nothing.
        or (
            _is_torch_function_mode_enabled()
            and _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        )
    )


def is_transformed() -> bool:
    """Whether forward-mode AD or a torch.func transform is on, which only plain ops can serve."""
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def constant_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def schema_of(overload: Any) -> Any:
    return overload._schema


def dispatcher_entry(overload: Any) -> Any:
    """The C++ function that the overload's Python `__call__` forwards to."""
    return overload._op


def run_composite(overload: Any, args: Any, kwargs: Any) -> Any:
    """Runs the ops that a composite one is made of, or returns NotImplemented for any other.

    `overload.decompose` would prefer the compiler's decompositions, which eager code never runs.
    """
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key):
        return NotImplemented
    return overload._op_dk(key, *args, **kwargs)


def below_autograd(op: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def below_version_counting() -> Any:
    return torch._C._AutoDispatchBelowADInplaceOrView()


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or has_global_hooks()
    )


def has_global_hooks() -> bool:
    return bool(
        module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )


def has_function_modes() -> bool:
    return _is_torch_function_mode_enabled()


def inner_tensors(x: Any) -> list[Tensor] | None:
    """The tensors that a wrapper subclass, such as a quantised weight, keeps its values in."""
    flatten = getattr(x, "__tensor_flatten__", None)
    return None if flatten is None else [getattr(x, name) for name in flatten()[0]]


def version_of(x: Tensor) -> int | None:
    """The number of writes to x, which is not kept for a tensor made in inference mode."""
    return None if x.is_inference() else x._version


def attention_priorities() -> tuple[int, ...]:
    """The order in which SDPA tries its backends."""
    return tuple(torch._C._get_sdp_priority_order())


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def abandon_capture(device: torch.device, pool: Any) -> None:
    """Tells the allocator that a capture is over, which `capture_end` skips if CUDA refused it."""
    try:
        torch._C._cuda_endAllocateToPool(device.index, pool)
    except RuntimeError:  # This capture did end, or this release of PyTorch cleans up by itself.
        return
    torch._C._cuda_releasePool(device.index, pool)


def is_compiled(module: nn.Module) -> bool:
    """Whether `module.compile()` was called, or the module is a result of `torch.compile`."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def attribute(module: nn.Module, name: str) -> Any:
    """`getattr(module, name, None)`, without the microsecond that finding a parameter takes."""
    if name not in module.__dict__:
        parameters = module._parameters
        if name in parameters:
            return parameters[name]
        children = module._modules
        if name in children:
            return children[name]
    return getattr(module, name, None)


def addmm_gelu(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`gelu(bias + a @ b)`. On CUDA, cuBLASLt applies the tanh form in the product's epilogue."""
    return torch._addmm_activation(bias, a, b, use_gelu=True)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    """`(a * a_scale) @ (b * b_scale) + bias`, for FP8. `F.scaled_mm` costs the host much more."""
    if a.is_cuda:
        return torch._scaled_mm(a, b, a_scale, b_scale, bias, None, dtype, fast_accum)
    with torch._C._DisableAutocast():  # The CPU's product is made of ops that autocast would cast.
        return torch._scaled_mm(a, b, a_scale, b_scale, bias, None, dtype, fast_accum)


def attention_stores_scores(heads: Tensor, dropout: float) -> bool:
    """Whether SDPA would take its math backend, which holds the whole score matrix in memory."""
    return torch._fused_sdp_choice(heads, heads, heads, None, dropout) == SDPBackend.MATH.value
