"""Every use of the private interfaces of TorchDynamo and its symbolic shapes.

Importing this module imports Dynamo, which takes seconds, so only tracing does.
"""

import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, get_eval_frame_callback
from torch._dynamo.convert_frame import compile_lock
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

AUTOCAST_SWITCHES = (_enter_autocast, _exit_autocast)
LOG_USAGE = torch._C._log_api_usage_once
"""Dynamo puts this in the graph when a forward builds a module, as slicing a ModuleList does."""
IS_TRANSFORMED = torch._C._are_functorch_transforms_active
"""Dynamo leaves this question in the graph, though it has guarded on the answer."""
NATIVE_PAD = torch._C._nn.pad
"""What Dynamo records for `F.pad`."""

compiler_callback = get_eval_frame_callback
"""Returns None unless the calling code runs inside a `torch.compile`."""


def without_capturing(function: FunctionType) -> Callable[..., Any]:
    """Runs a graph of the function whose guards pass, and otherwise the function itself."""
    return torch._dynamo.run(function)  # type: ignore[no-any-return]


def count_graphs(function: FunctionType) -> int:
    return len(_debug_get_cache_entry_list(function.__code__))


@contextmanager
def capture_settings(dynamic_sources: str, max_graphs: int) -> Iterator[None]:
    """Holds Dynamo's lock, so that no other thread compiles with these settings."""
    settings = {
        # By default a graph goes on running after a hook is added to one of its modules.
        "skip_nnmodule_hook_guards": False,
        # Code that counts its calls or stores tensors would need a new graph at every step.
        "side_effect_replay_policy": "error",
        "recompile_limit": max_graphs,
        "error_on_recompile": False,
        "suppress_errors": False,
    }
    with (
        compile_lock,
        torch._dynamo.config.patch(settings),
        torch.compiler.config.patch(dynamic_sources=dynamic_sources),  # type: ignore[attr-defined]
    ):
        yield


def with_symbolic_sizes(arguments: Any, widths: Collection[int]) -> Any:
    """Returns aliases of the tensors, marked so that Dynamo traces their sizes as symbols.

    A last axis of one of these widths stays fixed. As a symbol it would only slow the tracing down.
    """

    @functools.cache
    def alias(x: Tensor) -> Tensor:
        marked = x.detach().requires_grad_(x.requires_grad)
        axes = x.dim() - (x.dim() > 1 and x.shape[-1] in widths)
        torch._dynamo.maybe_mark_dynamic(marked, list(range(axes)))
        return marked

    return tree_map_only(Tensor, lambda x: alias(x) if type(x) is Tensor else x, arguments)


def integer_sources(**variables: Any) -> str:
    """Names the integers within these local variables, in the form of `dynamic_sources`."""
    return ",".join(
        re.escape(f"L[{name!r}]{keystr(path)}") + "$"
        for name, variable in variables.items()
        for path, leaf in tree_leaves_with_path(variable)
        if type(leaf) is int
    )


def find_backend(name: Any) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend(name)


def copy_source(original: Any, copy: Any) -> None:
    """AOTAutograd asks each input node which of the frame's variables it came from."""
    if hasattr(original, "_dynamo_source"):
        copy._dynamo_source = original._dynamo_source


def schemas_of(target: Any) -> list[Any]:
    """The schemas that a `torch.ops` entry may stand for. Any other callable has none."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return list(target._schemas.values())
    return [target._schema] if isinstance(target, torch._ops.OpOverload) else []


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def hint(number: Any) -> Any:
    """A symbolic number's value in the call that is being traced. This adds no guard."""
    is_symbolic = isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool))
    return number.node.hint if is_symbolic else number


def expression_of(size: torch.SymInt) -> Any:
    return size.node.expr


def evaluate(expression: Any, symbols: Mapping[Any, Any]) -> Any:
    """Computes a symbolic size with Python's operators, which also work on FX proxies."""
    return sympy_interp(PythonReferenceAnalysis, dict(symbols), expression)
