"""Calls that together launch every compiled kernel, and helpers for reading launch plans."""

import itertools

import torch

from ditfuse import _C
from specs.activation import activation_calls
from specs.norm import row_calls, specialized_calls
from specs.residual import gate_add_calls
from specs.rope import rope
from support.call import DTYPES, Call, Maker
from support.cases import FAMILIES

# The CPU has no launch plans. Its tiles are 512 columns long, or 6144 for the norms.
CPU_WIDTHS = [1, 511, 512, 513, 1024, 1025, 6143, 6144, 6145, 12289]


def every_variant(device):
    for family, dtype in itertools.product(FAMILIES, DTYPES):
        yield from family.variant_calls(Maker(device, dtype))


def elementwise_calls(make, width, rows=3):
    yield from gate_add_calls(make, width, rows)
    yield from activation_calls(make, width, rows)


def prefetching_calls(device):
    """Calls so large that the kernels prefetch later rows into L2.

    Each input ends where its allocation does, so a sanitizer sees any prefetch past the last row.
    """
    make = Maker(device)
    elements = torch.cuda.get_device_properties(device).L2_cache_size // 4
    for width in (1152, 1535, 8705):
        yield from row_calls(make, width, rows=elements // width // 2)
    yield from specialized_calls(make, 1152, rows=elements // 1152 // 2)
    for width, seam in ((1536, 0), (8960, 0), (12288, 3072), (1535, 0)):
        rows = elements // width
        prefix = make(rows, seam) if seam else None
        yield Call("fp8_gelu", x=make(rows, width), prefix=prefix)
    heads, size = 12, 72
    tokens = elements // (heads * size)
    turns = torch.view_as_complex(make.fp32(tokens, size // 2, 2))
    for tables in (
        (turns.real, turns.imag),
        (make(tokens, size), make(tokens, size)),
        (make.fp32(tokens, heads, size // 2), make.fp32(tokens, heads, size // 2)),
        (None, None),
    ):
        q, k = make(tokens, heads, size), make(tokens, heads, size)
        yield rope(q, k, make(heads * size), make(heads * size), *tables)
        yield rope(q, k, None, None, *tables, norm_type=None, interleaved=False)
    # Samples that share their tables take turns.
    samples = (x[-(tokens // 3 * 3) :].unflatten(0, (3, -1)) for x in (q, k))
    tables = make.fp32(2, 1, tokens // 3, heads, size)
    yield rope(*samples, make(heads * size), make(heads * size), *tables)
    yield rope(q, k[: tokens // 2, :5], make(size), make(size))


def plan_boundaries(plan, widths):
    """The widths on both sides of every change of plan."""
    changes = [(a, b) for a, b in itertools.pairwise(widths) if plan(a) != plan(b)]
    return sorted({widths[0], *itertools.chain(*changes)})


def row_plan(width, dtype, dense=True):
    plan = _C.plan_row(width, dtype.itemsize, packable=dense, dense=dense)
    return plan.threads_per_row, plan.vectors_per_thread, plan.group_size, plan.elements_per_thread


def row_tile(width, dtype):
    """The suffix of the name of the kernel variant that handles contiguous rows of this width."""
    threads, vectors, group, elements = row_plan(width, dtype)
    if vectors or not group:
        return f"/{vectors}x16B" if vectors else "/strided"
    return "/dense/shared_memory" if width > threads * elements else f"/dense/{group}x{elements}"


def moves_elements(variant):
    """Whether a kernel variant loads single elements instead of vectors."""
    return "/dense" in variant or "/strided" in variant


def backward_plan(width, dtype):
    plan = _C.plan_backward(width, dtype.itemsize)
    return plan.threads_per_row, plan.vectors_per_thread
