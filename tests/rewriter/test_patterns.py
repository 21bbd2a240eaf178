"""Each spelling becomes one kernel, and each look-alike keeps its meaning."""

import pytest
import torch
import torch.nn.functional as F

import ditfuse
from support import spellings
from support.call import Maker
from support.rewriting import operators_run, rewritten, verify_rewritten

B, S, H, HEAD = 2, 11, 3, 16
D = H * HEAD
MODULATE = spellings.MODULATIONS["usual"]


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def make(request, device):
    return Maker(device, request.param)


def each(table):
    return pytest.mark.parametrize("piece", table.values(), ids=list(table))


def norm(x):
    return F.layer_norm(x, x.shape[-1:])


def tables(make, *shape):
    angles = 3 * make.fp32(*shape)
    return angles.cos(), angles.sin()


@each(spellings.NORMS)
def test_a_norm_takes_its_modulation_and_the_residual_before_it(make, piece):
    def block(x, update, w, gate, scale, shift):
        x = x + gate * update
        return x, MODULATE(piece(x.float(), w.float()).to(x.dtype), scale, shift)

    ran = verify_rewritten(block, *make(2, B, S, D), make(D), *make(3, B, 1, D))
    assert ran == {"residual_norm": 1}


@each(spellings.NEAR_NORMS)
def test_a_look_alike_is_no_norm(make, piece):
    assert not verify_rewritten(lambda x, w: piece(x, w), make(B, S, D) + 1, make(D))


@each(spellings.MODULATIONS)
def test_a_modulation_goes_into_its_norm(make, piece):
    ran = verify_rewritten(lambda x, *m: piece(norm(x), *m), make(B, S, D), *make(2, B, 1, D))
    assert ran == {"norm": 1}


@each(spellings.NEAR_MODULATIONS)
def test_another_modulation_keeps_its_meaning(make, piece):
    ran = verify_rewritten(lambda x, *m: piece(norm(x), *m), make(B, S, D), *make(2, B, 1, D))
    assert ran["norm"] == 1


def test_a_matrix_is_one_row_a_token_even_when_there_are_as_many_samples(make):
    def block(x, m):
        return MODULATE(norm(x + m * x.flip(0)), m, m), x + m * x.flip(1)

    ran = verify_rewritten(block, make(S, S, D), make(S, D))
    assert ran == {"residual_norm": 1, "gated_residual": 1}


def test_a_small_factor_loses_no_precision(make):
    verify_rewritten(lambda x, m: norm(x) * m, make(B, S, D), 1e-6 * make(B, 1, D))


def test_a_deliberate_rounding_stays(device):
    make = Maker(device, torch.float32)
    x, m = make(B, S, D), make(B, 1, D)

    def block(x, m):
        return MODULATE(norm(x).bfloat16().to(x.dtype), m, m)

    got = torch.compile(block, backend="ditfuse")(x, m)
    assert (got - block(x, m)).abs().median() < 1e-6


def test_a_table_for_every_token_is_added_in_the_kernel(make):
    def block(x, update, rows, table):
        shift, scale, gate = (table[None, None] + rows.float()).unbind(2)
        y = MODULATE(norm(x.float()), scale, shift).to(x.dtype)
        return y, (x.float() + update * gate).to(x.dtype)

    inputs = *make(2, B, S, D), make(B, S, 3, D), make.fp32(3, D)
    assert verify_rewritten(block, *inputs) == {"norm": 1, "gated_residual": 1}
    assert "aten::add" not in operators_run(block, *inputs)


@each(spellings.RESIDUALS)
@pytest.mark.parametrize("batch", [1, B])
def test_a_residual_is_one_kernel(make, piece, batch):
    ran = verify_rewritten(lambda *xs: piece(*xs), *make(2, batch, S, D), make(batch, 1, D))
    assert ran.total() == 1


@each(spellings.NEAR_RESIDUALS)
def test_a_look_alike_is_no_residual(make, piece):
    assert not verify_rewritten(lambda *xs: piece(*xs), *make(2, B, S, D), make(B, 1, D))


def write_to_the_input(x, m):
    wide = x.float()
    normed = norm(wide)
    x.mul_(3)
    return MODULATE(normed, m, m)


def write_to_the_scale(x, m):
    factor = 1 + m
    m.add_(1)
    return norm(x) * factor


def write_through_a_view(x, m):
    normed = norm(x)
    normed[:, :2].zero_()
    return MODULATE(normed, m, m)


def write_to_the_sum(x, m):
    total = x + m * x
    normed = norm(total)
    total[..., 0] = 7
    return MODULATE(normed, m, m), total


def write_to_a_copy(x, m):
    total = x.transpose(1, 2).contiguous().transpose(1, 2) + m * x
    copy = total.contiguous()
    copy[:, 0].add_(1)
    return total, copy


def write_through_a_dropout(x, m):
    normed = norm(x)
    F.dropout(x, training=False).add_(m)
    return MODULATE(normed, m, m)


def write_after_a_dropout(x, m):
    update = F.dropout(MODULATE(norm(x), m, m), training=False)
    update += x
    return update


def write_after_a_snapshot(x, m):
    old = m.clone()
    m.mul_(3)
    return x + old * x.sin(), norm(x) * (1 + old) + old


def write_to_a_snapshot(x, m):
    gate = m.clone()
    gate[..., :5] = 0
    return x + gate * x.sin()


def write_to_a_joined_tensor(x, m):
    joined = torch.cat([x, m], 1)
    joined[:, 0].zero_()
    return norm(joined)


@pytest.mark.parametrize(
    "block",
    [
        write_to_the_input,
        write_to_the_scale,
        write_through_a_view,
        write_to_the_sum,
        write_to_a_copy,
        write_through_a_dropout,
        write_after_a_dropout,
        write_after_a_snapshot,
        write_to_a_snapshot,
        write_to_a_joined_tensor,
    ],
)
def test_memory_that_is_written_later_is_read_in_time(make, block):
    verify_rewritten(block, make(B, S, D), make(B, 1, D))


def test_a_later_view_survives_our_strides(make):
    def block(x, m):
        tokens = x.transpose(1, 2)
        return (tokens + m * tokens).transpose(1, 2).view(B, -1)

    assert verify_rewritten(block, make(B, D, S), make(B, 1, D))["gated_residual"] == 1


@pytest.mark.parametrize("head_major", [False, True])
@each(spellings.ROTATIONS)
def test_q_and_k_are_normalised_and_rotated_in_one_launch(make, piece, head_major):
    def block(q, k, w, cos, sin):
        q, k = (x.unflatten(-1, (H, HEAD)) for x in (q, k))
        q, k = (x.transpose(1, 2) if head_major else x for x in (q, k))
        return [piece(F.rms_norm(x, (HEAD,), w, 1e-6), cos, sin) for x in (q, k)]

    shape = (S, HEAD // 2) if head_major else (S, 1, HEAD // 2)
    ran = verify_rewritten(block, *make(2, B, S, D), make(HEAD), *tables(make, *shape))
    assert ran == {"qk_norm_rope": 1}


@each(spellings.NEAR_ROTATIONS)
def test_a_look_alike_of_a_rotation_keeps_its_meaning(make, piece):
    verify_rewritten(lambda *xs: piece(*xs), make(B, S, H, HEAD), *tables(make, S, 1, HEAD // 2))


def test_a_whole_token_is_normalised_and_rotated_as_heads(make):
    def block(x, w, cos, sin):
        return spellings.ROTATIONS["stacked"](F.rms_norm(x, (384,), w, 1e-6), cos, sin)

    ran = verify_rewritten(block, make(B, S, 384), make(384), *tables(make, B, S, 192))
    assert ran == {"qk_norm_rope": 1}


def test_two_streams_are_written_straight_into_their_joint_heads(make):
    def block(text, image, w, cos, sin):
        parts = [F.rms_norm(x, (HEAD,), w, 1e-6) for x in (text, image)]
        return spellings.ROTATIONS["complex"](torch.cat(parts, 1), cos, sin)

    inputs = make(B, 5, H, HEAD), make(B, S, H, HEAD), make(HEAD)
    inputs += tables(make, S + 5, 1, HEAD // 2)
    assert verify_rewritten(block, *inputs) == {"qk_norm_rope": 2}
    assert "aten::cat" not in operators_run(block, *inputs)


@each(spellings.ACTIVATIONS)
def test_a_gated_activation_is_one_kernel(make, piece):
    ran = verify_rewritten(lambda a, b: b * piece(a), *make(2, B, S, D))
    assert ran == {"gated_activation": 1}


@each(spellings.NEAR_ACTIVATIONS)
def test_another_activation_is_left_alone(make, piece):
    assert not verify_rewritten(lambda a, b: b * piece(a), *make(2, B, S, D))


def test_gelu_goes_into_its_product_where_cublas_can_do_it(make):
    def block(x, w, b):
        return spellings.ACTIVATIONS["tanh_written_out"](F.linear(x, w, b))

    ran = verify_rewritten(block, make(B, S, D), make(64, D) / 8, make(64))
    has_epilogue = make.device == "cuda" and make.dtype == torch.bfloat16
    assert ran == ({} if has_epilogue else {"activation": 1})


def test_no_cat_is_left_around_a_joint_attention(make):
    def block(text, image, w, out_w):
        text, image = norm(text), norm(image)
        v = torch.cat([F.linear(x, w).unflatten(-1, (H, HEAD)) for x in (text, image)], 1).flatten(
            2
        )
        both = torch.cat([v, F.gelu(v)], -1)
        return F.linear(both, out_w), F.linear(v[:, 5:], w)

    inputs = make(B, 5, D), make(B, S, D), make(D, D) / 8, make(D, 2 * D) / 8
    verify_rewritten(block, *inputs)
    assert not {"aten::cat", "aten::clone"} & operators_run(block, *inputs)


@pytest.mark.parametrize("repeats", [False, True])
def test_a_mask_of_tokens_by_tokens_is_built_eight_at_a_time(make, repeats):
    def block(x, w, kept):
        keys = kept[:, None, None, :]
        keys = keys.repeat(1, 1, S, 1) if repeats else keys
        q = F.rms_norm(x, (HEAD,), w, 1e-6)
        attended = F.scaled_dot_product_attention(q, q, x, (keys & keys.transpose(2, 3)).bool())
        # What a row with no key gives depends on the backend.
        return attended[:, :, :7]

    kept = torch.arange(S, device=make.device) < torch.tensor([[7], [S]], device=make.device)
    inputs = make(B, H, S, HEAD), make(HEAD), kept
    assert verify_rewritten(block, *inputs)
    assert not {"aten::repeat", "aten::bitwise_and"} & operators_run(block, *inputs)


def test_a_mask_that_is_edited_stays_whole(make):
    def block(x, kept):
        keys = kept[:, None, None, :].repeat(1, 1, S, 1)
        keys.masked_fill_(torch.eye(S, dtype=torch.bool, device=x.device), True)
        return F.scaled_dot_product_attention(norm(x), x, x, keys & keys.transpose(2, 3))

    assert verify_rewritten(block, make(B, H, S, HEAD), make(B, S) > 0)


def test_our_own_rmsnorm_takes_a_modulation(make):
    def block(x, w, m):
        return MODULATE(ditfuse.rmsnorm(x, w), m, m)

    assert verify_rewritten(block, make(B, S, D), make(D), make(B, 1, D)) == {"norm": 1}


@pytest.mark.parametrize("factor", [1.0, 2.0])
def test_only_a_division_by_one_is_dropped(make, factor):
    def block(x, update):
        return norm(x + update / factor)

    inputs = make(B, S, D), make(B, S, D)
    assert verify_rewritten(block, *inputs) == {"residual_norm": 1}
    assert ("aten::div" in operators_run(block, *inputs)) == (factor != 1)


def test_a_quotient_that_is_returned_or_edited_stays_a_copy(make):
    def block(x):
        return norm(x), x / 1, (x / 1).flatten().zero_() + 1

    x = make(B, S, D)
    assert verify_rewritten(block, x)
    with torch.no_grad():
        assert rewritten(block)(x)[1].data_ptr() != x.data_ptr()
