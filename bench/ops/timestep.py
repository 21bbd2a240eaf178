"""The timestep embedding."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from bench.case import Call, Case


def sglang_timestep(t: Tensor, dim: int) -> Call:
    from sglang.kernels.ops.diffusion.modulate.timestep_embedding_jit import timestep_embedding

    return lambda: timestep_embedding(t, dim, True)


def _eager_timestep(t: Tensor, dim: int) -> Tensor:
    frequencies = torch.exp(-math.log(10000) * torch.arange(dim // 2, device=t.device) / (dim // 2))
    angles = t[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1)


def _timestep(rows: int, dim: int) -> Case:
    return Case(
        "timestep",
        "",
        rows,
        dim,
        lambda count: (torch.rand(count) * 1000, dim),
        lambda ops, t, dim: ops.timestep_embedding(t, dim, True),
        _eager_timestep,
        {"sglang": sglang_timestep},
        writes_only=True,
    )


def cases() -> Iterator[Case]:
    yield _timestep(16384, 8192)
    yield _timestep(27280, 256)
    yield _timestep(1, 256)
