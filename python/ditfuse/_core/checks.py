"""Argument checks for calls that never reach a kernel: meta tensors, tracing, and the reference.

They refuse what csrc/binding refuses, and the contract tests hold the two together. Comparisons
are written so that they add no needless guards on symbolic sizes.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ditfuse._core.broadcasting import (
    choice_axes,
    fits,
    index_axes,
    is_per_frame,
    is_per_sample,
    modulation_axes,
)
from ditfuse._core.extension import native
from ditfuse._core.torch_private import is_transformed

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(x == y for x, y in zip(a, b, strict=True))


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
    """The checks of one call. `anchor` is the argument whose device the others must share."""

    def __init__(self, op: str, anchor_name: str, anchor: Tensor) -> None:
        self.op = op
        self.anchor_name = anchor_name
        self.anchor = anchor
        if not isinstance(anchor, Tensor):
            self.fail(f"{anchor_name} must be a tensor, got {type(anchor).__name__}")

    def fail(self, message: str) -> NoReturn:
        raise RuntimeError(f"ditfuse.{self.op}: {message}")

    def device(self, name: str, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            self.fail(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.device != self.anchor.device:
            self.fail(
                f"{name} must be on {self.anchor_name}'s device, {self.anchor.device}, "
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

    def modulation(self, call: Mapping[str, Any], *, matrix_per_sample: bool) -> None:
        """Checks the call's gate, scale and shift, their tables and its index."""
        index, indexed = call["index"], []
        for name in (name for name in ("gate", "scale", "shift") if name in call):
            rows, table = call[name], call[f"{name}_table"]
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
        shape, own = list(self.anchor.shape), list(tensor.shape)
        ranks = len(own), len(shape)
        wanted, is_right = "broadcast to", fits(own, modulation_axes(*ranks), shape)
        if is_per_frame(*ranks):
            wanted = "be [B, F, 1, D] with F dividing S, for"
            divides = shape[1] == 0 if own[1] == 0 else shape[1] % own[1] == 0
            is_right = is_right and own[2] == 1 and divides
        elif is_per_sample(*ranks) and own[0] != 1:
            wanted = "be [B, D], one row a sample, for"
            if not matrix_per_sample:
                self.fail(
                    f"{name} of shape {own} is ambiguous beside {self.anchor_name} of shape "
                    f"{shape}: pass [B,1,D] for one row a sample or [1,S,D] for one a token"
                )
        if not is_right:
            self.fail(f"{name} must {wanted} {self.anchor_name}'s shape {shape}, got {own}")

    def _index(self, index: Tensor, indexed: list[tuple[str, Tensor]]) -> None:
        shape = list(self.anchor.shape)
        self.device("index", index)
        if not is_integer(index.dtype):
            self.fail(f"index must hold integers, got {index.dtype}")
        if len(shape) < 2:
            self.fail(f"index needs {self.anchor_name} of shape [..., S, D], got {shape}")
        if not fits(index.shape, index_axes(index.dim(), len(shape)), shape):
            self.fail(f"index must broadcast to the tokens {shape[:-1]}, got {list(index.shape)}")
        if not indexed:
            self.fail("index needs rows to pick from, got only None")
        first_name, first = indexed[0]
        for name, rows in indexed:
            own = list(rows.shape)
            if len(own) < 2 or not fits(own, choice_axes(len(own), len(shape)), shape):
                self.fail(
                    f"{name} must be [..., R, D], the rows that index picks from, "
                    f"for {self.anchor_name} of shape {shape}, got {own}"
                )
            if own[-2] != first.shape[-2]:
                self.fail(
                    f"{name} must offer index as many rows as {first_name}, {first.shape[-2]}, "
                    f"got {own[-2]}"
                )


def result_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)
