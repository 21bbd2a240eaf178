"""What a benchmark row is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Inputs = tuple[Any, ...]
Peer = Callable[..., Callable[[], Any]]
"""Takes a case's inputs, converts them as the peer needs, and returns the call to time."""


@dataclass(frozen=True)
class Training:
    """Makes a case time the gradients of its result."""

    label: str
    trained: tuple[
        int, ...
    ]  # positions among the inputs; those that hold no floats are passed over
    unread: tuple[int, ...] = ()  # inputs that backward need not read
    with_forward: bool = False

    def leaves(self, inputs: Inputs) -> list[Tensor]:
        chosen = tensors([x for i, x in enumerate(inputs) if i in self.trained])
        return [x.requires_grad_() for x in chosen if x.is_floating_point()]

    def moved_bytes(self, inputs: Inputs, results: Any) -> int:
        read = [x for i, x in enumerate(inputs) if i not in self.unread]
        forward = tensors(inputs) + tensors(results) if self.with_forward else []
        return sum(
            t.nbytes for t in tensors(read) + tensors(results) + self.leaves(inputs) + forward
        )

    def prepare(self, peer: Peer, *inputs: Any) -> Callable[[], Any]:
        """A Peer that differentiates. Every peer gets the same incoming gradients."""
        leaves = self.leaves(inputs)
        forward = torch.enable_grad()(peer(*inputs))
        results = tensors(forward())
        torch.manual_seed(0)
        incoming = [
            torch.randn(r.shape, dtype=torch.bfloat16, device=r.device).to(r) for r in results
        ]
        if self.with_forward:
            return lambda: torch.autograd.grad(forward(), leaves, incoming)
        return lambda: torch.autograd.grad(results, leaves, incoming, retain_graph=True)


@dataclass(frozen=True)
class Case:
    op: str
    form: str
    rows: int
    width: int
    inputs: Callable[[int], Inputs]  # for a number of rows, on the default device
    fused: Callable[..., Any]  # takes ditfuse or ditfuse.reference, then the inputs
    eager: Callable[..., Any]  # as models write it
    peers: Mapping[str, Peer] = field(default_factory=dict)
    writes_only: bool = False
    tiny_rows: int = 2  # for the host time
    training: Training | None = None

    @property
    def name(self) -> str:
        name = f"{self.op} {self.rows}x{self.width} {self.form}".strip()
        return f"{name}: {self.training.label}" if self.training else name

    def prepare(self, peer: Peer, inputs: Inputs) -> Callable[[], Any]:
        return self.training.prepare(peer, *inputs) if self.training else peer(*inputs)


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def tensors(values: Any) -> list[Tensor]:
    values = values if isinstance(values, (tuple, list)) else (values,)
    return [value for value in values if isinstance(value, Tensor)]
