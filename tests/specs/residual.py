"""The gated residual, and the broadcast rules for modulation that the norms share with it."""

import math

import torch

from support.call import Call
from support.spec import ELEMENTWISE_WIDTHS, B, D, Exact, OpSpec, magnitude, with_derivative


def gate_add(residual, update, gate, **options):
    return Call("residual_gate_add", residual=residual, update=update, gate=gate, **options)


def _per_token(operand, x, index=None):
    """Rearranges a modulation operand so that it broadcasts against x."""
    if index is not None:
        count = operand.shape[-2]
        picked = torch.full(x.shape, math.nan, dtype=operand.dtype, device=x.device)
        for choice in range(count):
            chosen = (index.long() == choice)[..., None]
            picked = torch.where(chosen, operand[..., choice : choice + 1, :], picked)
        return picked
    if x.dim() == 3 and operand.dim() == 2:
        return operand[:, None]
    if x.dim() == 3 and operand.dim() == 4:
        return operand[:, :, 0].repeat_interleave(x.shape[1] // max(operand.shape[1], 1), 1)
    return operand


def modulation(name, x, arguments, absent=0.0):
    """Returns the value and the terms of a gate, scale or shift, with its table added."""
    rows, table = arguments.get(name), arguments.get(f"{name}_table")
    if not isinstance(rows, torch.Tensor) and table is None:
        return (absent if rows is None else rows), abs(absent if rows is None else rows)
    parts = [] if rows is None else [_per_token(rows.double(), x, arguments.get("index"))]
    parts += [] if table is None else [_per_token(table.double(), x)]
    return sum(parts), sum(magnitude(part) for part in parts)


def _eager(residual, update, gate, gate_table=None, index=None):
    parts = [] if gate is None else [_per_token(gate, residual, index)]
    parts += [] if gate_table is None else [_per_token(gate_table, residual)]
    if parts:
        update = update * (parts[0] + parts[1] if len(parts) == 2 else parts[0])
    return (residual + update).to(residual.dtype)


def _oracle(residual, update, **rest):
    gate, gate_terms = modulation("gate", residual, rest, absent=1.0)
    product = gate_terms * magnitude(update)
    # Like eager PyTorch, the forward rounds the gate and the product to their own dtypes, in which
    # they may be subnormal. The backward stays in float32, hence the derivative of 1.
    floats = [t for t in (update, *rest.values()) if t is not None and t.is_floating_point()]
    coarsest = max(torch.finfo(t.dtype).eps for t in floats) * 2**23
    terms = magnitude(residual) + with_derivative((product + 2**-14) * coarsest, product)
    return [Exact(residual.double() + gate * update.double(), terms, residual.dtype)]


def _draw(d):
    shape = d.shape()
    return gate_add(d.tensor(shape), d.tensor(shape), **d.modulation(shape, ["gate"], False))


OPS = [
    OpSpec(
        "residual_gate_add",
        oracle=_oracle,
        cases={
            "gate_add": lambda make, s: gate_add(make(B, s, D), make(B, s, D), make.fp32(B, 1, D)),
            "gate_add-options": lambda make, s: gate_add(
                make(B, s, D),
                make(B, s, D),
                make(3, D),
                gate_table=make(D),
                index=make.integers(3, B, s),
            ),
        },
        draw=_draw,
        gradients=["update", "gate", "gate_table"],
        same_bits_as=_eager,
    )
]


def transposed_calls(make, width, rows=3):
    """A plain call with a transposed residual, and an indexed one with a transposed update."""
    dense, transposed = make(2, rows, width), make(2, width, rows).mT
    yield gate_add(transposed, dense, make(2, 1, width))
    options = {"gate_table": make.fp32(width), "index": make.integers(rows, 2, rows)}
    yield gate_add(dense, transposed, make(2, rows, width), **options)


def gate_add_calls(make, width, rows=3):
    """A plain call, and one with a table and an index, on rows with gaps between them."""
    a, b = make(2, rows, 2 * width).chunk(2, -1)
    yield gate_add(a, b, make.fp32(2, 1, width))
    index = make.integers(rows, 2, rows)
    yield gate_add(a, b, make(2, rows, width), gate_table=make(width), index=index)


def variant_calls(make):
    for width in ELEMENTWISE_WIDTHS:
        yield from gate_add_calls(make, width)
    yield from transposed_calls(make, 72, rows=35)
