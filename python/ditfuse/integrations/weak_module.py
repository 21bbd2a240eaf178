"""A reference to a module that the module itself can hold without forming a cycle."""

import weakref
from typing import Any

from torch import nn


class _Attributes(dict[str, Any]):
    """A module's `__dict__`. Unlike a plain dict, a subclass can be referred to weakly."""


class WeakModule:
    """Refers to the module weakly, and takes its attributes over if it outlives the module.

    Programs keep `module.forward` and drop the module, as in `build().forward(x)`. A plain weak
    reference would fail them.
    """

    def __init__(self, module: nn.Module) -> None:
        module.__dict__ = _Attributes(vars(module))
        attributes, own_class = weakref.ref(module.__dict__), type(self)
        inherited: dict[str, Any] = {}

        # This runs as the module dies, before its attributes are released. Normally nothing else
        # holds this object, so all of them go at once. Keeping itself would make it a cycle.
        def inherit(_: object) -> None:
            for name, value in (attributes() or {}).items():
                if not isinstance(getattr(value, "__self__", value), own_class):
                    inherited[name] = value

        self._module = weakref.ref(module, inherit)
        self._class, self._inherited = type(module), inherited

    def get(self) -> nn.Module:
        module = self._module()
        if module is not None:
            return module
        if not self._inherited:
            raise ReferenceError(
                "ditfuse: this forward belongs to an accelerated module that has been deleted; "
                "keep a reference to the module"
            )
        module = object.__new__(self._class)
        module.__dict__ = self._inherited
        return module
