"""Prints the table of docs/numerics.md: each op's error against float64, beside eager PyTorch's."""

import math

import torch
import torch.nn.functional as F

from specs.norm import (
    gated_norm,
    plain_norm,
)
from specs.residual import gate_add
from specs.rope import rope
from support.call import Call, Maker
from support.oracle import exact, excess

S, D = 1024, 3072


def comparisons(make):
    """For each row: a note, the call, and the result of the eager code that models use."""
    x, u, weight = make(1, S, D), make(1, S, D), make(D)
    gate, scale, shift = make(1, 3, D).chunk(3, 1)
    q, head_weight, angles = x.view(1, S, -1, 128), make(128), make.fp32(S, 64)
    cos, sin, t = angles.cos(), angles.sin(), make.fp32(S).abs() * 300
    video, kernel = make(1, 16, 4, 32, 32), make(D, 16, 1, 2, 2) / 8

    def both_forms(call, h):
        """The two eager forms that bench/ops/norm.py times."""
        forms = {", eager through float32": h.float(), ", eager in the input's dtype": h}
        for label, wide in forms.items():
            yield label, call, (F.layer_norm(wide, [D]) * (1 + scale) + shift).type_as(h)

    a, b = F.rms_norm(q, [128], head_weight, 1e-6).float().unflatten(-1, (-1, 2)).unbind(-1)
    c, s = cos[:, None], sin[:, None]
    rotated = torch.stack([a * c - b * s, b * c + a * s], -1).flatten(-2).to(x.dtype)
    phases = t[:, None] * torch.exp(-math.log(1e4) * torch.arange(128, device=t.device) / 128)
    embedded = torch.cat([phases.sin(), phases.cos()], -1).to(x.dtype)
    convolved = F.conv3d(video, kernel, stride=(1, 2, 2)).flatten(2).mT
    return [
        ("", Call("rmsnorm", input=x, weight=weight), F.rms_norm(x, [D], weight, 1e-6)),
        *both_forms(plain_norm(x, scale, shift), x),
        *both_forms(gated_norm(x, u, gate, scale, shift), x + gate * u),
        ("", gate_add(x, u, gate), x + u * gate),
        ("", rope(q, None, head_weight, None, cos, sin), rotated),
        ("", Call("silu_mul", a=x, b=u), F.silu(x) * u),
        ("", Call("gelu_mul", a=x, b=u), F.gelu(x) * u),
        ("", Call("gelu", x=x), F.gelu(x)),
        (", tanh", Call("gelu", x=x, approximate="tanh"), F.gelu(x, approximate="tanh")),
        ("", Call("timestep_embedding", t=t, dim=256, out_dtype=x.dtype), embedded),
        ("", Call("patch_embed", x=video, weight=kernel), convolved),
    ]


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", torch.__version__)
    print("| Op | bf16 | bf16, eager | fp32 | fp32, eager | Largest multiple |")
    print("|---" * 6 + "|")
    by_dtype = [comparisons(Maker(device, dtype)) for dtype in (torch.bfloat16, torch.float32)]
    for row in zip(*by_dtype, strict=True):
        cells, worst = [], 0.0
        for _, call, eager in row:
            ours, want = call.function()[0], exact(call)[0]
            cells += [
                f"{torch.dist(r.double(), want.value) / want.value.norm():.1e}"
                for r in (ours, eager)
            ]
            worst = max(worst, float(excess(ours, want).max()))
        own_rounding = call.op not in ("residual_gate_add", "patch_embed")
        multiple = f"{worst:.1f}" if own_rounding else "as PyTorch"
        print(f"| `{call.op}`{row[0][0]} | {' | '.join(cells)} | {multiple} |")


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
