"""Turns a Spec into an op's registrations and the entry points that the public functions call."""

import torch

from ditfuse._core.backward import BackwardOperator
from ditfuse._core.operator import Operator, OutOperator
from ditfuse._core.spec import Results, Spec


def define(spec: Spec[Results]) -> Operator[Results]:
    """The functional op. Its `out` is set if the extension has that form."""
    operator = Operator(spec)
    if hasattr(torch.ops.ditfuse, f"{spec.name}_out"):
        operator.out = OutOperator(operator)
    if spec.gradient is not None:
        operator.differentiate = BackwardOperator(operator, spec.gradient).record
    return operator
