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

__all__ = ["device_problem", "kernel_devices", "native", "raise_if_out_of_memory"]

kernel_devices: set[torch.device] = set()
"""The devices on which `device_problem` has found kernels so far."""

_reported_problems: set[str] = set()


def device_problem(device: torch.device) -> str | None:
    """Why no kernel runs on this device, if none does. Warns once where a rebuild would help."""
    if device in kernel_devices or device.type == "meta":
        return None
    problem = _probe(device)
    if problem is None:
        kernel_devices.add(device)
    return problem


# torch.compiler.assume_constant_result sets this mark, but importing Dynamo for it takes seconds.
device_problem._dynamo_marked_constant = True  # type: ignore[attr-defined]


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
