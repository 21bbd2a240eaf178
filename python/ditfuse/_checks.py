"""Argument checks for calls that never reach a kernel: meta tensors, tracing, and the reference.

They refuse what csrc/binding refuses, and the contract tests hold the two together. Comparisons
are written so that they add no needless guards on symbolic sizes.
"""

import math
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from ditfuse._extension import native
from ditfuse._recording import is_transformed

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(x == y for x, y in zip(a, b, strict=True))


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(own == 1 or own == full for own, full in pairs)


def _has_memory(tensor: Tensor) -> bool:
    traced = torch.compiler.is_dynamo_compiling() or is_transformed()
    return not traced and type(tensor) is Tensor and not tensor.is_meta


def _layout(tensor: Tensor) -> native.Layout:
    return native.Layout(tensor.data_ptr(), tensor.element_size(), tensor.shape, tensor.stride())


def refuse_inference_out(op: str, name: str, out: Tensor) -> None:
    """As PyTorch does: such a tensor has no version counter that could tell autograd of a write."""
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"ditfuse.{op}: {name} must not be an inference tensor outside inference mode, "
            "got one; pass a clone"
        )


class Checks:
    """The checks of one call. `lead` is the argument whose device the others must share."""

    def __init__(self, op: str, lead_name: str, lead: Tensor) -> None:
        self.op = op
        self.lead_name = lead_name
        self.lead = lead
        if not isinstance(lead, Tensor):
            self.fail(f"{lead_name} must be a tensor, got {type(lead).__name__}")

    def fail(self, message: str) -> NoReturn:
        raise RuntimeError(f"ditfuse.{self.op}: {message}")

    def device(self, name: str, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            self.fail(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.device != self.lead.device:
            self.fail(
                f"{name} must be on {self.lead_name}'s device, {self.lead.device}, "
                f"got {tensor.device}"
            )

    def floats(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            if tensor is not None:
                self.device(name, tensor)
                if tensor.dtype not in FLOATS:
                    self.fail(f"{name} must be float16, bfloat16 or float32, got {tensor.dtype}")

    def shape(self, name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
        if tensor is not None and not same_shape(tensor.shape, shape):
            self.fail(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")

    def eps(self, eps: float) -> None:
        if not 0 <= eps < math.inf:
            self.fail(f"eps must be finite and not negative, got {eps}")

    def out(self, name: str, out: Tensor, like: Tensor, other_outs: Sequence[Tensor]) -> None:
        self.device(name, out)
        if out.dtype != like.dtype:
            self.fail(f"{name} must be {like.dtype}, got {out.dtype}")
        self.shape(name, out, like.shape)
        if not _has_memory(out):
            return
        refuse_inference_out(self.op, name, out)
        if native.may_overlap_itself(_layout(out)):
            self.fail(
                f"{name} must have one place in memory for each element, got strides that overlap"
            )
        if any(native.may_overlap(_layout(out), _layout(other)) for other in other_outs):
            self.fail(f"{name} must not overlap the other result, got an overlap")

    def modulation(
        self,
        index: Tensor | None,
        *,
        matrix_per_sample: bool,
        **pairs: tuple[Tensor | None, Tensor | None],
    ) -> None:
        """Checks each (rows, table) pair against the lead activation and the index."""
        indexed = []
        for name, (rows, table) in pairs.items():
            self.floats(**{name: rows, f"{name}_table": table})
            if table is not None:
                self._broadcast(f"{name}_table", table, matrix_per_sample)
            if rows is not None and index is not None:
                indexed.append((name, rows))
            elif rows is not None:
                self._broadcast(name, rows, matrix_per_sample)
        if index is not None:
            self._index(index, indexed)

    def _broadcast(self, name: str, tensor: Tensor, matrix_per_sample: bool) -> None:
        shape, own = list(self.lead.shape), list(tensor.shape)
        wanted = "broadcast to"
        if len(shape) == 3 and len(own) == 4:
            wanted = "be [B, F, 1, D] with F dividing S, for"
            divides = shape[1] == 0 if own[1] == 0 else shape[1] % own[1] == 0
            fits = own[2] == 1 and divides and broadcasts([own[0], 1, own[3]], shape)
        elif len(shape) == 3 and len(own) == 2 and own[0] != 1:
            if not matrix_per_sample:
                self.fail(
                    f"{name} of shape {own} is ambiguous beside {self.lead_name} of shape {shape}: "
                    "pass [B,1,D] for one row a sample or [1,S,D] for one a token"
                )
            wanted = "be [B, D], one row a sample, for"
            fits = broadcasts([own[0], 1, own[1]], shape)
        else:
            fits = broadcasts(own, shape)
        if not fits:
            self.fail(f"{name} must {wanted} {self.lead_name}'s shape {shape}, got {own}")

    def _index(self, index: Tensor, indexed: list[tuple[str, Tensor]]) -> None:
        shape = list(self.lead.shape)
        self.device("index", index)
        if not is_integer(index.dtype):
            self.fail(f"index must hold integers, got {index.dtype}")
        if len(shape) < 2:
            self.fail(f"index needs {self.lead_name} of shape [..., S, D], got {shape}")
        if not broadcasts(index.shape, shape[:-1]):
            self.fail(f"index must broadcast to the tokens {shape[:-1]}, got {list(index.shape)}")
        if not indexed:
            self.fail("index needs rows to pick from, got only None")
        first_name, first = indexed[0]
        for name, rows in indexed:
            own = list(rows.shape)
            if len(own) < 2 or not broadcasts([*own[:-2], 1, own[-1]], shape):
                self.fail(
                    f"{name} must be [..., R, D], the rows that index picks from, "
                    f"for {self.lead_name} of shape {shape}, got {own}"
                )
            if own[-2] != first.shape[-2]:
                self.fail(
                    f"{name} must offer index as many rows as {first_name}, {first.shape[-2]}, "
                    f"got {own[-2]}"
                )


def result_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)
