"""The `<name>_backward` ops, and the autograd layer that calls them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ditfuse._core.autograd import ReferenceGradient, as_tuple
from ditfuse._core.checks import Checks
from ditfuse._core.extension import raise_if_out_of_memory
from ditfuse._core.operator import Operator
from ditfuse._core.spec import Arguments, Gradient, Spec
from ditfuse._core.torch_private import below_autograd, is_recording, is_transformed


class BackwardOperator(Operator[Any]):
    """Takes each result's gradient, the bit mask `wanted`, then the forward op's arguments."""

    def __init__(self, forward: Operator[Any], gradient: Gradient) -> None:
        super().__init__(
            Spec(
                name=f"{forward.name}_backward",
                fake=self._check,
                reference=self._differentiate_reference,
                sharding=forward.spec.sharding,
            )
        )
        self.forward = forward
        self.gradient = gradient
        self.operands = gradient.operands

    def split(self, call: Arguments) -> tuple[list[Any], int, dict[str, Any]]:
        """The incoming gradients, the mask, and the forward op's arguments."""
        incoming = [call[name] for name in self.names[: self.forward.result_count]]
        return incoming, call["wanted"], {name: call[name] for name in self.forward.names}

    def selected(self, mask: int, named: Arguments) -> list[str]:
        """The operands whose results hold a gradient."""
        ignored = self.gradient.ignored(named)
        return [
            name
            for bit, name in enumerate(self.operands)
            if mask >> bit & 1 and named[name] is not None and name not in ignored
        ]

    def _results(self, found: Mapping[str, Tensor], named: Arguments) -> Any:
        anchor = next(iter(named.values()))
        results = tuple(
            found[name] if name in found else anchor.new_empty(0) for name in self.operands
        )
        return results if len(results) > 1 else results[0]

    def _check(self, **call: Any) -> Any:
        gradients, mask, named = self.split(call)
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
        selected = self.selected(mask, named)
        return self._results({n: self.gradient.empty(n, named[n]) for n in selected}, named)

    def _differentiate_reference(self, **call: Any) -> Any:
        gradients, mask, named = self.split(call)

        def product(varied: dict[str, Tensor]) -> Tensor:
            results = as_tuple(self.forward.reference(*(named | varied).values()))
            pairs = zip(results, gradients, strict=True)
            zero = results[0].new_zeros((), dtype=torch.float32)
            return sum(((r.float() * g).sum() for r, g in pairs if g is not None), zero)

        varied = {name: named[name] for name in self.selected(mask, named)}
        return self._results(torch.func.grad(product)(varied) if varied else {}, named)

    def record(self, *arguments: Any) -> Any:
        """The forward op's autograd layer."""
        named = self.forward.named(arguments)
        wanted = {name for name, a in named.items() if isinstance(a, Tensor) and a.requires_grad}
        if not wanted <= {*self.operands, self.gradient.identity}:
            return self.forward.differentiate_reference(*arguments)
        unread = self.gradient.unread(named, wanted)
        kept = [_stand_in(a) if name in unread else a for name, a in named.items()]
        return _KernelGradient.apply(self, kept, *arguments)  # type: ignore[no-untyped-call]

    def gradients(
        self, arguments: Sequence[Any], needed: Sequence[bool], incoming: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """For each of the forward op's arguments; None where no incoming gradient reaches it."""
        named, needs = self.forward.named(arguments), self.forward.named(needed)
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
        found: dict[str | None, Tensor | None] = {self.gradient.identity: incoming[0]}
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
    """Is saved in place of a tensor whose shape and dtype are needed, but not its values."""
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
