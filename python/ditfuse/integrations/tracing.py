"""Runs a block through a rewritten graph, which TorchDynamo captures at its first call.

Blocks of one kind share their graphs. Dynamo's guards choose a graph at every call, and fail when
anything that it rests on changes: a size, a dtype, a setting, an adapter, a hook.
"""

import itertools
import threading
import warnings
import weakref
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling

from ditfuse._core import dynamo_private
from ditfuse._core.dynamo_private import HigherOrderOperator
from ditfuse._core.torch_private import has_global_hooks, tree_leaves
from ditfuse.integrations import slots
from ditfuse.integrations.outcomes import Traced, capture_state, note_outcome
from ditfuse.integrations.rewriter.check import Mismatch, is_collective
from ditfuse.integrations.rewriter.rewrite import rewrite
from ditfuse.integrations.slots import stock_forward
from ditfuse.integrations.traceable import input_obstacle, is_convolutional, obstacle

MAX_GRAPHS = 12
"""For one kind of block. All sizes of input after the first share a graph, so few are needed."""

_NOTHING_TO_FUSE = "it holds nothing that ditfuse fuses"
_MISS = object()
_SCOPE = ("__name__", "__builtins__", "is_dynamo_compiling", "stock_forward", "_MISS")

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Methods = frozenset[tuple[type, str, Any]]


def _call_block(module: nn.Module, args: Arguments, kwargs: Keywords) -> Any:
    if not is_dynamo_compiling():
        return _MISS
    return stock_forward(type(module))(module, *args, **kwargs)


class _Captured(Exception):
    """Stops a capture just before its graph would run, so that no error of the run is caught."""


class _LastRun(threading.local):
    outcome: object = None


_last_run = _LastRun()


class Kind:
    """The graphs of the blocks that have one class, one structure and one place in a model."""

    _numbers = itertools.count()

    def __init__(self, cls: type, methods: Methods) -> None:
        self._methods = methods
        # Dynamo keeps graphs with the code object, and the sizes it has seen under the code's name.
        # A copy of our own leaves those of the user's `torch.compile` alone.
        code = _call_block.__code__.replace(co_name=f"{cls.__name__}_{next(self._numbers)}")
        scope = {name: globals()[name] for name in _SCOPE}
        self._function = FunctionType(code, scope)
        self._run_graph = dynamo_private.without_capturing(self._function)
        self.refusals: dict[object, str] = {}
        self._first_sizes: list[Any] | None = None

    def is_current(self) -> bool:
        """Dynamo does not guard against a patch of a module's class."""
        for cls, name, method in self._methods:  # noqa: SIM110, as a generator would double the cost
            if getattr(cls, name, None) is not method:
                return False
        return True

    def replay(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> Any:
        """Runs a graph whose guards pass, or returns _MISS."""
        _last_run.outcome = _NOTHING_TO_FUSE
        result = self._run_graph(module, args, kwargs)
        if result is not _MISS:
            note_outcome(module, _last_run.outcome)
        return result

    def capture(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> str | None:
        """Adds a graph for this call without running it, or returns why that failed."""
        if dynamo_private.count_graphs(self._function) >= MAX_GRAPHS:
            return f"its calls differ in so many ways that {MAX_GRAPHS} graphs do not cover them"
        sizes = [
            leaf.shape if isinstance(leaf, Tensor) else leaf
            for leaf in tree_leaves((args, kwargs))
            if isinstance(leaf, Tensor) or type(leaf) is int
        ]
        self._first_sizes = self._first_sizes or sizes
        # Fixed sizes are captured faster, so sizes become symbolic only once one has changed. Then
        # all of them do, or each would cost a capture of its own.
        if sizes == self._first_sizes:
            return self._compile(module, args, kwargs, "", None)
        # An image's last axis is its width, which equals a weight's size only by chance.
        weights = () if is_convolutional(module) else module.parameters()
        widths = {size for weight in weights for size in weight.shape}
        marked = dynamo_private.with_symbolic_sizes((args, kwargs), widths)
        integers = dynamo_private.integer_sources(args=args, kwargs=kwargs)
        failure = self._compile(module, marked[0], marked[1], integers, None)
        return failure and self._compile(module, args, kwargs, "", False)

    def _compile(
        self, module: nn.Module, args: Arguments, kwargs: Keywords, symbolic: str, dynamic: Any
    ) -> str | None:
        with dynamo_private.capture_settings(symbolic, MAX_GRAPHS), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            capture_state.is_on = True
            try:
                compiled = torch.compile(
                    self._function, backend=_backend, fullgraph=True, dynamic=dynamic
                )
                is_off = compiled(module, args, kwargs) is _MISS
            except _Captured:
                return None
            except Exception as error:
                return _describe(error)
            finally:
                capture_state.is_on = False
        return "TorchDynamo is turned off" if is_off else _NOTHING_TO_FUSE


def _backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    for part in graph.modules():
        for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
            is_special = isinstance(node.target, HigherOrderOperator)
            if is_special and node.target.__name__ != "autograd_function_apply":
                raise Mismatch(f"it uses {node.target.__name__}, which is left to torch.compile")
            if part is not graph and is_collective(node):
                raise Mismatch("it exchanges values between ranks inside an autograd.Function")
    rewritten = rewrite(graph, inputs)
    if rewritten is None:
        raise Mismatch(_NOTHING_TO_FUSE)
    forward = rewritten.module.forward
    outcome = Traced(rewritten.kernels, rewritten.epilogues, rewritten.absorbed)

    def run_graph(*tensors: Any) -> Any:
        if capture_state.is_on:
            raise _Captured
        _last_run.outcome = outcome
        return forward(*tensors)

    return run_graph


def _describe(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, Mismatch):
        return str(cause)
    line = next(iter(str(cause).strip().splitlines()), "")[:200]
    stage = "TorchDynamo cannot trace it" if cause is error else "rewriting it failed"
    return f"{stage} ({type(cause).__name__}: {line})"


_KINDS: weakref.WeakValueDictionary[object, Kind] = weakref.WeakValueDictionary()


def _kind_of(module: nn.Module, place: str | None) -> Kind:
    classes = tuple((type(m), type(getattr(m, "processor", None))) for m in module.modules())
    weights = tuple((type(p), tuple(p.shape), p.dtype, p.device) for p in module.parameters())
    methods = frozenset(entry for cls, _ in set(classes) for entry in _methods_of(cls))
    key = place, classes, weights, methods
    return _KINDS.get(key) or _KINDS.setdefault(key, Kind(type(module), methods))


def _methods_of(cls: type) -> list[tuple[type, str, Any]]:
    names = {name for base in cls.__mro__ if base is not nn.Module for name in vars(base)}
    found = [(cls, name, getattr(cls, name, None)) for name in names if not name.startswith("__")]
    return [entry for entry in found if isinstance(entry[2], FunctionType)]


def _form_of_call(module: nn.Module, args: Arguments, kwargs: Keywords) -> object:
    """What decides whether a call can be traced. Its sizes seldom do."""
    forms = tuple(
        (x.dtype, x.device) if isinstance(x, Tensor) else type(x) for x in (*args, *kwargs.values())
    )
    return module.training, torch.is_grad_enabled(), forms, type(getattr(module, "processor", None))


def run(module: nn.Module, args: Arguments, kwargs: Keywords, declined: str | None) -> Any:
    """Calls the module through a graph if possible, and through its stock forward otherwise.

    `declined` is the reason why a hand-written forward did not take the call, if there is one.
    """
    if dynamo_private.compiler_callback() is not None:
        return type(module).forward(module, *args, **kwargs)
    mark = module.__dict__[slots.MARK]
    if has_global_hooks():  # Dynamo's guards do not see these.
        note_outcome(module, declined or "a hook is registered for every module")
        return type(module).forward(module, *args, **kwargs)
    if mark.kind is not None and not mark.kind.is_current():
        mark.kind = None
    if mark.kind is not None and (result := mark.kind.replay(module, args, kwargs)) is not _MISS:
        return result
    form = _form_of_call(module, args, kwargs)
    reason = mark.kind and mark.kind.refusals.get(form)
    reason = reason or obstacle(module) or input_obstacle(module, tree_leaves((args, kwargs)))
    failure = None
    if reason is None:
        kind = mark.kind = _kind_of(module, mark.place)
        result = kind.replay(module, args, kwargs)
        if result is _MISS:
            failure = kind.refusals.get(form) or kind.capture(module, args, kwargs)
            result = _MISS if failure else kind.replay(module, args, kwargs)
        if result is not _MISS:
            return result
        reason = failure = failure or "its graph's guards do not hold from one call to the next"
    note_outcome(module, declined or reason)
    result = type(module).forward(module, *args, **kwargs)
    # Bad input makes a capture fail too, and must not leave the block stock for good input.
    if failure:
        mark.kind.refusals[form] = failure
    return result
