"""Loads the compiled extension and knows which devices it serves."""

import warnings

import torch

OLDEST_TORCH = (2, 10)

if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
    raise ImportError(
        f"ditfuse needs PyTorch {'.'.join(map(str, OLDEST_TORCH))} or later, "
        f"and found {torch.__version__}"
    )

# After torch, whose libraries it links to, and after the check, which explains a failure better.
from ditfuse import _C as native  # noqa: E402

__all__ = ["kernel_devices", "native", "serves"]

kernel_devices: set[torch.device] = set()
"""The devices on which `serves` has found kernels so far."""

_reported_problems: set[str] = set()


def serves(device: torch.device) -> bool:
    """Whether the ops run on this device. Warns once about a CUDA device on which they do not."""
    if device.type == "meta":
        return True
    if device.type == "cuda" and torch.version.hip is None:
        problem = native.cuda_problem(device.index or 0)
        if problem:
            if problem not in _reported_problems:
                _reported_problems.add(problem)
                warnings.warn(
                    f"ditfuse runs plain PyTorch, which is slower, on {device}: {problem}",
                    RuntimeWarning,
                    stacklevel=2,
                )
            return False
    elif device.type != "cpu":
        return False
    kernel_devices.add(device)
    return True


# torch.compiler.assume_constant_result sets this mark, but importing Dynamo for it takes seconds.
serves._dynamo_marked_constant = True  # type: ignore[attr-defined]
