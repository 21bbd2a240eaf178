"""QK-norm with rotary embedding: an absent k, and each way of assigning heads to threads."""

import pytest
import torch

from specs.rope import rope, rope_calls
from support.call import Maker, assert_same_bits, launches
from support.cases import each_dtype
from support.gradients import verify_gradients
from support.oracle import verify


@pytest.mark.parametrize("meta", [False, True])
def test_a_gradient_for_an_absent_k_is_refused(device, meta):
    q = Maker("meta" if meta else device)(3, 2, 8)
    with pytest.raises(RuntimeError, match="qk_norm_rope_backward: grad_k needs k, got None"):
        torch.ops.ditfuse.qk_norm_rope_backward(q, q, 1, q, *[None] * 5)


def test_a_sample_keeps_its_bits_beside_others_that_share_its_tables(make):
    (q, k), weight = make.fp32(2, 3, 50, 32, 64), make.fp32(2048)
    tables = make.fp32(2, 1, 50, 32, 64)
    together = rope(q, k, weight, weight, *tables)
    verify(together)
    alone = rope(q[1:2], k[1:2], weight, weight, *tables)
    assert_same_bits(alone.function(), [result[1:2] for result in together.function()])


def test_the_stand_in_for_an_absent_k_may_be_differentiated(make):
    q = make.fp32(3, 2, 8).requires_grad_()
    result, empty = torch.ops.ditfuse.qk_norm_rope(q, *[None] * 5)
    (expected,) = torch.autograd.grad(result.sum(), q, retain_graph=True)
    assert_same_bits(torch.autograd.grad(result.sum() + empty.sum(), q), expected)


@each_dtype
def test_both_sides_of_every_rope_plan(device, dtype, share):
    make = Maker(device, dtype)
    sizes = (2, 4, 6, 8, 16, 24, 32, 40, 64, 66, 72, 128, 130, 136, 256, 258, 264, 514, 1026)
    # One block holds 256 heads of 128 16-bit values. Float32 halves that, and so does the backward.
    head_counts = (1, 3, 4, 5, 8, 9, 17, 64, 65, 128, 129, 256, 257)
    if device == "cpu":
        sizes, head_counts = (2, 6, 72, 514, 1026), (1, 9)
    shapes = [*((size, 5) for size in sizes), *((128, heads) for heads in head_counts)]
    for size, heads in share(shapes):
        for call in rope_calls(make, size, heads):
            verify(call)
            verify_gradients(call)


@pytest.mark.parametrize("heads", [4, 12, 24, 40])
@pytest.mark.parametrize("across_heads", [False, True])
def test_rotary_thread_groups_that_share_a_block(make, heads, across_heads):
    q, span = make(1, 250, heads, 128), 128 * (heads if across_heads else 1)
    tables = make.fp32(250, 128), make.fp32(250, 128)
    call = rope(q, None, make(span), None, *tables, norm_type="layer", q_bias=make(span))
    verify_gradients(call)
    verify_gradients(call, names=["q"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("heads", "size"), [(3, 16), (8, 64), (12, 128), (5, 256)])
def test_the_specialized_backward_takes_every_form_of_shared_table(device, dtype, heads, size):
    make, tokens = Maker(device, dtype), 37
    q, k, _ = make(2, tokens, 3, heads, size).unbind(2)
    turns = torch.view_as_complex(make.fp32(tokens, size // 2, 2))
    weights = make(heads * size), make.fp32(heads * size)
    for call in (
        rope(q, k, *weights, *make(2, tokens, size)),
        rope(q, k, *weights, *make.fp32(2, 2, tokens, 1, size // 2)),
        rope(q, k, *weights, turns.real, turns.imag),
        rope(q, k, *weights, *make.fp32(2, tokens, size // 2), rotary_dim=size // 2),
        rope(q, k, *weights, norm_type="layer", k_bias=make(heads * size)),
    ):
        for names in (None, ["q"], ["k_weight"]):
            with launches() as ran:
                verify_gradients(call, names=names)
            specialized = any("rope_backward/specialized" in name for name in ran)
            assert specialized == (device == "cuda"), (ran, call)


@pytest.mark.parametrize("size", [24, 40, 48, 56, 72, 80, 88])
@pytest.mark.parametrize("norm_type", ["rms", "layer"])
def test_heads_that_share_a_warp_keep_their_sums_apart(make, size, norm_type):
    q, k = make(2, 7, 17, size), make(2, 7, 3, size)
    call = rope(q, k, make(size), make(size), *make.fp32(2, 7, size), norm_type=norm_type)
    with launches() as ran:
        expected = verify(call)
    unpadded = any(name.endswith("/unpadded") for name in ran)
    assert unpadded == (make.device == "cuda" and size not in (56, 88)), ran
    q[1, 3, 8, -1] = expected[0][1, 3, 8] = torch.nan
    assert_same_bits(call.function(), expected)
