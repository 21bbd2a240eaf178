"""Makes a million calls, spread over every case and way of calling it, and fails if memory grew.

No other program may be using the GPU, because its allocations would be counted too.
"""

import argparse
import ctypes
import gc
import sys
from functools import partial

import torch

import ditfuse
from support.call import Maker
from support.cases import (
    CASES,
    GRADIENTS,
)
from support.gradients import backward, cotangents_for, native_operands

ALLOWED_BYTES = 1 << 20  # about 1 byte per call, while any leaked allocation takes at least 32


def refused(x):
    try:
        ditfuse.rmsnorm(x, x)
    except RuntimeError:
        return
    raise AssertionError("a weight of two axes was accepted")


def entries(device):
    for case in CASES.values():
        call = case(Maker(device), 3)
        yield call.function
        op, arguments = call.schema_call()
        yield partial(op, *arguments)
        if call.has_out:
            yield partial(call.function, [torch.empty_like(r) for r in call.function()])
        if call.op in GRADIENTS:
            yield partial(backward, call, native_operands(call), cotangents_for(call))
    yield partial(refused, Maker(device)(2, 8))


class Mallinfo2(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    ]


def host_memory():
    """Bytes in use. The resident size also grows when an allocator first touches its free pages."""
    mallinfo2 = ctypes.CDLL("libc.so.6").mallinfo2
    mallinfo2.restype = Mallinfo2
    heap = mallinfo2()
    # Python keeps its small objects, of up to 512 bytes, outside malloc's heap.
    return {"malloc": heap.uordblks + heap.hblkhd, "python": 512 * sys.getallocatedblocks()}


def memory(device):
    gc.collect()
    if device == "cpu":
        return host_memory()
    torch.cuda.synchronize()
    return host_memory() | {
        "tensors": torch.cuda.memory_allocated(),
        "card": -torch.cuda.mem_get_info()[0],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    calls = list(entries(device))

    def run(count):
        for i in range(count):
            calls[i % len(calls)]()

    run(20_000)
    before = memory(device)
    run(1_000_000)
    growth = {name: value - before[name] for name, value in memory(device).items()}
    print(f"1,000,000 calls on {device}; growth in bytes: {growth}")
    return max(growth.values()) > ALLOWED_BYTES


if __name__ == "__main__":
    sys.exit(main())
