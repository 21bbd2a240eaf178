"""The `<name>_backward` ops, and the autograd layer that calls them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ditfuse._autograd import ReferenceGradient, as_tuple, below_autograd
from ditfuse._checks import Checks, result_like
from ditfuse._extension import raise_if_out_of_memory
from ditfuse._operator import Operator
from ditfuse._recording import is_recording, is_transformed

Arguments = Mapping[str, Any]

# The forward results that depend on an operand.
FIRST: tuple[int, ...] = (0,)
SECOND: tuple[int, ...] = (1,)
BOTH = FIRST + SECOND


class BackwardOperator(Operator[Any]):
    """Takes each result's gradient, the bit mask `wanted`, then the forward op's arguments.

    `operands` names the arguments that it has a result for, in order, each with the forward results
    that depend on it. `ignored` gives those that a call does not use at all. `unread`, given the
    call and the names wanted, gives those whose values are not needed, and which are then not
    saved. The gradient of `identity` is that of the one result.
    """

    def __init__(
        self,
        forward: Operator[Any],
        operands: Mapping[str, tuple[int, ...]],
        *,
        ignored: Callable[[Arguments], Collection[str]] = lambda arguments: (),
        unread: Callable[[Arguments, set[str]], Collection[str]] = lambda arguments, wanted: (),
        identity: str | None = None,
    ) -> None:
        super().__init__(f"{forward.name}_backward", self._check, self._differentiate_reference)
        self.forward = forward
        self.operands = operands
        self._ignored, self._unread, self._identity = ignored, unread, identity
        self._mask_position = self.names.index("wanted")
        forward.differentiate = self._record

    def split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], int, dict[str, Any]]:
        """The incoming gradients, the mask, and the forward op's arguments by name."""
        at = self._mask_position
        return arguments[:at], arguments[at], self._named(arguments[at + 1 :])

    def selected(self, mask: int, named: Arguments) -> list[str]:
        """The operands whose results hold a gradient."""
        ignored = self._ignored(named)
        return [
            name
            for bit, name in enumerate(self.operands)
            if mask >> bit & 1 and named[name] is not None and name not in ignored
        ]

    def _named(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.forward.names, arguments, strict=True))

    def _results(self, found: Mapping[str, Tensor], named: Arguments) -> Any:
        lead = next(iter(named.values()))
        results = tuple(
            found[name] if name in found else lead.new_empty(0) for name in self.operands
        )
        return results if len(results) > 1 else results[0]

    def _check(self, *arguments: Any) -> Any:
        gradients, mask, named = self.split(arguments)
        results = as_tuple(self.forward.fake(*named.values()))
        checks = Checks(self.name, *next(iter(named.items())))
        for name, gradient, result in zip(self.names, gradients, results, strict=False):
            operand = name.removeprefix("grad_")
            if gradient is not None and operand in named and named[operand] is None:
                checks.fail(f"{name} needs {operand}, got None")
            checks.floats(**{name: gradient})
            checks.shape(name, gradient, result.shape)
        most = 2 ** len(self.operands) - 1
        if not 0 <= mask <= most:
            checks.fail(f"wanted must have one bit for each result, from 0 to {most}, got {mask}")
        return self._results({n: result_like(named[n]) for n in self.selected(mask, named)}, named)

    def _differentiate_reference(self, *arguments: Any) -> Any:
        gradients, mask, named = self.split(arguments)

        def product(varied: dict[str, Tensor]) -> Tensor:
            results = as_tuple(self.forward.reference(*(named | varied).values()))
            pairs = zip(results, gradients, strict=True)
            zero = results[0].new_zeros((), dtype=torch.float32)
            return sum(((r.float() * g).sum() for r, g in pairs if g is not None), zero)

        varied = {name: named[name] for name in self.selected(mask, named)}
        return self._results(torch.func.grad(product)(varied) if varied else {}, named)

    def _record(self, *arguments: Any) -> Any:
        """The forward op's autograd layer."""
        named = self._named(arguments)
        wanted = {name for name, a in named.items() if isinstance(a, Tensor) and a.requires_grad}
        if not wanted <= {*self.operands, self._identity}:
            return self.forward.differentiate_reference(*arguments)
        unread = self._unread(named, wanted)
        kept = [_stand_in(a) if name in unread else a for name, a in named.items()]
        return _KernelGradient.apply(self, kept, *arguments)  # type: ignore[no-untyped-call]

    def gradients(
        self, arguments: Sequence[Any], needed: Sequence[bool], incoming: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """For each of the forward op's arguments; None where no incoming gradient reaches it."""
        named, needs = self._named(arguments), self._named(needed)
        # The empty tensor that stands for an absent operand's result passes no gradient on.
        incoming = [
            None if named.get(name.removeprefix("grad_"), name) is None else gradient
            for name, gradient in zip(self.names, incoming, strict=False)
        ]
        mask = sum(
            1 << bit
            for bit, (name, results) in enumerate(self.operands.items())
            if needs[name] and any(incoming[result] is not None for result in results)
        )
        found: dict[str | None, Tensor | None] = {self._identity: incoming[0]}
        selected = self.selected(mask, named)
        if selected:
            op = self.public if is_recording() else self._private
            try:
                results = as_tuple(op(*incoming, mask, *arguments))
            except RuntimeError as error:
                raise_if_out_of_memory(error, arguments[0].device)
                raise
            found |= {n: r for n, r in zip(self.operands, results, strict=True) if n in selected}
        return [found.get(name) if needs[name] else None for name in named]


def _stand_in(tensor: Tensor | None) -> Tensor | None:
    """Has the tensor's shape and dtype, and one element of memory."""
    if tensor is None:
        return None
    element = tensor.new_empty([1] * tensor.dim())
    return element.expand(tensor.shape).detach().requires_grad_(tensor.requires_grad)


class _KernelGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: BackwardOperator, kept: list[Any], *arguments: Any) -> Any:
        ctx.operator = backward
        ReferenceGradient.remember(ctx, backward.forward.definition, kept)
        return below_autograd(backward.forward.public, arguments)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        # A gradient that is itself to be differentiated, or batched, needs plain PyTorch.
        if torch.is_grad_enabled() or is_transformed():
            return ReferenceGradient.backward(ctx, *incoming)
        arguments = ReferenceGradient.recall(ctx)
        return (None, None, *ctx.operator.gradients(arguments, ctx.needs_input_grad[2:], incoming))
