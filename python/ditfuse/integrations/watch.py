"""Notices when a Linear of an accelerated model gets an FP8 weight, and fuses it then.

A forward of ours on every Linear would notice too, but models without FP8 would pay for it in each
call, and in each graph's guards. This costs them nothing.
"""

import functools
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ditfuse.integrations import slots, torchao_weights
from ditfuse.integrations.fusion import FUSIONS

_WATCHED = "_ditfuse_watched"


class _Flag:
    def __reduce__(self) -> tuple[Any, ...]:
        return flag, ()


@functools.cache
def flag() -> _Flag:
    """Pickles refer to this function, so that their layers are watched in a new process too."""
    register_module_parameter_registration_hook(_on_parameter)
    return _Flag()


def _on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    if name == "weight" and is_watched(module) and torchao_weights.is_float8_class(type(parameter)):
        slots.install(module, FUSIONS["fp8_linear.linear"])


def watch(module: nn.Module) -> None:
    if type(module) is nn.Linear:
        vars(module)[_WATCHED] = flag()


def is_watched(module: nn.Module) -> bool:
    return _WATCHED in vars(module)


def unwatch(module: nn.Module) -> None:
    vars(module).pop(_WATCHED, None)
