"""The calls that the contract suite makes of each op. A new op needs an entry here.

A case is a function of a Maker and a token count. The batch is 2, and no other axis is; the token
count is a multiple of 3 that no other axis equals.
"""

import pytest
import torch

from support.call import Call, Maker

B, D = 2, 64
TOKENS = 39


def plain_norm(x, scale=None, shift=None, norm_type="layer", weight=None, bias=None, **options):
    return Call(
        "fused_norm_scale_shift",
        x=x,
        weight=weight,
        bias=bias,
        scale=scale,
        shift=shift,
        norm_type=norm_type,
        **options,
    )


def gated_norm(
    residual,
    x,
    gate=None,
    scale=None,
    shift=None,
    norm_type="layer",
    weight=None,
    bias=None,
    **options,
):
    return Call(
        "fused_scale_residual_norm_scale_shift",
        residual=residual,
        x=x,
        gate=gate,
        weight=weight,
        bias=bias,
        scale=scale,
        shift=shift,
        norm_type=norm_type,
        **options,
    )


def gate_add(residual, update, gate, **options):
    return Call("residual_gate_add", residual=residual, update=update, gate=gate, **options)


def rope(q, k=None, q_weight=None, k_weight=None, cos=None, sin=None, **options):
    return Call(
        "qk_norm_rope", q=q, k=k, q_weight=q_weight, k_weight=k_weight, cos=cos, sin=sin, **options
    )


def _indexed_with_tables(make, s):
    return gated_norm(
        make(B, s, D),
        make(B, s, D),
        *make(B, 3, 3 * D).chunk(3, -1),
        gate_table=make.fp32(D),
        scale_table=make.fp32(1, 1, D),
        shift_table=make.fp32(B, 1, D),
        index=make.integers(3, B, s),
    )


def _packed_rope(make, s):
    q, k, _ = make(B, s, 3, 5, D).unbind(2)
    return rope(q, k, make(D), make(D), make.fp32(s, D), make.fp32(s, D))


def _odd_rope(make, s):
    return rope(
        make(B, s, 3, 10),
        make(B, s, 1, 10),
        make.fp32(30),
        make(10),
        make(B, s, 1, 3),
        make(B, s, 1, 3),
        norm_type="layer",
        interleaved=False,
        rotary_dim=6,
        q_bias=make(30),
    )


CASES = {
    "rmsnorm": lambda make, s: Call("rmsnorm", input=make(B, s, 1536), weight=make.fp32(1536)),
    "rmsnorm-odd": lambda make, s: Call("rmsnorm", input=make(B, s, 1031), eps=1e-3),
    "norm": lambda make, s: plain_norm(make(B, s, 1024), *make.fp32(B, 1, 2048).chunk(2, -1)),
    "norm-frames": lambda make, s: plain_norm(
        make(B, s, D), make(B, 3, 1, D), make(B, D), weight=make(D), bias=make(D)
    ),
    "norm-transposed": lambda make, s: plain_norm(make(B, D, s).mT, make(B, s, 1), None, "rms"),
    "norm-table": lambda make, s: plain_norm(
        make(B, s, D), *make(B, s, 2 * D).chunk(2, -1), scale_table=make.fp32(D)
    ),
    "residual_norm": lambda make, s: gated_norm(
        make(B, s, D), make(B, s, D), *make.fp32(B, 3, D).chunk(3, 1)
    ),
    "residual_norm-number": lambda make, s: gated_norm(
        make.fp32(B, s, 65), make(B, s, 65), 0.5, weight=make(65), norm_type="rms"
    ),
    "residual_norm-options": _indexed_with_tables,
    "gate_add": lambda make, s: gate_add(make(B, s, D), make(B, s, D), make.fp32(B, 1, D)),
    "gate_add-options": lambda make, s: gate_add(
        make(B, s, D), make(B, s, D), make(3, D), gate_table=make(D), index=make.integers(3, B, s)
    ),
    "timestep": lambda make, s: Call(
        "timestep_embedding", t=make.fp32(B, s) * 300, dim=33, flip_sin_to_cos=True
    ),
    "timestep-integers": lambda make, s: Call(
        "timestep_embedding", t=make.integers(1000, B, s), dim=256, out_dtype=torch.bfloat16
    ),
    "patch_rows": lambda make, s: Call(
        "patch_rows", x=make(B, 3, s, 7, 9), frames=1, height=3, width=4
    ),
    "patch_embed": lambda make, s: Call(
        "patch_embed", x=make(B, 3, s, 7, 9), weight=make(16, 3, 1, 3, 4), bias=make(16)
    ),
    "rope": _packed_rope,
    "rope-odd": _odd_rope,
    "rope-q_alone": lambda make, s: rope(make(B, s, 4, 32), q_weight=make(128)),
    "silu_mul": lambda make, s: Call(
        "silu_mul", **dict(zip("ab", make(B, s, 120).chunk(2, -1), strict=True))
    ),
    "gelu_mul": lambda make, s: Call("gelu_mul", a=make(B, s, 65), b=make.fp32(B, s, 65)),
    "gelu": lambda make, s: Call("gelu", x=make(B, s, D), approximate="tanh"),
}

SAMPLES = {name: case(Maker("cpu"), TOKENS) for name, case in CASES.items()}

each_case = pytest.mark.parametrize("name", CASES)
with_out = pytest.mark.parametrize("name", [n for n, call in SAMPLES.items() if call.has_out])
differentiable = pytest.mark.parametrize(
    "name", [n for n, call in SAMPLES.items() if call.lead.is_floating_point()]
)
with_backward = pytest.mark.parametrize(
    "name", [n for n, call in SAMPLES.items() if hasattr(torch.ops.ditfuse, f"{call.op}_backward")]
)
