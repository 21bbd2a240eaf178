"""Loads the compiled extension and knows which devices it has kernels for."""

import warnings

import torch

OLDEST_TORCH = (2, 10)

if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
    raise ImportError(
        f"ditfuse needs PyTorch {'.'.join(map(str, OLDEST_TORCH))} or later, "
        f"and found {torch.__version__}"
    )

# The extension links to PyTorch's libraries, and the check above explains a mismatch better than
# the loader would.
from ditfuse import _C as native  # noqa: E402
from ditfuse._core.torch_private import constant_while_tracing  # noqa: E402

__all__ = ["device_problem", "kernel_devices", "native", "raise_if_out_of_memory"]

kernel_devices: set[torch.device] = set()
"""The devices on which `device_problem` has found kernels so far."""

_reported_problems: set[str] = set()


@constant_while_tracing
def device_problem(device: torch.device) -> str | None:
    """Why no kernel runs on this device, if none does. Warns once where a rebuild would help."""
    if device in kernel_devices or device.type == "meta":
        return None
    problem = _probe(device)
    if problem is None:
        kernel_devices.add(device)
    return problem


def _probe(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        return f"ditfuse has no kernels for {device.type} devices"
    if torch.version.hip is not None:
        return "ditfuse has no kernels for ROCm"
    try:
        problem = native.cuda_problem(device.index or 0)
    except RuntimeError as error:
        raise_if_out_of_memory(error, device)
        raise
    if problem and problem not in _reported_problems:
        _reported_problems.add(problem)
        warnings.warn(
            f"ditfuse runs plain PyTorch, which is slower, on {device}: {problem}",
            RuntimeWarning,
            stacklevel=3,
        )
    return problem or None


def raise_if_out_of_memory(error: RuntimeError, device: torch.device) -> None:
    """The stable ABI cannot raise PyTorch's own type, which callers catch in order to retry."""
    if ": out of memory for " in str(error) and not isinstance(error, torch.OutOfMemoryError):
        raise torch.OutOfMemoryError(f"{error} on {device}") from None
