"""The ops against the formula of each family of models, in float64, on that model's layouts."""

import pytest
import torch
import torch.nn.functional as F

import ditfuse
from support.call import Maker, assert_same_bits, launches
from support.variants import moves_elements

B, S, T, H = 2, 11, 3, 6  # samples, image tokens, text tokens, heads


@pytest.fixture
def make(device):
    """Also checks that every call of the test ran on a vectorized kernel."""
    with launches() as ran:
        yield Maker(device)
    assert ran and not any(moves_elements(name) or "gather" in name for name in ran), ran


def assert_rounded_once(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert a.dtype == torch.bfloat16
        torch.testing.assert_close(a.double(), b, rtol=2**-8, atol=1e-5)


def rms(x, weight, eps=1e-6):
    return F.rms_norm(x.double(), weight.shape, weight.double(), eps)


def doubled_tables(make, *shape):
    angles = make.fp32(*shape[:-1], shape[-1] // 2).repeat_interleave(2, -1)
    return angles.cos(), angles.sin()


def turn_neighbours(x, cos, sin):
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-imaginary, real], -1).flatten(-2) * sin


def turn_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def turn_complex(x, turns):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)


def heads(x, count=H):
    return x.unflatten(-1, (count, -1))


def pair(make, *shape):
    return make(*shape), make(*shape)


def joint_buffers(make, *shape):
    return [torch.full(shape, torch.nan, dtype=make.dtype, device=make.device) for _ in "qk"]


def test_wan(make):
    qk, weights = pair(make, B, S, H * 128), pair(make, H * 128)
    cos, sin = doubled_tables(make, 1, S, 1, 128)
    turns = torch.complex(cos[..., 0::2].double(), sin[..., 1::2].double())
    assert_rounded_once(
        ditfuse.qk_norm_rope(*map(heads, qk), *weights, cos, sin),
        [turn_complex(heads(rms(x, w)), turns) for x, w in zip(qk, weights, strict=True)],
    )


@pytest.mark.parametrize("eps", [1e-6, 1e-5], ids=["wan", "ltx"])
def test_cross_attention_is_normalised_only(make, eps):
    qk, weights = (make(B, S, H * 128), make(B, T, H * 128)), pair(make, H * 128)
    assert_rounded_once(
        ditfuse.qk_norm_rope(*map(heads, qk), *weights, None, None, eps=eps),
        [heads(rms(x, w, eps)) for x, w in zip(qk, weights, strict=True)],
    )


def test_flux_double_block_writes_the_joint_tensors(make):
    text, image = pair(make, B, T, H, 128), pair(make, B, S, H, 128)
    text_weights, image_weights = pair(make, 128), pair(make, 128)
    cos, sin = doubled_tables(make, T + S, 128)
    q, k = joint_buffers(make, B, T + S, H, 128)
    ditfuse.qk_norm_rope(*text, *text_weights, cos[:T], sin[:T], out=(q[:, :T], k[:, :T]))
    ditfuse.qk_norm_rope(*image, *image_weights, cos[T:], sin[T:], out=(q[:, T:], k[:, T:]))
    joined = [
        torch.cat([rms(text[i], text_weights[i]), rms(image[i], image_weights[i])], 1)
        for i in range(2)
    ]
    assert_rounded_once((q, k), [turn_neighbours(x, cos[:, None], sin[:, None]) for x in joined])


def test_flux2_single_block_in_its_packed_projection(make):
    projection, weights = make(B, S, 9 * H * 128), pair(make, 128)
    before = projection.clone()
    qk = tuple(map(heads, projection.chunk(9, -1)[:2]))
    cos, sin = doubled_tables(make, S, 128)
    expected = [
        turn_neighbours(rms(x, w), cos[:, None], sin[:, None])
        for x, w in zip(qk, weights, strict=True)
    ]
    assert_rounded_once(ditfuse.qk_norm_rope(*qk, *weights, cos, sin, out=qk), expected)
    assert_same_bits(projection[..., 2 * H * 128 :], before[..., 2 * H * 128 :])


@pytest.mark.parametrize("rows, eps", [((S,), 1e-6), ((B, S), 1e-5)], ids=["qwen_image", "z_image"])
def test_complex_tables(make, rows, eps):
    qk, weights = pair(make, B, S, H, 128), pair(make, 128)
    turns = torch.exp(1j * make.fp32(*rows, 64))
    table = turns if len(rows) == 1 else turns[:, :, None]
    assert_rounded_once(
        ditfuse.qk_norm_rope(*qk, *weights, table.real, table.imag, eps=eps),
        [
            turn_complex(rms(x, w, eps), turns[..., None, :])
            for x, w in zip(qk, weights, strict=True)
        ],
    )


def test_hunyuan_video_leaves_the_text_unrotated(make):
    (q, k), weights = pair(make, B, S + T, H, 128), pair(make, 128)
    cos, sin = doubled_tables(make, S, 128)
    normed = [rms(q, weights[0]), rms(k, weights[1])]
    video, text = (q[:, :S], k[:, :S]), (q[:, S:], k[:, S:])
    ditfuse.qk_norm_rope(*video, *weights, cos, sin, out=video)
    ditfuse.qk_norm_rope(*text, *weights, None, None, out=text)
    assert_rounded_once(
        (q, k),
        [
            torch.cat([turn_neighbours(x[:, :S], cos[:, None], sin[:, None]), x[:, S:]], 1)
            for x in normed
        ],
    )


def test_ltx_video_has_a_table_for_every_head(make):
    qk, weights = pair(make, B, S, H * 64), pair(make, H * 64)
    cos, sin = doubled_tables(make, B, S, H * 64)
    assert_rounded_once(
        ditfuse.qk_norm_rope(*map(heads, qk), *weights, heads(cos), heads(sin), eps=1e-5),
        [
            heads(turn_neighbours(rms(x, w, 1e-5), cos, sin))
            for x, w in zip(qk, weights, strict=True)
        ],
    )


@pytest.mark.parametrize("tokens", [S, T], ids=["video", "audio"])
def test_ltx2_splits_halves_and_gives_each_side_its_own_table(make, tokens):
    x, weight = make(B, tokens, H * 128), make(H * 128)
    angles = make.fp32(B, tokens, H, 64).transpose(1, 2)  # [B, H, S, d/2], stored token-major
    cos, sin = angles.cos(), angles.sin()
    q, k = ditfuse.qk_norm_rope(
        heads(x), None, weight, None, cos.transpose(1, 2), sin.transpose(1, 2), interleaved=False
    )
    expected = turn_halves(heads(rms(x, weight)).transpose(1, 2), cos.tile(2), sin.tile(2))
    assert k is None
    assert_rounded_once([q], [expected.transpose(1, 2)])


def test_sd35_joins_head_major(make):
    image, text = pair(make, B, S, H, 64), pair(make, B, T, H, 64)
    image_weights, text_weights = pair(make, 64), pair(make, 64)
    joint = joint_buffers(make, B, H, S + T, 64)
    q, k = (buffer.transpose(1, 2) for buffer in joint)
    ditfuse.qk_norm_rope(*image, *image_weights, None, None, out=(q[:, :S], k[:, :S]))
    ditfuse.qk_norm_rope(*text, *text_weights, None, None, out=(q[:, S:], k[:, S:]))
    expected = [
        torch.cat(
            [
                rms(x[i].transpose(1, 2), w[i])
                for x, w in ((image, image_weights), (text, text_weights))
            ],
            2,
        )
        for i in range(2)
    ]
    assert_rounded_once(joint, expected)


def test_cogvideox_uses_layer_norm_on_head_major_tensors(make):
    qk, weights, biases = pair(make, B, H, T + S, 64), pair(make, 64), pair(make, 64)
    cos, sin = doubled_tables(make, S, 64)
    expected = []
    for x, weight, bias in zip(qk, weights, biases, strict=True):
        x = F.layer_norm(x.double(), [64], weight.double(), bias.double(), 1e-6)
        x[:, :, T:] = turn_neighbours(x[:, :, T:], cos, sin)
        expected.append(x)
    options = {"norm_type": "layer", "q_bias": biases[0], "k_bias": biases[1]}
    for tokens, tables in ((slice(T), (None, None)), (slice(T, None), (cos, sin))):
        views = tuple(x.transpose(1, 2)[:, tokens] for x in qk)
        ditfuse.qk_norm_rope(*views, *weights, *tables, **options, out=views)
    assert_rounded_once(qk, expected)


@pytest.mark.parametrize("size", [128, 80, 72], ids=["glm4v", "qwen25_vl", "qwen3_vl"])
def test_vision_towers(make, size):
    q, k, _ = make(S, 3, H, size).unbind(1)
    angles = make.fp32(S, size // 2).tile(2)
    cos, sin = angles.cos(), angles.sin()
    assert_rounded_once(
        ditfuse.qk_norm_rope(q, k, None, None, cos, sin, norm_type=None, interleaved=False),
        [turn_halves(x.double(), cos[:, None], sin[:, None]) for x in (q, k)],
    )


@pytest.mark.parametrize("interleaved", [True, False])
def test_fewer_key_heads_and_a_partial_rotation(make, interleaved):
    qk, weights = (make(B, S, 9, 256), make(B, S, 2, 256)), pair(make, 256)
    cos, sin = pair(make, S, 64)
    turn = turn_neighbours if interleaved else turn_halves
    normed = [rms(x, w) for x, w in zip(qk, weights, strict=True)]
    assert_rounded_once(
        ditfuse.qk_norm_rope(*qk, *weights, cos, sin, interleaved=interleaved, rotary_dim=64),
        [
            torch.cat([turn(x[..., :64], cos[:, None], sin[:, None]), x[..., 64:]], -1)
            for x in normed
        ],
    )


def test_flux_single_block_appends_its_activation(make):
    attention, hidden = make(B, S, 64), make(B, S, 256)
    joined = joint_buffers(make, B, S, 320)[0]
    joined[..., :64] = attention
    ditfuse.gelu(hidden, approximate="tanh", out=joined[..., 64:])
    expected = torch.cat([attention.double(), F.gelu(hidden.double(), approximate="tanh")], -1)
    assert_rounded_once([joined], [expected])


def test_qwen25_vl_rows_of_3420_stay_on_the_vectorized_kernel(make):
    a, b = make(S, 2 * 3420).chunk(2, -1)
    assert_rounded_once([ditfuse.silu_mul(a, b)], [F.silu(a.double()) * b])
