"""Gives a native op what every op has: a fake, gradients, a fallback, and a short eager path."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from ditfuse._core.autograd import (
    ReferenceGradient,
    as_tuple,
    needs_gradient,
    refuse_gradient,
    require_no_gradient,
)
from ditfuse._core.checks import Checks, refuse_inference_out
from ditfuse._core.extension import device_problem, kernel_devices, raise_if_out_of_memory
from ditfuse._core.spec import Results, Spec
from ditfuse._core.torch_private import (
    FunctionalTensorMode,
    any_requires_grad,
    below_autograd,
    below_version_counting,
    dispatcher_entry,
    is_recording,
    is_transformed,
    schema_of,
)

LIBRARY = torch.library.Library("ditfuse", "FRAGMENT")

OPERATORS: list["Operator[Any]"] = []


def _overload(name: str) -> Any:
    return getattr(torch.ops.ditfuse, name).default


class _Entry(ABC, Generic[Results]):
    """One schema, which the extension registers twice: as `name`, and as `_name` without autograd.

    A subclass says how to run it without a kernel: `fake` checks the arguments and allocates the
    results, `reference` computes them, and `autograd` is the layer above the kernel.
    """

    def __init__(self, name: str, takes_float64: bool) -> None:
        self.public: Callable[..., Results] = _overload(name)
        self._private = dispatcher_entry(_overload(f"_{name}"))
        schema = schema_of(self.public).arguments
        self.names = tuple(a.name for a in schema)
        self._defaults = tuple(a.default_value for a in schema)
        self._written = tuple(i for i, a in enumerate(schema) if a.alias_info is not None)
        self._takes_float64 = takes_float64
        self._function_name = name.removesuffix("_out")
        for registered in (name, f"_{name}"):
            torch.library.register_fake(
                f"ditfuse::{registered}", self._with_defaults(self.fake), lib=LIBRARY
            )
        LIBRARY.impl(name, self._with_defaults(self.autograd), "Autograd")

    @abstractmethod
    def fake(self, *arguments: Any) -> Any: ...

    @abstractmethod
    def reference(self, *arguments: Any) -> Results: ...

    @abstractmethod
    def autograd(self, *arguments: Any) -> Any: ...

    def with_defaults(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher drops trailing arguments that equal their defaults."""
        return arguments + self._defaults[len(arguments) :]

    def _with_defaults(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: function(*self.with_defaults(arguments))

    def call(self, *arguments: Any) -> Results:
        """Takes the schema's arguments in order. Defaults left off the end save host time."""
        try:
            # The common case skips the Python autograd layer, which costs more than the launch.
            if (
                not is_recording()
                and getattr(arguments[0], "device", None) in kernel_devices
                and not (is_grad_enabled() and any_requires_grad(*arguments))
            ):
                if self._written:
                    return self._write(self._private, arguments)  # type: ignore[no-any-return]
                return self._private(*arguments)  # type: ignore[no-any-return]
            if self._has_kernel(arguments):
                return self.public(*arguments)
        except RuntimeError as error:
            if self._has_kernel(arguments):
                if not is_dynamo_compiling():
                    raise_if_out_of_memory(error, arguments[0].device)
                raise
        return self.reference(*self.with_defaults(arguments))

    def _write(self, op: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Calls an `_out` op, and does the bookkeeping that PyTorch does for its own."""
        outs = []
        for i in self._written:
            if isinstance(arguments[i], Tensor):
                refuse_inference_out(self._function_name, self.names[i], arguments[i])
                outs.append(arguments[i])
        op(*arguments)
        increment_version(outs)

    def _has_kernel(self, arguments: Sequence[Any]) -> bool:
        if not isinstance(arguments[0], Tensor) or device_problem(arguments[0].device):
            return False
        if not is_dynamo_compiling() and is_transformed():
            return False
        for argument in arguments:
            if argument is torch.float64:
                return False
            is_float64 = isinstance(argument, Tensor) and argument.dtype == torch.float64
            if is_float64 and not self._takes_float64:
                return False
        return True


class Operator(_Entry[Results]):
    """An op that returns new tensors."""

    out: "OutOperator"

    def __init__(self, spec: Spec[Results]) -> None:
        self.spec = spec
        self.name = spec.name
        self.result_count = len(schema_of(_overload(spec.name)).returns)
        # `define` replaces this if the op has backward kernels.
        self.differentiate: Callable[..., Any] = self.differentiate_reference
        super().__init__(spec.name, spec.takes_float64)
        OPERATORS.append(self)

    def named(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, arguments, strict=True))

    def fake(self, *arguments: Any) -> Any:
        return self.spec.fake(**self.named(arguments))

    def definition(self, *arguments: Any) -> Any:
        """The reference, for arguments that have been checked."""
        return self.spec.reference(**self.named(arguments))

    def reference(self, *arguments: Any) -> Any:
        self.fake(*arguments)
        self._refuse_training(arguments)
        return self.definition(*arguments)

    def autograd(self, *arguments: Any) -> Any:
        if is_transformed():
            return self.reference(*arguments)
        if needs_gradient(arguments):
            self._refuse_training(arguments)
            return self.differentiate(*arguments)
        return below_autograd(self.public, arguments)

    def _refuse_training(self, arguments: Sequence[Any]) -> None:
        if self.spec.inference_only:
            require_no_gradient(self.name.replace("fp8_", "fp8."), self.named(arguments))

    def differentiate_reference(self, *arguments: Any) -> Any:
        return ReferenceGradient.apply(self.public, self.definition, *arguments)  # type: ignore[no-untyped-call]


class OutOperator(_Entry[None]):
    """The `_out` form of an Operator: the same arguments, with the results' tensors among them."""

    def __init__(self, functional: Operator[Any]) -> None:
        name = f"{functional.name}_out"
        self._functional = functional
        super().__init__(name, takes_float64=False)
        LIBRARY.impl(name, self._with_defaults(self._count_version), "ADInplaceOrView")
        # PyTorch's own handling of lazily negated or conjugated views needs the op to return `out`.
        for registered, key in itertools.product((name, f"_{name}"), ("Negative", "Conjugate")):
            LIBRARY.impl(registered, self._with_defaults(self._write_through_copies), key)
        torch.library.register_torch_dispatch(
            f"ditfuse::{name}", FunctionalTensorMode, self._functionalize, lib=LIBRARY
        )

    def _pair_with_outs(
        self, compute: Callable[..., Any], arguments: Sequence[Any]
    ) -> list[tuple[Tensor, Tensor]]:
        results = as_tuple(compute(*(a for i, a in enumerate(arguments) if i not in self._written)))
        checks = Checks(self._functional.name, self.names[0], arguments[0])
        pairs: list[tuple[Tensor, Tensor]] = []
        for i, result in zip(self._written, results, strict=True):
            name, out = self.names[i], arguments[i]
            if out is not None:
                checks.out(name, out, result, [other for other, _ in pairs])
                pairs.append((out, result))
            elif result.dim() != 1 or result.shape[0] != 0:  # An absent result has the shape [0].
                checks.fail(f"{name} must be a tensor, got None")
        return pairs

    def _copy_into_outs(self, compute: Callable[..., Any], arguments: Sequence[Any]) -> None:
        for out, result in self._pair_with_outs(compute, arguments):
            out.copy_(result)

    def _functionalize(
        self, mode: FunctionalTensorMode, op: Any, types: Any, arguments: Any, keywords: Any
    ) -> None:
        # PyTorch's own rewriting of a mutating custom op silently writes to the wrong place when
        # `out` is a view at a symbolic offset, or a slice of an input that has an offset.
        with mode:
            self._write_through_copies(*self.with_defaults(arguments))

    def fake(self, *arguments: Any) -> None:
        self._pair_with_outs(self._functional.fake, arguments)

    def reference(self, *arguments: Any) -> None:
        if needs_gradient(arguments):
            raise refuse_gradient(self._functional.name)
        self._copy_into_outs(self._functional.reference, arguments)

    def autograd(self, *arguments: Any) -> None:
        if is_transformed():
            return self.reference(*arguments)
        if needs_gradient(arguments):
            raise refuse_gradient(self._functional.name)
        below_autograd(self.public, arguments)

    def _count_version(self, *arguments: Any) -> None:
        with below_version_counting():
            self._write(self.public, arguments)

    def _write_through_copies(self, *arguments: Any) -> None:
        self._copy_into_outs(self._functional.public, arguments)
