"""The sinusoidal timestep embedding."""

import torch

from support.call import DTYPES, Call
from support.spec import MULTIPLE, B, Exact, OpSpec, with_derivative
from support.strategies import WIDTHS


def _oracle(
    t,
    dim,
    flip_sin_to_cos=False,
    downscale_freq_shift=0.0,
    scale=1.0,
    max_period=10000,
    out_dtype=torch.float32,
):
    half = dim // 2
    periods = [max_period ** (i / (half - downscale_freq_shift)) for i in range(half)]
    angles = scale * t.double()[..., None] / torch.tensor(periods, dtype=torch.float64).to(t.device)
    first, second = (torch.cos, torch.sin) if flip_sin_to_cos else (torch.sin, torch.cos)
    zeros = angles.new_zeros(*t.shape, dim % 2)
    size = with_derivative(angles.abs().clamp(max=1) + angles.abs() * 2**-26, angles)
    # A 16-bit cosine is rounded from a float32, which near 1 is itself up to 2^-25 off.
    sizes = (size, size if out_dtype == torch.float32 else size + 2**-25 / (MULTIPLE * 2**-23))
    terms = torch.cat([*(sizes[::-1] if flip_sin_to_cos else sizes), zeros], -1)
    return [Exact(torch.cat([first(angles), second(angles), zeros], -1), terms, out_dtype)]


def _draw(d):
    shape = d.shape()[:-1]
    floats = d.tensor(shape, [*DTYPES, torch.float64])
    return Call(
        "timestep_embedding",
        t=floats if d.pick(True, False) else d.integers(-1000, 100000, shape),
        dim=d.draw(WIDTHS),
        flip_sin_to_cos=d.pick(False, True),
        downscale_freq_shift=d.pick(0.0, 0.5, -1.0),
        scale=d.pick(1.0, 1000.0, 0.01),
        max_period=d.pick(10000, 100.5),
        out_dtype=d.pick(*DTYPES),
    )


OPS = [
    OpSpec(
        "timestep_embedding",
        oracle=_oracle,
        cases={
            "timestep": lambda make, s: Call(
                "timestep_embedding", t=make.fp32(B, s) * 300, dim=33, flip_sin_to_cos=True
            ),
            "timestep-integers": lambda make, s: Call(
                "timestep_embedding", t=make.integers(1000, B, s), dim=256, out_dtype=torch.bfloat16
            ),
        },
        draw=_draw,
    )
]


def variant_calls(make):
    for count, dim in ((3, 33), (300, 264)):
        yield Call("timestep_embedding", t=make.fp32(count), dim=dim, out_dtype=make.dtype)
    # An input with more strided axes than an operand can describe is copied by the gather engine
    # first. These calls launch its kernels for elements of 1 and 8 bytes.
    for dtype in (torch.int8, torch.int64):
        t = make.integers(100, *[3] * 5, dtype=dtype)[:2, :2, :2, :2, :2]
        yield Call("timestep_embedding", t=t, dim=8)
