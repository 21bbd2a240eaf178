"""Notices any change to a model that a captured graph would not follow.

A graph has the addresses of the weights in it, and the result of every decision that Python took.
Nothing says which attributes those decisions read, so all that the model can reach are compared.
A large model has tens of thousands, and the comparison therefore runs inside C iterators.
"""

import logging
from collections import deque
from collections.abc import Collection, Iterable
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ditfuse._core.torch_private import inner_tensors, version_of
from ditfuse.integrations.graphs.keys import CONSTANTS
from ditfuse.integrations.graphs.refusal import NotCapturable
from ditfuse.integrations.slots import OUR_ATTRIBUTES, Mark

_MAX_VALUES = 1_000_000
_OPAQUE = (*CONSTANTS, type, ModuleType, FunctionType, MethodType, logging.Logger, Mark)
# Whatever wraps the model's own forward runs outside the graph, so these attributes do not matter.
# The model's Mark owns the snapshot, and saving it here would make a reference cycle.
_AROUND_FORWARD = {
    *OUR_ATTRIBUTES,
    *("forward", "_old_forward", "_diffusers_hook", "_hf_hook"),
    *(name for name in vars(nn.Module()) if "hook" in name),
}


def _placement(x: Tensor, device: torch.device) -> Any:
    parts = inner_tensors(x) if type(x) not in (Tensor, nn.Parameter) else None
    if parts is not None:
        return type(x), [_placement(part, device) for part in parts]
    # A replay reads the current values on the device. Those on the host were read at the capture.
    return x.data_ptr(), x.dtype, x.shape, x.stride(), x.device == device or version_of(x)


class _Placed:
    """Equals any tensor at the same place. It stands in for one, whose memory it must not keep."""

    __slots__ = ("_device", "_placement")

    def __init__(self, x: Tensor, device: torch.device) -> None:
        self._device, self._placement = device, _placement(x, device)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and _placement(other, self._device) == self._placement


def _own_values(model: nn.Module) -> list[Any]:
    own = (value for name, value in vars(model).items() if name not in _AROUND_FORWARD)
    # Of nn.Module only the way to a call counts. Dynamo patches other parts when it is first used,
    # which a pipeline's VAE makes it do after the denoiser has been captured.
    inherited = (value for name, value in vars(nn.Module).items() if "call" in name)
    return [type(model), nn.Module.__getattr__, *inherited, *own]


class Snapshot:
    """It refers to the model's parts, but not to the model or its tensors."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._objects: list[object] = []
        self._filled: list[Iterable[Any]] = []  # live views of the containers' contents
        self._empty: list[Collection[Any]] = []
        self.storages: set[int] = set()
        """The addresses of the memory that the model's tensors lie in."""
        self._explore(model)
        self._classes = list(map(type, self._objects))
        self._dictionaries = list(map(vars, self._objects))
        values = self._values(model)
        self._saved = [_Placed(v, device) if isinstance(v, Tensor) else v for v in values]

    def matches(self, model: nn.Module) -> bool:
        try:
            return (
                not any(self._empty)
                and self._classes == list(map(type, self._objects))
                and self._dictionaries == list(map(vars, self._objects))
                and self._saved == self._values(model)
            )
        except Exception:  # A new value may be one that cannot be compared, such as an array.
            return False

    def _values(self, model: nn.Module) -> list[Any]:
        return [*_own_values(model), *chain.from_iterable(self._filled)]

    def _explore(self, model: nn.Module) -> None:
        pending, seen = [*_own_values(model), model], set()
        while pending:
            value = pending.pop()
            if isinstance(value, _OPAQUE) or id(value) in seen:
                continue
            seen.add(id(value))
            if len(seen) > _MAX_VALUES:
                raise NotCapturable("it refers to too many objects to check them at every step")
            if isinstance(value, Tensor):
                parts = inner_tensors(value)
                if parts is None:
                    self.storages.add(value.untyped_storage().data_ptr())
                else:  # A quantised weight has settings too.
                    pending += [*parts, *getattr(value, "__dict__", {}).values()]
            elif isinstance(value, (dict, list, tuple, set, deque)):
                if not value:
                    self._empty.append(value)
                    continue
                views = [value, value.values()] if isinstance(value, dict) else [value]
                self._filled += views
                pending += views[-1]
            elif hasattr(value, "__dict__"):
                if value is not model:
                    self._objects.append(value)
                    self._filled.append(vars(value).values())
                    pending += vars(value).values()
                # Libraries also change a model by patching its class.
                for cls in type(value).__mro__[:-1]:
                    if id(cls) not in seen and cls is not nn.Module:
                        seen.add(id(cls))
                        self._filled.append(vars(cls).values())
