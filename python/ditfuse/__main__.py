"""`python -m ditfuse`: reports the build, then checks and times the ops of one Wan block."""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import ditfuse
from ditfuse._core.extension import device_problem, native

WIDTH, HEADS, HIDDEN = 1536, 12, 8960  # Wan 2.1 1.3B
TOKENS = {"cuda": 32760, "cpu": 1560}  # 480p: 81 frames, and one


class Step(NamedTuple):
    label: str
    fused: Callable[[Any], Any]  # takes ditfuse or ditfuse.reference
    eager: Callable[[], Any]  # as the model writes it
    moved: int  # bytes that must be read and written


def block_steps(device: torch.device, tokens: int) -> list[Step]:
    def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    x, update, hidden = (
        random(1, tokens, WIDTH),
        random(1, tokens, WIDTH),
        random(1, tokens, HIDDEN),
    )
    shift, scale, gate = random(1, 3, WIDTH, dtype=torch.float32).chunk(3, 1)
    q, k, weight = x.unflatten(-1, (HEADS, -1)), update.unflatten(-1, (HEADS, -1)), random(WIDTH)
    angles = random(tokens, WIDTH // HEADS // 2, dtype=torch.float32)
    cos, sin = angles.cos(), angles.sin()

    def modulate(h: Tensor) -> Tensor:
        return (F.layer_norm(h.float(), (WIDTH,), eps=1e-6) * (1 + scale) + shift).type_as(h)

    def add() -> Tensor:
        return (x.float() + update * gate).type_as(x)

    def rotate(h: Tensor) -> Tensor:
        h = F.rms_norm(h.flatten(2), (WIDTH,), weight, 1e-6).view_as(h)
        a, b, c, s = h[..., 0::2], h[..., 1::2], cos[:, None], sin[:, None]
        return torch.stack([a * c - b * s, a * s + b * c], -1).flatten(-2).type_as(h)

    return [
        Step(
            "norm, scale, shift",
            lambda ops: ops.fused_norm_scale_shift(x, None, None, scale, shift, "layer", 1e-6),
            lambda: modulate(x),
            2 * x.nbytes,
        ),
        Step(
            "QK-norm, RoPE",
            lambda ops: ops.qk_norm_rope(q, k, weight, weight, cos, sin),
            lambda: (rotate(q), rotate(k)),
            4 * x.nbytes + 2 * cos.nbytes,
        ),
        Step(
            "residual, norm, scale, shift",
            lambda ops: ops.fused_scale_residual_norm_scale_shift(
                x, update, gate, None, None, scale, shift, "layer", 1e-6
            ),
            lambda: modulate(add()),
            4 * x.nbytes,
        ),
        Step(
            "GELU",
            lambda ops: ops.gelu(hidden, approximate="tanh"),
            lambda: F.gelu(hidden, approximate="tanh"),
            2 * hidden.nbytes,
        ),
        Step(
            "gated residual", lambda ops: ops.residual_gate_add(x, update, gate), add, 3 * x.nbytes
        ),
    ]


def microseconds(run: Callable[[], Any], device: torch.device) -> float:
    """The best time. On the CPU, the first ten calls may each fault in fresh pages for a result."""
    calls = 20 if device.type == "cuda" else 1
    samples = []
    for _ in range(15):
        start = time.perf_counter()
        for _ in range(calls):
            run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        samples.append((time.perf_counter() - start) / calls * 1e6)
    return min(samples)


def agrees(step: Step) -> bool:
    """To one bfloat16 step: the kernel and the reference may round a near tie apart."""
    got, expected = step.fused(ditfuse), step.fused(ditfuse.reference)
    pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]
    return all(torch.allclose(a, b, rtol=2**-7, atol=1e-4) for a, b in pairs)


def describe(device: torch.device) -> None:
    cuda = f"CUDA {native.cuda_version} for {native.cuda_architectures}"
    print(f"ditfuse {ditfuse.__version__}: {cuda if native.cuda_version else 'CPU-only build'}")
    print(f"PyTorch {torch.__version__}")
    if device.type == "cuda":
        overlap = "on" if native.overlaps_launches(device.index) else "off"
        print(f"Device: {torch.cuda.get_device_name(device)}, dependent launch {overlap}")
    else:
        print(f"Device: CPU, {torch.get_num_threads()} threads, {native.cpu_instructions}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m ditfuse", description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=sorted({"cpu", default}), default=default)
    parser.add_argument("--tokens", type=int, help=f"default: {TOKENS}")
    arguments = parser.parse_args()
    device = torch.empty(0, device=arguments.device).device
    tokens = TOKENS[device.type] if arguments.tokens is None else arguments.tokens
    if tokens < 1:
        parser.error(f"--tokens must be 1 or more, got {tokens}")

    describe(device)
    if problem := device_problem(device):
        print(f"The kernels do not run on this device: {problem}")
        return 1
    print(f"\nOne Wan 1.3B block, {tokens} x {WIDTH}, bfloat16; best times in microseconds\n")
    print(f"{'':30}{'ditfuse':>9}{'copy':>9}{'eager':>9}{'speed-up':>10}  check")
    right = True
    for step in block_steps(device, tokens):
        agreed = agrees(step)
        right &= agreed
        same_bytes = torch.randn(step.moved // 8, device=device)
        runs = (functools.partial(step.fused, ditfuse), same_bytes.clone, step.eager)
        ours, copy, eager = (microseconds(run, device) for run in runs)
        verdict = "ok" if agreed else "WRONG"
        print(f"{step.label:30}{ours:9.0f}{copy:9.0f}{eager:9.0f}{eager / ours:9.1f}x  {verdict}")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
