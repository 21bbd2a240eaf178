"""Calls that, between them, launch every compiled kernel."""

import itertools

import torch

from ditfuse import _C
from support.call import DTYPES, Call, Maker
from support.cases import gate_add, gated_norm, plain_norm, rope


def plan_boundaries(plan, widths):
    """The widths on both sides of every change of plan."""
    changes = [(a, b) for a, b in itertools.pairwise(widths) if plan(a) != plan(b)]
    return sorted({widths[0], *itertools.chain(*changes)})


def row_plan(width, dtype, dense=True):
    plan = _C.plan_row(width, dtype.itemsize, packable=dense, dense=dense)
    return plan.lanes, plan.packs, plan.group, plan.elements


def row_tile(width, dtype):
    """How the name of the kernel for contiguous rows ends."""
    lanes, packs, group, elements = row_plan(width, dtype)
    if packs or not group:
        return f"/{packs}x16B" if packs else "/strided"
    return "/dense/stashed" if width > lanes * elements else f"/dense/{group}x{elements}"


def moves_elements(variant):
    return "/dense" in variant or "/strided" in variant


def walk_plan(width, dtype):
    plan = _C.plan_walk(width, dtype.itemsize)
    return plan.lanes, plan.packs


def row_calls(make, width, rows=3):
    """One call of each program of the row engine."""
    x, per_token, per_sample = make(2, rows, width), make(2, rows, width), make.fp32(2, 1, width)
    options = {"scale_table": make.fp32(width), "index": make.integers(rows, 2, rows)}
    yield Call("rmsnorm", input=x, weight=make(width)[:1].expand(width))
    yield plain_norm(x, per_token, per_sample, weight=make(width))
    yield plain_norm(x, per_token, None, "rms", **options)
    yield gated_norm(make(2, rows, width), x, per_sample, per_token, make(1), bias=make(width))
    yield gated_norm(make(2, rows, width), x, per_token, per_token, **options)


def direct_calls(make, width, rows=3):
    """The same for the programs that take parameters of the activations' dtype, or of float32."""
    x, (gate, scale) = make(2, rows, width), make(2, 1, 2 * width).chunk(2, -1)
    yield Call("rmsnorm", input=x, weight=make(width))
    yield plain_norm(x, scale, make(width))
    yield gated_norm(make(2, rows, width), x, gate, scale, make(2, 1, width))
    wide = make.fp32(2, 3, width).chunk(3, 1)
    yield plain_norm(x, *wide[1:], "rms")
    yield gated_norm(make(2, rows, width), x, *wide)


def direct_backward_calls(make, width, rows=3):
    """The backward's direct programs also take any dtype, single numbers, or a weight."""
    yield from direct_calls(make, width, rows)
    x, affine = make(2, rows, width), {"weight": make.fp32(width), "bias": make(width)}
    yield plain_norm(x, make.fp32(2, 1, width), make(1), "rms")
    yield plain_norm(x, **affine)
    yield gated_norm(make(2, rows, width), x, make(2, 1, 1), make.fp32(width), make.fp32(width))
    yield gated_norm(make(2, rows, width), x, make.fp32(width), **affine)


def choosing_calls(make, width, choices, tokens):
    """Each op with an index, which picks from rows that the samples share, own, or both."""
    x, index = make(2, tokens, width), make.integers(choices, 2, tokens)
    shared, own = make(choices, width), make.fp32(2, choices, width)
    yield plain_norm(x, shared, make(1, choices, 1), weight=make(width), index=index)
    options = {"scale_table": make.fp32(width), "index": index[0].long()}
    yield gated_norm(make(2, tokens, width), x, shared, own, make(2, choices, width), **options)
    yield gate_add(make(2, tokens, width), x, own, gate_table=make(width), index=index)
    # The tokens that a sample's rows serve are not consecutive.
    yield gate_add(*make(2, 3, 2, tokens, width), own, index=make.integers(choices, 3, 1, tokens))


def transposed_calls(make, width, rows=3):
    """Each program of the gated residual, with each of its inputs transposed."""
    dense, transposed = make(2, rows, width), make(2, width, rows).mT
    yield gate_add(transposed, dense, make(2, 1, width))
    options = {"gate_table": make.fp32(width), "index": make.integers(rows, 2, rows)}
    yield gate_add(dense, transposed, make(2, rows, width), **options)


def map_calls(make, width, rows=3):
    """One call of each program of the map engine, on rows with gaps between them."""
    a, b = make(2, rows, 2 * width).chunk(2, -1)
    yield gate_add(a, b, make.fp32(2, 1, width))
    index = make.integers(rows, 2, rows)
    yield gate_add(a, b, make(2, rows, width), gate_table=make(width), index=index)
    yield Call("gelu", x=a)
    yield Call("silu_mul", a=a, b=b)


def rope_calls(make, size, heads=5):
    for interleaved, span in itertools.product((True, False), (size, size * heads)):
        q, k = make(2, 3, heads, size), make(2, 3, heads, size)
        tables = make.fp32(3, size), make.fp32(3, size)
        options = {"interleaved": interleaved, "norm_type": "layer", "q_bias": make(span)}
        yield rope(q, k, make(span), make(span), *tables, **options)
        # Tables for each head, and a rotation alone, deal the heads out differently.
        tables = make.fp32(3, heads, size), make.fp32(3, heads, size)
        norm_type = None if span == size else "rms"
        options = {"interleaved": interleaved, "norm_type": norm_type}
        yield rope(q, k, make(span), make(span), *tables, **options)


def requesting_calls(device):
    """Large enough that teams ask L2 for later rows. Every input ends where its memory does."""
    make = Maker(device)
    elements = torch.cuda.get_device_properties(device).L2_cache_size // 4
    for width in (1152, 1535, 8705):
        yield from row_calls(make, width, rows=elements // width // 2)
    yield from direct_calls(make, 1152, rows=elements // 1152 // 2)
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
    yield rope(q, k[: tokens // 2, :5], make(size), make(size))


def every_variant(device):
    for dtype in DTYPES:
        make = Maker(device, dtype)
        per_pack = 16 // dtype.itemsize
        # For each tier, a row within a warp, one across warps, and one that leaves lanes idle.
        for packs in (5, 48, 128, 191, 256, 640, 2048):
            yield from row_calls(make, packs * per_pack)
            yield from direct_backward_calls(make, packs * per_pack)
        # Enough rows that the teams of a backward block add their sums up.
        for packs in (5, 128):
            yield from direct_calls(make, packs * per_pack, rows=1024 // packs + 56)
        # Enough choices that the backward sorts its rows.
        for width in (64, 65):
            yield from choosing_calls(make, width, choices=33, tokens=70)
        for width in (65, 101, 301, 2501, 8195):
            yield from row_calls(make, width)
        for width in (7, 12, 16, 301, 768, 4100, 4104):
            yield from map_calls(make, width)
        yield from transposed_calls(make, 72, rows=35)
        for size in (6, 72, 128):
            yield from rope_calls(make, size)
        for count, dim in ((3, 33), (300, 264)):
            yield Call("timestep_embedding", t=make.fp32(count), dim=dim, out_dtype=dtype)
        yield Call("patch_rows", x=make(2, 3, 31, 45), frames=1, height=2, width=2)
        yield Call("patch_rows", x=make(2, 3, 2, 29, 45), frames=2, height=14, width=14)
    yield from row_calls(Maker(device), 2**16 + 1, rows=1)
    # Gradients with more rows than the scratch, summed over the columns and not.
    for width in (2048, 2047):
        make = Maker(device)
        yield plain_norm(make(2, 1030, width), make(1, 1030, width), make(1, 1030, 1))
    # More strided axes than an operand holds, which sends every element size through the gather.
    for dtype in (torch.int8, torch.int64):
        t = make.integers(100, *[3] * 5, dtype=dtype)[:2, :2, :2, :2, :2]
        yield Call("timestep_embedding", t=t, dim=8)
