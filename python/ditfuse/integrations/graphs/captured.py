"""One captured step, with the buffers through which its inputs and results pass."""

import weakref
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import is_not
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ditfuse._core.torch_private import tree_leaves, tree_map
from ditfuse.integrations.graphs.audit import Findings, audit
from ditfuse.integrations.graphs.keys import CONSTANTS
from ditfuse.integrations.graphs.recorder import Recorder
from ditfuse.integrations.graphs.refusal import NotCapturable

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Step = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def _memory(x: Tensor) -> Tensor:
    """From x's first element to its last. `copy_` refuses a destination that is broadcast."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((last + 1 if x.numel() else 0,), (1,))


def _copy(x: Tensor) -> Tensor:
    """It keeps the strides, on which the choice of kernels may depend."""
    return _memory(x).clone().as_strided(x.shape, x.stride())


def _with_copies(arguments: Arguments, tensors: Sequence[Tensor]) -> tuple[Arguments, list[Tensor]]:
    copies = {id(x): _copy(x) for x in tensors}
    return tree_map(lambda leaf: copies.get(id(leaf), leaf), arguments), list(copies.values())


def _is_same(a: Any, b: Any) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return type(a) is type(b) and a == b
    return (a.shape, a.dtype) == (b.shape, b.dtype) and bool(((a == b) | (a != a) & (b != b)).all())


def _extents(storages: list[UntypedStorage]) -> list[int]:
    return [*map(UntypedStorage.data_ptr, storages), *map(UntypedStorage.nbytes, storages)]


def _audit(
    recorder: Recorder, step: Step, arguments: Arguments, tensors: Sequence[Tensor]
) -> Findings:
    """The inputs are left out of the memory that the step reads."""
    # A step may cache what it derives from an input object. The audit therefore gets copies of its
    # own, or the capture would hit that cache and leave the derivation out of the graph.
    trial, inputs = _with_copies(arguments, tensors)
    findings = audit(lambda: step(*trial), recorder.device)
    own = {x.untyped_storage().data_ptr() for x in inputs}
    return findings._replace(read=[s for s in findings.read if s.data_ptr() not in own])


class CapturedStep:
    def __init__(
        self,
        recorder: Recorder,
        step: Step,
        arguments: Arguments,
        tensors: Sequence[Tensor],
        expected: Any,
        watched: set[int],
    ) -> None:
        """`expected` is the step's result without a graph. `watched` is `Snapshot.storages`."""
        for leaf in tree_leaves(expected):
            if not (isinstance(leaf, CONSTANTS) or type(leaf) is Tensor):
                raise NotCapturable(f"it returns a {type(leaf).__name__}, which cannot be copied")
        self._recorder = recorder
        read, self._asserts_on_device = _audit(recorder, step, arguments, tensors)
        # A cache outside the model could free a table that the graph reads, so those are kept.
        self._tables = [storage for storage in read if storage.data_ptr() not in watched]
        self._read, self._extents = list(map(weakref.ref, read)), _extents(read)
        static, inputs = _with_copies(arguments, tensors)
        self._inputs = [_memory(x) for x in inputs]
        try:
            self._run, self._result = recorder.capture(lambda: step(*static))
        finally:
            # Autocast's copies of the weights now lie in the graph's memory, and hold no values.
            torch.clear_autocast_cache()
        got, wanted = tree_leaves(self.replay(tensors)), tree_leaves(expected)
        if len(got) != len(wanted) or not all(map(_is_same, got, wanted)):
            raise NotCapturable("its graph did not give the same bits as a call without one")

    def is_harmless(self) -> bool:
        """Whether a replay could do no worse than give a stale result, if the model had changed.

        It writes only to its own memory, so it is enough that what it reads is still allocated.
        """
        storages: list[Any] = list(map(weakref.ref.__call__, self._read))
        if self._asserts_on_device or not all(map(is_not, storages, repeat(None))):
            return False
        return _extents(storages) == self._extents

    def replay(self, tensors: Sequence[Tensor]) -> Any:
        """The results are copies, because the next replay of any graph may overwrite them."""
        with self._recorder.replaying():
            for buffer, x in zip(self._inputs, tensors, strict=True):
                buffer.copy_(_memory(x))
            self._run()
            return tree_map(lambda x: _copy(x) if isinstance(x, Tensor) else x, self._result)
