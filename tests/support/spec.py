"""The types and helpers from which the modules of `specs` describe their ops."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

# The batch size, the usual width and the token count of the cases. Tests recognise the batch and
# token axes by their sizes, so no other axis of a case may have size B or TOKENS.
B, D, TOKENS = 2, 64, 39

# Row widths that together select every kernel of the elementwise engine.
ELEMENTWISE_WIDTHS = (7, 12, 16, 301, 768, 4100, 4104)

# A result may be off by half an ulp plus MULTIPLE * 2^-23 * terms, as docs/numerics.md states.
MULTIPLE = 4


class Exact(NamedTuple):
    """One result of an oracle.

    `terms` is the op's formula with every summand replaced by its magnitude. Rounding errors are
    proportional to it, however much the value itself cancels. Oracles build it with `magnitude`,
    so that differentiating it gives the terms of the gradient's formula in the same way.
    """

    value: torch.Tensor  # in float64
    terms: torch.Tensor
    dtype: torch.dtype  # the one that the op must return


class OpSpec(NamedTuple):
    name: str  # in torch.ops.ditfuse
    # Takes the Python function's arguments and returns a list of Exact. It must not use
    # ditfuse.reference, which is under test too.
    oracle: Callable
    # By name, functions from a Maker and a token count (a multiple of 3) to a Call.
    cases: dict[str, Callable]
    # A function from a Drawer to a random valid Call.
    draw: Callable
    # The operands whose gradients the backward op returns, in order. Empty if there is no such op.
    gradients: Sequence[str] = ()
    # For an op that promises the bits of eager PyTorch, the eager code.
    same_bits_as: Callable | None = None
    # Whether a new result of the call, or its first operand's gradient, has the right strides.
    has_layout: Callable = lambda call, result: result.is_contiguous()
    # How many the forward of one of the cases takes.
    launches: Callable = lambda call: 1


def with_derivative(value, x, derivative=1.0):
    """Returns `value`, which autograd takes to have the given derivative with respect to x."""
    return value.detach() + derivative * (x - x.detach()) if x.requires_grad else value


def magnitude(x):
    """Returns abs(x) in float64. Its derivative is 1, so that no two paths to x can cancel."""
    return with_derivative(x.double().abs(), x.double())
