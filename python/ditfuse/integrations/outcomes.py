"""What a module's last call did, for `explain`. A string is a reason for running stock."""

import threading
from collections import Counter
from dataclasses import dataclass

from torch import nn
from torch.compiler import is_dynamo_compiling

from ditfuse._core.torch_private import constant_while_tracing
from ditfuse.integrations.slots import MARK

FUSED = object()
"""A hand-written forward launched a kernel of ours."""
IN_PRODUCT = object()
"""The call's whole work went into one of PyTorch's matrix products."""


@dataclass(frozen=True)
class Traced:
    """A rewritten graph ran. The fields are those of `Rewritten`."""

    kernels: Counter[str]
    epilogues: int
    absorbed: set[type]

    def __str__(self) -> str:
        counts = self.kernels + Counter({"GELU in a product": self.epilogues})
        return "rewritten: " + ", ".join(f"{count} × {kind}" for kind, count in counts.items())


def note_outcome(module: nn.Module, outcome: object) -> None:
    """Leaves word of this call for `explain`. Dynamo would replay that write, or refuse it."""
    if not is_dynamo_compiling():
        mark, forward = module.__dict__[MARK], module.__dict__.get("forward")
        mark.outcome = outcome
        # Our own forward is bound to the mark, and keeping it there would be a cycle.
        mark.reached_through = None if getattr(forward, "__self__", None) is mark else forward


class _CaptureState(threading.local):
    is_on = False


capture_state = _CaptureState()


@constant_while_tracing
def is_capturing() -> bool:
    """Whether Dynamo is tracing for the rewriter, which wants every layer's stock code."""
    return capture_state.is_on
