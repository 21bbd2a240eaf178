"""Installs a fused forward on a module, under any hooks that other libraries have put around it.

diffusers and accelerate replace `module.forward` and keep the callable they found. Assigning over
theirs would drop their caching or offloading, and a new class would go unnoticed by them and break
diffusers' look-ups by class, so we replace the callable that they keep.
"""

from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any

from torch import nn

from ditfuse.integrations.weak_module import WeakModule

if TYPE_CHECKING:
    from ditfuse.integrations.fusion import Fusion

MARK = "_ditfuse_fusion"
"""The attribute that holds an accelerated module's Mark. On our forwards it holds the function."""

_COPYING_METHODS = ("__reduce_ex__", "_replicate_for_data_parallel")


class Mark(WeakModule):
    """Names a module's fusion and remembers its last call. The fused forward is bound to it.

    A forward bound to the module itself would be a reference cycle, and would keep the weights
    allocated after `del model`.
    """

    def __init__(self, module: nn.Module, fusion: "Fusion") -> None:
        super().__init__(module)
        self.fusion = fusion
        self.outcome: object = None
        """What the last call did: a reason for running stock, FUSED or IN_PRODUCT."""
        self.reached_through: object = None
        """Someone else's forward, if that call came through one."""

    @property
    def forward(self) -> MethodType:
        # A bound method is the one kind of forward with which equal blocks share a compiled graph.
        return MethodType(self.fusion.forward, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return install, (self.get(), self.fusion)

    def reduce_module(self, protocol: int) -> tuple[Any, ...]:
        """The module's `__reduce_ex__`, which gives a copy or a pickle a forward of its own."""
        module = self.get()
        reduced: Any = type(module).__reduce_ex__(module, protocol)
        create, arguments, state, *rest = reduced
        if isinstance(state, dict):
            state = _without_ours(state)
        return rebuild, (self.fusion, create, arguments), state, *rest

    def replicate_module(self) -> nn.Module:
        """The same for the replicas of `nn.DataParallel`."""
        module = self.get()
        replica: nn.Module = type(module)._replicate_for_data_parallel(module)
        replica.__dict__ = _without_ours(vars(replica))
        _attach(replica, self.fusion)
        return replica


def install(module: nn.Module, fusion: "Fusion") -> Mark:
    """Pickles refer to this function."""
    mark: Mark = vars(module).get(MARK) or _attach(module, fusion)
    mark.fusion = fusion
    vars(module).setdefault("forward", mark.forward)
    for holder, key in _slots(module):
        if _is_stock(module, holder[key]) or _is_ours(holder[key]):
            holder[key] = mark.forward
    return mark


def rebuild(fusion: "Fusion | None", create: Callable[..., Any], arguments: Any) -> Any:
    """Pickles refer to this function. A fusion that this release lacks leaves the module stock."""
    module = create(*arguments)
    if fusion is not None:
        install(module, fusion)
    return module


def uninstall(module: nn.Module) -> None:
    """A wrapper of unknown make keeps our forward, which runs the stock one once unmarked."""
    if MARK not in vars(module):
        return
    module.__dict__ = _without_ours(vars(module))
    for holder, key in _slots(module):
        if _is_ours(holder[key]):
            holder[key] = MethodType(type(module).forward, module)


def mark_of(module: nn.Module) -> Mark | None:
    return vars(module).get(MARK)


def reaches_ours(module: nn.Module, mark: Mark) -> bool:
    """Whether calling the module leads to the fused forward, as far as that can be known."""
    forward = vars(module).get("forward")
    if _is_ours(forward) or (forward is not None and forward is mark.reached_through):
        return True
    is_hook = isinstance(forward, partial) and any(a is module for a in forward.args[:1])
    return is_hook and any(_is_ours(holder[key]) for holder, key in _slots(module))


def is_wrapped(module: nn.Module) -> bool:
    """Whether the instance has a forward that is neither its class's nor ours."""
    if "forward" not in module.__dict__:
        return False
    forward = module.forward
    return not (_is_ours(forward) or _is_stock(module, forward))


def _attach(module: nn.Module, fusion: "Fusion") -> Mark:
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
    ours = (MARK, *_COPYING_METHODS, *(["forward"] if _is_ours(attributes.get("forward")) else []))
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
