"""A stand-in for CUDA graphs on the CPU, with their hazards.

Like a real graph, it runs no Python at a replay, reads the memory that it saw at the capture, and
writes its results to the same place every time.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ditfuse._core import torch_private


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        # An alias keeps the address, whatever is assigned to the tensor's `data` later.
        call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, results))
        self.calls.append((op, *call))
        return results

    def replay(self):
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, results in self.calls:
                new = op(*args, **kwargs)
                for old, value in zip(tree_leaves(results), tree_leaves(new), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != value.data_ptr():
                        old.copy_(value)


class CpuRecorder:
    replaying = staticmethod(contextlib.nullcontext)
    serves = staticmethod(lambda device: device.type == "cpu")
    is_capturing = staticmethod(lambda: False)
    stream = staticmethod(lambda: None)
    random_state = staticmethod(torch.get_rng_state)

    def __init__(self, device):
        self.device = device

    def capture(self, step):
        # The ops cannot see a CUDA capture, so they must not see this one.
        hidden = mock.patch.object(torch_private, "_len_torch_dispatch_stack", lambda: 0)
        with hidden, _Tape() as tape:
            result = step()
        return tape.replay, result
