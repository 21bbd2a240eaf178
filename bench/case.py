"""What a benchmark row is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

Inputs = tuple[Any, ...]
Call = Callable[[], Any]
Peer = Callable[..., Call]
"""Takes a case's inputs, converts them as the peer needs, and returns the call to time.

A peer imports its library when it is called, and is reported as unavailable if that fails.
"""

EPS = 1e-6
# Labels for a backward with every gradient, and for one with frozen parameters.
BACKWARD, FROZEN = "backward", "backward, frozen"


@dataclass(frozen=True)
class Training:
    """Makes a case time the gradients of its result."""

    label: str
    # The positions of the inputs that get a gradient. Any that is not a float tensor is skipped.
    trained: tuple[int, ...]
    # The positions of the inputs that the backward need not read, and the floor does not count.
    unread: tuple[int, ...] = ()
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

    def prepare(self, peer: Peer, *inputs: Any) -> Call:
        """Returns a call of the peer's backward. Every peer gets the same incoming gradients."""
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
    inputs: Callable[[int], Inputs]  # takes a row count, and uses the default device
    fused: Callable[..., Any]  # takes ditfuse or ditfuse.reference, then the inputs
    eager: Callable[..., Any]  # as models write it
    peers: Mapping[str, Peer] = field(default_factory=dict)
    # For an op that models write in two ways: `eager` goes through float32, and this does not.
    eager_bf16: Callable[..., Any] | None = None
    writes_only: bool = False  # if so, its floor is a fill instead of a copy
    reads_twice: bool = False  # if so, its floor counts the first input twice
    headline: bool = False  # whether it is one of the main cases, which --headline times
    training: Training | None = None
    # The largest error allowed a peer, relative to the norm of the reference's result. Peers round
    # to bfloat16 between steps.
    peer_tolerance: float = 2e-2

    @property
    def name(self) -> str:
        name = f"{self.op} {self.rows}x{self.width} {self.form}".strip()
        return f"{name}: {self.training.label}" if self.training else name

    @property
    def eager_forms(self) -> dict[str, Callable[..., Any]]:
        if self.eager_bf16 is None:
            return {"eager": self.eager}
        return {"eager_fp32": self.eager, "eager_bf16": self.eager_bf16}

    def trained(self, training: Training, peers: Mapping[str, Peer] | None = None) -> "Case":
        """The case that times this one's backward. `peers` are those that can differentiate."""
        return replace(self, training=training, peers=peers or {})

    def prepare(self, peer: Peer, inputs: Inputs) -> Call:
        return self.training.prepare(peer, *inputs) if self.training else peer(*inputs)


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def tensors(values: Any) -> list[Tensor]:
    if isinstance(values, (tuple, list)):
        return [tensor for value in values for tensor in tensors(value)]
    return [values] if isinstance(values, Tensor) else []
