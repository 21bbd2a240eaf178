"""A fusion is a forward that stands in for a library class's, while that is safe."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import nn

from ditfuse.integrations.formulas import UNUSUAL_WEIGHTS, Formula, has_plain_weights
from ditfuse.integrations.slots import MARK
from ditfuse.integrations.sources import Source, recognises

Forward = Callable[..., Any]


def unknown_processor(attention: Any) -> str:
    name = type(attention.processor).__name__
    return f"its processor, {name}, is not one whose code ditfuse was tested against"


@dataclass(frozen=True)
class Fusion:
    name: str
    source: Source
    processor: Source | None
    bypasses: Mapping[str, Formula]
    unless: Mapping[str, Callable[[Any], bool]]
    applies: Callable[[Any, nn.Module | None], bool]
    forward: Forward

    def obstacle(self, module: Any) -> str | None:
        """Why the stock forward has to run now, if it has."""
        if not recognises(self.source.name, type(module)):
            return "its code differs from every release that ditfuse was tested against"
        for name in self.source.helpers:
            if name in module.__dict__:
                return f"its {name} was replaced"
        if self.processor and not recognises(self.processor.name, type(module.processor)):
            return unknown_processor(module)
        for name, formula in self.bypasses.items():
            problem = formula.obstacle(getattr(module, name, None))
            if problem:
                return f"its {name} {problem}"
        for reason, holds in self.unless.items():
            if holds(module):
                return reason
        # Not `not self.processor`, which PyTorch 2.11 cannot trace.
        is_single_layer = self.processor is None and len(self.bypasses) == 0
        if is_single_layer and not has_plain_weights(module):
            return f"it {UNUSUAL_WEIGHTS}"
        return None


FUSIONS: dict[str, Fusion] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Mark:
    """Names an accelerated module's fusion, and carries it through pickling."""

    module: nn.Module
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (self.module, self.name)


def reopen(module: nn.Module, name: str) -> Mark | None:
    """Pickles refer to this function, and call it while the module is still empty.

    A bound method is pickled as `getattr(module, "forward")`, which is evaluated next. A fusion
    that this release lacks leaves the module stock.
    """
    if name not in FUSIONS:
        return None
    vars(module)["forward"] = MethodType(FUSIONS[name].forward, module)
    return Mark(module, name)


def fuses(
    source: Source,
    *,
    processor: Source | None = None,
    bypasses: Mapping[str, Formula] | None = None,
    unless: Mapping[str, Callable[[Any], bool]] | None = None,
    applies: Callable[[Any, nn.Module | None], bool] = lambda module, parent: True,
) -> Callable[[Forward], Forward]:
    """Registers a function of the module and the stock forward's arguments as its fused forward.

    `processor` is the attention processor whose work the function also does. `bypasses` names the
    children that it reads but does not call. `unless` has reasons for leaving a module stock, each
    with its test. `applies` picks modules, given each and its parent. The function may return
    NotImplemented, before it has called any child, to decline a call.
    """

    def register(function: Forward) -> Forward:
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if hasattr(module, MARK) and FUSIONS[name].obstacle(module) is None:
                result = function(module, *args, **kwargs)
                if result is not NotImplemented:
                    return result
            return type(module).forward(module, *args, **kwargs)

        # torch.compile allows few graphs for each code object, so fusions must not share one.
        forward.__code__ = forward.__code__.replace(co_name=function.__name__)
        functools.update_wrapper(forward, function)
        forward.__name__ = "forward"
        setattr(forward, MARK, name)
        FUSIONS[name] = Fusion(
            name, source, processor, bypasses or {}, unless or {}, applies, forward
        )
        return forward

    return register
