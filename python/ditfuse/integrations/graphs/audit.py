"""Runs a step once under a dispatch mode, to find what a graph would get wrong.

CUDA itself refuses some of these, but a capture that it has refused leaves PyTorch's allocator and
generators in a bad state. The others it would capture, and then replay wrongly.
"""

import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ditfuse._core.torch_private import (
    TorchDispatchMode,
    inner_tensors,
    run_composite,
    schema_of,
    tree_leaves,
)
from ditfuse.integrations.graphs.refusal import NotCapturable

aten = torch.ops.aten

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# With integer indices, these need no values on the host.
_INDEXING = {aten.index, aten.index_put, aten.index_put_}


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in tree_leaves(values):
        if isinstance(value, Tensor):
            parts = inner_tensors(value)
            yield from [value] if parts is None else _tensors(parts)


def _waits_for_device(op: Any, args: Any) -> bool:
    if op.overloadpacket in _INDEXING:
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    return not _READS_VALUES.isdisjoint(op.tags)


def _written(op: Any, args: Any, kwargs: Any) -> Iterator[Tensor]:
    for position, parameter in enumerate(schema_of(op).arguments):
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            yield from _tensors(
                args[position] if position < len(args) else kwargs.get(parameter.name)
            )


def _asserts_on_device(op: Any) -> bool:
    """An index that is out of range fails inside the kernel, and leaves CUDA unusable."""
    return op.overloadpacket is aten._assert_async or any(
        argument.name in ("index", "indices") and "Tensor" in str(argument.type)
        for argument in (schema_of(op).arguments if op.namespace == "aten" else ())
    )


class Findings(NamedTuple):
    read: list[torch.UntypedStorage]
    """The memory that the step reads and did not allocate."""
    asserts_on_device: bool


class _Audit(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = device
        self.made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.read: dict[int, torch.UntypedStorage] = {}  # from before the step
        self.asserts_on_device = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode, composite ops arrive whole, and would hide what they are made of.
        with self:
            results = run_composite(op, args, kwargs)
        if results is not NotImplemented:
            return results
        inputs = list(_tensors((args, kwargs)))
        on_device = [x for x in inputs if x.device == self.device]
        name = op.overloadpacket.__name__
        if on_device and _waits_for_device(op, args):
            raise NotCapturable(f"it waits for a tensor's values, in {name}")
        if any(isinstance(value, torch.Generator) for value in kwargs.values()):
            raise NotCapturable("it draws random numbers")
        if any(id(x.untyped_storage()) not in self.made for x in _written(op, args, kwargs)):
            raise NotCapturable(f"it writes to an input or to a tensor that outlives it, in {name}")
        self.asserts_on_device = self.asserts_on_device or _asserts_on_device(op)
        results = op(*args, **kwargs)
        outputs = list(_tensors(results))
        # `torch.tensor` has already copied its values when the mode sees it.
        is_literal = op.overloadpacket is aten.lift_fresh
        if self._crosses_devices(name, inputs, outputs) or (is_literal and outputs[0].is_cuda):
            raise NotCapturable(
                f"it copies between devices, in {'torch.tensor' if is_literal else name}"
            )
        for storage in () if is_literal else map(Tensor.untyped_storage, inputs):
            if id(storage) not in self.made:
                self.read[id(storage)] = storage
        for storage in map(Tensor.untyped_storage, outputs):
            if id(storage) not in self.read:
                self.made[id(storage)] = storage
        return results

    def _crosses_devices(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        # Outside a copy, a CPU tensor with no axes does not count: arithmetic takes one as a
        # constant, and the attention kernels return their random seed in one.
        is_copy = name in ("_to_copy", "copy_")
        devices = {x.device for x in inputs + outputs if is_copy or x.dim() > 0 or not x.is_cpu}
        return len(devices) > 1 or any(device.type != "cpu" for device in devices - {self.device})


def audit(step: Callable[[], Any], device: torch.device) -> Findings:
    """Raises NotCapturable if a graph would get the step wrong."""
    torch.clear_autocast_cache()
    with _Audit(device) as mode:
        step()
    torch.clear_autocast_cache()
    if mode.made:
        gc.collect()
    if mode.made:
        raise NotCapturable("it keeps a tensor of each step")
    return Findings(list(mode.read.values()), mode.asserts_on_device)
