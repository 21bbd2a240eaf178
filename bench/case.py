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

    @property
    def name(self) -> str:
        return f"{self.op} {self.rows}x{self.width} {self.form}".strip()


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def tensors(values: Any) -> list[Tensor]:
    values = values if isinstance(values, (tuple, list)) else (values,)
    return [value for value in values if isinstance(value, Tensor)]
