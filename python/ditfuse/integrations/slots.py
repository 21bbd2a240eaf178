"""Installs a fused forward on a module, under any hooks that other libraries have put around it.

diffusers and accelerate replace `module.forward` and keep the callable they found. Assigning over
theirs would drop their caching or offloading, and a new class would go unnoticed by them and break
diffusers' look-ups by class, so we replace the callable that they keep.
"""

from collections.abc import Callable, Iterator
from functools import partial
from inspect import Signature
from types import MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ditfuse._core.torch_private import constant_while_tracing
from ditfuse.integrations.weak_module import WeakModule

if TYPE_CHECKING:
    from ditfuse.integrations.fusion import Fusion
    from ditfuse.integrations.traceable import TracedFusion

    AnyFusion = Fusion | TracedFusion

MARK = "_ditfuse_fusion"
"""The attribute that holds an accelerated module's Mark. On our forwards it holds the function."""

_COPYING_METHODS = ("__reduce_ex__", "_replicate_for_data_parallel")
OUR_ATTRIBUTES = (MARK, *_COPYING_METHODS)
_STOCK_FORWARDS = ModuleType("stock_forwards")


class Mark(WeakModule):
    """Names a module's fusion and remembers its last call. The fused forward is bound to it.

    A forward bound to the module itself would be a reference cycle, and would keep the weights
    allocated after `del model`.
    """

    def __init__(self, module: nn.Module, fusion: "AnyFusion") -> None:
        super().__init__(module)
        self.fusion = fusion
        self.outcome: object = None
        """What the last call did; see `outcomes`."""
        self.place: str | None = None
        """The module's path without its indices, if it may be traced."""
        self.kind: Any = None
        """The graphs that it shares with others of its kind, once it has been traced."""
        self.graphs: Any = None
        """The CUDA graphs of a whole model's step."""
        self.reached_through: object = None
        """Someone else's forward, if that call came through one."""

    @property
    def forward(self) -> MethodType:
        # A bound method is the one kind of forward with which equal blocks share a compiled graph.
        return MethodType(self.fusion.forward, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return install, (self.get(), self.fusion, self.place)

    def reduce_module(self, protocol: int) -> tuple[Any, ...]:
        """The module's `__reduce_ex__`, which gives a copy or a pickle a forward of its own."""
        module = self.get()
        reduced: Any = type(module).__reduce_ex__(module, protocol)
        create, arguments, state, *rest = reduced
        if isinstance(state, dict):
            state = _without_ours(state)
        return rebuild, (self.fusion, create, arguments, self.place), state, *rest

    def replicate_module(self) -> nn.Module:
        """The same for the replicas of `nn.DataParallel`."""
        module = self.get()
        replica: nn.Module = type(module)._replicate_for_data_parallel(module)
        replica.__dict__ = _without_ours(vars(replica))
        # A replica lives for one step, and its weights are not parameters, so it is not traced.
        _attach(replica, self.fusion)
        return replica


def install(module: nn.Module, fusion: "AnyFusion", place: str | None = None) -> Mark:
    """Pickles refer to this function."""
    mark: Mark = vars(module).get(MARK) or _attach(module, fusion)
    mark.fusion, mark.place = fusion, place
    vars(module).setdefault("forward", mark.forward)
    for holder, key in _slots(module):
        if _is_stock(module, holder[key]) or _is_ours(holder[key]):
            holder[key] = mark.forward
    return mark


def rebuild(
    fusion: "AnyFusion | None", create: Callable[..., Any], arguments: Any, place: str | None = None
) -> Any:
    """Pickles refer to this function. A fusion that this release lacks leaves the module stock."""
    module = create(*arguments)
    if fusion is not None:
        install(module, fusion, place)
    return module


def uninstall(module: nn.Module) -> None:
    """A wrapper of unknown make keeps our forward, which runs the stock one once unmarked."""
    if MARK not in vars(module):
        return
    mark = mark_of(module)
    if mark is not None:  # A pickle whose fusion this release lacks has None there.
        mark.graphs = None
    module.__dict__ = _without_ours(vars(module))
    for holder, key in _slots(module):
        if _is_ours(holder[key]):
            holder[key] = MethodType(type(module).forward, module)


def as_forward(make: Callable[[], Any], name: str, signature: Signature) -> Callable[..., Any]:
    """Dresses the function that `make` returns as a forward of ours, with the stock signature."""
    forward, innermost = make(), make()
    for function in (forward, innermost):
        # torch.compile allows few graphs for each code object, so fusions must not share one.
        function.__code__ = function.__code__.replace(co_name=name)
        setattr(function, MARK, function)
    # Libraries unwrap a forward by following `__wrapped__`, so its end is guarded too.
    innermost.__signature__ = signature
    forward.__wrapped__ = innermost
    return forward  # type: ignore[no-any-return]


def stock_forward(cls: Any) -> Any:
    """`cls.forward`, which Dynamo cannot look up on a class that was given to `allow_in_graph`.

    diffusers gives it many. Dynamo can follow the same function as an attribute of another object.
    """
    return getattr(_STOCK_FORWARDS, _publish(cls)) if is_dynamo_compiling() else cls.forward


@constant_while_tracing
def _publish(cls: Any) -> str:
    name = f"forward_{id(cls.forward)}"
    setattr(_STOCK_FORWARDS, name, cls.forward)
    return name


def mark_of(module: nn.Module) -> Mark | None:
    return vars(module).get(MARK)


def reaches_ours(module: nn.Module, mark: Mark) -> bool:
    """Whether calling the module leads to the fused forward, as far as that can be known."""
    forward = vars(module).get("forward")
    if _is_ours(forward) or (forward is not None and forward is mark.reached_through):
        return True
    is_hook = isinstance(forward, partial) and any(a is module for a in forward.args[:1])
    return is_hook and any(_is_ours(holder[key]) for holder, key in _slots(module))


def has_our_forward(module: nn.Module) -> bool:
    """Whether the instance's forward is ours, with nothing around it."""
    return MARK in module.__dict__ and "forward" in module.__dict__ and _is_ours(module.forward)


def is_wrapped(module: nn.Module) -> bool:
    """Whether the instance has a forward that is neither its class's nor ours."""
    if "forward" not in module.__dict__:
        return False
    forward = module.forward
    return not (_is_ours(forward) or _is_stock(module, forward))


def _attach(module: nn.Module, fusion: "AnyFusion") -> Mark:
    mark = Mark(module, fusion)
    attributes = vars(module)
    attributes[MARK] = mark
    attributes.setdefault("forward", mark.forward)
    # copy, pickle and DataParallel look these up on the instance, so its class can stay as it is.
    attributes.update(
        zip(_COPYING_METHODS, (mark.reduce_module, mark.replicate_module), strict=True)
    )
    return mark


def _without_ours(attributes: dict[str, Any]) -> dict[str, Any]:
    ours = (*OUR_ATTRIBUTES, *(["forward"] if _is_ours(attributes.get("forward")) else []))
    return {name: value for name, value in attributes.items() if name not in ours}


def _slots(module: nn.Module) -> Iterator[tuple[Any, str]]:
    references = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    for holder in (vars(module), *map(vars, references)):
        for key in ("forward", "_old_forward", "original_forward"):
            if key in holder:
                yield holder, key


def _is_stock(module: nn.Module, forward: Any) -> bool:
    return (
        isinstance(forward, MethodType)
        and forward.__self__ is module
        and forward.__func__ is type(module).forward
    )


def _is_ours(forward: Any) -> bool:
    # functools.wraps copies our attribute to a wrapper, where it then names another function.
    return (
        isinstance(forward, MethodType)
        and getattr(forward.__func__, MARK, None) is forward.__func__
    )
