"""A fusion is a forward that stands in for a library class's, while that is safe and pays."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ditfuse._core.extension import device_problem
from ditfuse._core.torch_private import attribute, is_transformed
from ditfuse.integrations import slots, traceable
from ditfuse.integrations.formulas import UNUSUAL_WEIGHTS, Formula, has_plain_weights
from ditfuse.integrations.outcomes import FUSED, is_capturing, note_outcome
from ditfuse.integrations.quantized import Fp8Activation, dequantized
from ditfuse.integrations.slots import MARK, Mark
from ditfuse.integrations.sources import Source, recognises

Forward = Callable[..., Any]


class Declined:
    """What a fused forward returns, before it has called any child, to leave one call to stock."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


def unknown_processor(attention: Any) -> str:
    name = type(attention.processor).__name__
    return f"its processor, {name}, is not one whose code ditfuse was tested against"


@dataclass(frozen=True, eq=False, repr=False)
class Fusion:
    name: str
    function: Forward
    source: Source
    processor: Source | None
    bypasses: Mapping[str, Formula]
    unless: Mapping[str, Callable[[Any], bool]]
    applies: Callable[[Any, nn.Module | None], bool]
    in_product: Callable[[Any], bool]
    takes_float64: bool
    takes_fp8: bool
    is_captured: bool
    weights_obstacle: Callable[[Any], str | None] | None
    forward: Forward = field(init=False)
    is_hand_written: ClassVar[bool] = True

    def __post_init__(self) -> None:
        guard = functools.partial(_guard, self.name, self.function, self.is_captured)
        signature = inspect.signature(self.function)
        object.__setattr__(
            self, "forward", slots.as_forward(guard, self.function.__name__, signature)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return find, (self.name,)

    def obstacle(self, module: Any, weights: bool = True) -> str | None:
        """Why the stock forward has to run now, if it has. `weights=False` overlooks their type."""
        if not recognises(self.source.name, type(module)):
            return "its code differs from every release that ditfuse was tested against"
        for name in self.source.helpers:
            if name in module.__dict__:
                return f"its {name} was replaced"
        if self.processor and not recognises(self.processor.name, type(module.processor)):
            return unknown_processor(module)
        for name, formula in self.bypasses.items():
            problem = formula.obstacle(attribute(module, name), weights)
            if problem:
                return f"its {name} {problem}"
        for reason, holds in self.unless.items():
            if holds(module):
                return reason
        if self.weights_obstacle is not None:
            return self.weights_obstacle(module) if weights else None
        # Not `not self.processor`, which PyTorch 2.11 cannot trace.
        is_single_layer = self.processor is None and len(self.bypasses) == 0
        if weights and is_single_layer and not has_plain_weights(module):
            return f"it {UNUSUAL_WEIGHTS}"
        return None

    def input_obstacle(self, x: Any) -> str | None:
        """Why no kernel would run for this input. The ops' fallback costs more than stock code."""
        if not isinstance(x, Tensor):
            return "its input is not a tensor"
        if x.dtype == torch.float64 and not self.takes_float64:
            return "ditfuse has no kernels for float64"
        if is_transformed():
            return "the kernels do not run under torch.func or forward-mode AD"
        return device_problem(x.device)


FUSIONS: dict[str, Fusion] = {}


def choose(module: nn.Module, parent: nn.Module | None) -> Fusion | None:
    """The fusion for the module's class and processor, preferring one whose source is unchanged."""
    if type(module).__module__.startswith("ditfuse."):
        return None
    processor = type(getattr(module, "processor", None))
    candidates = [
        fusion
        for fusion in FUSIONS.values()
        if fusion.source.claims(type(module)) and fusion.applies(module, parent)
    ]
    # One attention class may serve many models, and then only the processor tells them apart.
    if len({fusion.processor for fusion in candidates}) > 1:
        candidates = [f for f in candidates if f.processor and f.processor.claims(processor)]
    unchanged = [fusion for fusion in candidates if recognises(fusion.source.name, type(module))]
    return next(iter(unchanged or candidates), None)


def find(name: str) -> Fusion | None:
    """Pickles refer to this function."""
    return FUSIONS.get(name)


def reopen(module: nn.Module, name: str) -> Mark | None:
    """Pickles of format 1 call this while the module is still empty, and then read its forward."""
    return slots.install(module, FUSIONS[name]) if name in FUSIONS else None


def _guard(name: str, function: Forward, is_captured: bool) -> Forward:
    """The forward that is installed: the fused function where it may run, else a graph or stock."""
    input_name = list(inspect.signature(function).parameters)[1]

    def forward(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Accelerate binds a forward's function anew, to the module itself.
        module = owner.get() if isinstance(owner, Mark) else owner
        if hasattr(module, MARK) and (
            is_captured or not (is_dynamo_compiling() and is_capturing())
        ):
            fusion = FUSIONS[name]
            x = args[0] if len(args) > 0 else kwargs.get(input_name)
            # An input is FP8 only if `fp8_inputs` has just made these checks for this module.
            is_checked = fusion.takes_fp8 and isinstance(x, Fp8Activation)
            reason = None if is_checked else fusion.obstacle(module) or fusion.input_obstacle(x)
            if reason is None:
                note_outcome(module, FUSED)
                result = function(module, *args, **kwargs)
                if result is NotImplemented:
                    reason = "its fused forward does not take these arguments"
                elif isinstance(result, Declined):
                    reason = result.reason
                else:
                    return result
            if fusion.takes_fp8:
                args = tuple([dequantized(argument) for argument in args])
                kwargs = {key: dequantized(argument) for key, argument in kwargs.items()}
            if not is_dynamo_compiling():
                return traceable.call(module, args, kwargs, reason)
        return slots.stock_forward(type(module))(module, *args, **kwargs)

    return forward


def fuses(
    source: Source,
    *,
    processor: Source | None = None,
    bypasses: Mapping[str, Formula] | None = None,
    unless: Mapping[str, Callable[[Any], bool]] | None = None,
    applies: Callable[[Any, nn.Module | None], bool] = lambda module, parent: True,
    in_product: Callable[[Any], bool] = lambda module: False,
    takes_float64: bool = False,
    takes_fp8: bool = False,
    is_captured: bool = False,
    weights_obstacle: Callable[[Any], str | None] | None = None,
) -> Callable[[Forward], Forward]:
    """Registers a function of the module and the stock forward's arguments as its fused forward.

    `processor` is the attention processor whose work the function also does. `bypasses` names the
    children that it reads but does not call. `unless` has reasons for leaving a module stock, each
    with its test. `applies` picks modules, given each and its parent. `in_product` predicts the
    outcome IN_PRODUCT for a module that has not been called. With `takes_fp8`, an activation among
    the arguments may be an Fp8Activation. `is_captured` puts the function, and not the stock code,
    into the graph of a traced block. `weights_obstacle` replaces the test for ordinary weights.

    The function may return a Declined, or NotImplemented, which gives no reason.
    """

    def register(function: Forward) -> Forward:
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        FUSIONS[name] = Fusion(
            name,
            function,
            source,
            processor,
            bypasses or {},
            unless or {},
            applies,
            in_product,
            takes_float64,
            takes_fp8,
            is_captured,
            weights_obstacle,
        )
        return FUSIONS[name].forward

    return register
