"""Puts a forward under the hooks that other libraries have wrapped around a module's own.

diffusers and accelerate replace `module.forward` and keep the callable they found. Assigning over
theirs would drop their caching or offloading, and a new class would go unnoticed by them and break
diffusers' look-ups by class, so we replace the callable that they keep.
"""

from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import nn

MARK = "_ditfuse_fusion"
"""The attribute by which accelerated modules, and our forwards, are known."""


def install(module: nn.Module, forward: Callable[..., Any], mark: object) -> None:
    # A bound method is the one kind of forward with which equal blocks share a compiled graph.
    fused = MethodType(forward, module)
    attributes = vars(module)
    # The mark goes first, because unpickling it is what makes `forward` ours again.
    attributes[MARK] = mark
    attributes["forward"] = attributes.pop("forward", fused)
    for holder, key in _slots(module):
        if _is_stock(module, holder[key]):
            holder[key] = fused


def uninstall(module: nn.Module) -> None:
    """A wrapper of unknown make keeps our forward, which runs the stock one once unmarked."""
    if vars(module).pop(MARK, None) is None:
        return
    if _is_ours(vars(module).get("forward")):
        del vars(module)["forward"]
    for holder, key in _slots(module):
        if _is_ours(holder[key]):
            holder[key] = MethodType(type(module).forward, module)


def can_install(module: nn.Module) -> bool:
    slots = _slots(module)
    return "forward" not in vars(module) or any(_is_stock(module, h[key]) for h, key in slots)


def is_installed(module: nn.Module) -> bool:
    return vars(module).get(MARK) is not None


def is_wrapped(module: nn.Module) -> bool:
    """Whether the instance has a forward that is neither its class's nor ours."""
    if "forward" not in module.__dict__:
        return False
    forward = module.forward
    return not (_is_ours(forward) or _is_stock(module, forward))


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
    return isinstance(forward, MethodType) and hasattr(forward.__func__, MARK)
