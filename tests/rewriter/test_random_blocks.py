"""Blocks drawn from the pieces and their near misses compute what they did."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from support import spellings as s
from support.call import Maker
from support.rewriting import verify_rewritten

HEAD = 8


def pieces(fusable, near_misses):
    return st.sampled_from(list(fusable)) | st.sampled_from(list(near_misses))


HALF_BLOCK = st.tuples(
    pieces(s.NORMS, s.NEAR_NORMS),
    pieces(s.MODULATIONS, s.NEAR_MODULATIONS),
    pieces(s.RESIDUALS, s.NEAR_RESIDUALS),
)


def lookup(names):
    tables = (
        s.NORMS | s.NEAR_NORMS,
        s.MODULATIONS | s.NEAR_MODULATIONS,
        s.RESIDUALS | s.NEAR_RESIDUALS,
    )
    return [table[name] for table, name in zip(tables, names, strict=True)]


# Each example costs a capture, so there are fewer than in the ops' property tests.
@settings(max_examples=settings.default.max_examples * 2 // 5)
@given(
    halves=st.tuples(HALF_BLOCK, HALF_BLOCK),
    rotation=pieces(s.ROTATIONS, s.NEAR_ROTATIONS),
    activation=pieces(s.ACTIVATIONS, s.NEAR_ACTIVATIONS),
    # Equal sizes make a wrong axis broadcast without an error.
    sizes=st.sampled_from([(1, 24, 3), (2, 9, 4), (8, 8, 8), (16, 16, 2)]),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.bfloat16]),
    transposed=st.booleans(),
)
def test_a_random_block(device, halves, rotation, activation, sizes, dtype, transposed):
    (norm1, modulate1, add1), (norm2, modulate2, add2) = map(lookup, halves)
    rotate = (s.ROTATIONS | s.NEAR_ROTATIONS)[rotation]
    activate = (s.ACTIVATIONS | s.NEAR_ACTIVATIONS)[activation]
    batch, tokens, heads = sizes

    def block(x, m, w, matrices, cos, sin):
        h = modulate1(norm1(x, w), m[0], m[1])
        q, k, v = (F.linear(h, matrices[i]).unflatten(-1, (heads, HEAD)) for i in range(3))
        q, k = (rotate(F.rms_norm(t, (HEAD,), w[:HEAD], 1e-6), cos, sin) for t in (q, k))
        attended = F.scaled_dot_product_attention(
            *(t.transpose(1, 2) for t in (q, k, v)), scale=0.1
        )
        x = add1(x, F.linear(attended.transpose(1, 2).flatten(2), matrices[3]), m[2])
        h = modulate2(norm2(x, w), m[3], m[4])
        return add2(x, activate(F.linear(h, matrices[4])) * F.linear(h, matrices[5]), m[5])

    torch.manual_seed(0)
    make, width = Maker(device, dtype), heads * HEAD
    x = make(batch, width, tokens).mT if transposed else make(batch, tokens, width)
    angles = 3 * make.fp32(tokens, 1, HEAD // 2)
    weights = 1 + make(width) / 4, make(6, width, width) / width**0.5
    ran = verify_rewritten(
        block, x, make(6, batch, 1, width) / 2, *weights, angles.cos(), angles.sin()
    )
    assert ran["qk_norm_rope"]
    known_norms = sum(half[0] in s.NORMS for half in halves)
    assert ran["norm"] + ran["rmsnorm"] + ran["residual_norm"] >= known_norms
