"""What the autograd layers share, and gradients that come from differentiating the reference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ditfuse._core.torch_private import below_autograd


def needs_gradient(arguments: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(argument, Tensor) and argument.requires_grad for argument in arguments
    )


def refuse_gradient(op: str) -> RuntimeError:
    return RuntimeError(
        f"ditfuse.{op}: out= does not support automatic differentiation, "
        "but one of the arguments requires grad"
    )


def require_no_gradient(op: str, arguments: Mapping[str, Any]) -> None:
    for name, argument in arguments.items():
        if needs_gradient((argument,)):
            raise RuntimeError(
                f"ditfuse.{op}: {name} must not need a gradient, got requires_grad=True; this op "
                "is for inference, so call it under torch.no_grad()"
            )


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


class ReferenceGradient(torch.autograd.Function):
    """Runs the kernel forward and saves only the inputs; backward runs the reference again."""

    @staticmethod
    def remember(ctx: Any, reference: Callable[..., Any], arguments: Sequence[Any]) -> None:
        ctx.set_materialize_grads(False)
        ctx.reference = reference
        ctx.others = [None if isinstance(a, Tensor) else a for a in arguments]
        ctx.save_for_backward(*(a if isinstance(a, Tensor) else None for a in arguments))

    @staticmethod
    def recall(ctx: Any) -> list[Any]:
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        return [other if saved is None else saved for saved, other in pairs]

    @staticmethod
    def forward(
        ctx: Any, op: Callable[..., Any], reference: Callable[..., Any], *arguments: Any
    ) -> Any:
        ReferenceGradient.remember(ctx, reference, arguments)
        return below_autograd(op, arguments)

    @staticmethod
    def backward(ctx: Any, *result_gradients: Any) -> tuple[Tensor | None, ...]:
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        arguments = ReferenceGradient.recall(ctx)
        differentiable_again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views are new graph nodes, so a tensor passed twice gets each partial gradient once.
            for i in wanted:
                arguments[i] = arguments[i].view_as(arguments[i])
            results = as_tuple(ctx.reference(*arguments))
        used = [
            i
            for i, result in enumerate(results)
            if result.requires_grad and result_gradients[i] is not None
        ]
        gradients: dict[int, Tensor | None] = {}
        if used:
            found = torch.autograd.grad(
                [results[i] for i in used],
                [arguments[i] for i in wanted],
                [result_gradients[i] for i in used],
                create_graph=differentiable_again,
                allow_unused=True,
            )
            gradients = dict(zip(wanted, found, strict=True))
        return (None, None, *(gradients.get(i) for i in range(len(arguments))))
