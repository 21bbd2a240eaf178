"""Whether anything records or transforms the current call.

Eager inference may take shortcuts: the private ops, `out=` buffers, views that join neighbouring
slices. A graph that held one would give wrong gradients or wrong values when it ran again.
"""

import torch
from torch import Tensor, nn
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

ORDINARY_TENSOR_TYPES = (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)
"""Ordinary tensors, and the types that stand for them while a graph is traced."""

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_recording() -> bool:
    """True under Dynamo, export, `make_fx`, `jit.trace`, dispatch modes and `is_transformed`."""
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
