"""The steps between convolutions become our kernels, and each look-alike keeps its meaning."""

import pytest
import torch
import torch.nn.functional as F

from support.call import Maker, launches
from support.rewriting import operators_run, rewritten, verify_rewritten
from support.small_models import assert_matches, kernel_counts

# With every size equal, only its position tells an axis from the others.
C = 8
IMAGES, VIDEOS = (C, C, C, C), (2, C, 3, C, C)


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def make(request, device, exact_convolutions):
    return Maker(device, request.param)


def each(table):
    return pytest.mark.parametrize("piece", table.values(), ids=list(table))


def filters(make, axes=2):
    return make(C, C, *[3] * axes) / 8, make(C)


def by_channel(vector):
    return vector[..., None, None]


def norm(x):
    return F.silu(F.group_norm(x, 2))


def mean_square(x, axis):
    return x.float().square().mean(axis, keepdim=True)


RMS_NORMS = {
    "normalize": lambda x: F.normalize(x.float(), dim=1).to(x.dtype) * C**0.5,
    "moments": lambda x: (x / (mean_square(x, 1) + 1e-6).sqrt()).to(x.dtype),
    "movedim": lambda x: F.rms_norm(x.movedim(1, -1), [C], eps=1e-6).movedim(-1, 1),
    "permute": lambda x: F.rms_norm(x.permute(0, 2, 3, 1), [C], eps=1e-6).permute(0, 3, 1, 2),
}
NEAR_RMS_NORMS = {
    "over the height": lambda x: F.normalize(x, dim=2),
    "over two axes": lambda x: x * (mean_square(x, (1, 2)) + 1e-6).rsqrt().to(x.dtype),
    "a dropped axis": lambda x: x * (x.square().mean(1) + 1e-6).rsqrt(),
    "a transposition": lambda x: F.rms_norm(x.transpose(1, 3), [C], eps=1e-6).permute(0, 3, 1, 2),
    "moved elsewhere": lambda x: F.rms_norm(x.movedim(1, -1), [C], eps=1e-6).movedim(-1, 2),
    "a layer norm": lambda x: F.layer_norm(x.movedim(1, -1), [C]).movedim(-1, 1),
}


@each(RMS_NORMS)
def test_an_rms_norm_takes_its_modulation_and_silu(make, piece):
    def block(x, gamma, scale, shift):
        return F.silu((piece(x) * by_channel(gamma) + 0.0) * (1 + scale) + shift)

    ran = verify_rewritten(block, make(*IMAGES), make(C), *make(2, C, C, 1, 1))
    assert ran["channel_rmsnorm"] == 1
    assert "aten::silu" not in operators_run(block, make(*IMAGES), make(C), *make(2, C, C, 1, 1))


@each(NEAR_RMS_NORMS)
def test_a_look_alike_is_no_norm_over_channels(make, piece):
    assert not verify_rewritten(piece, make(*IMAGES) + 1)["channel_rmsnorm"]


@pytest.mark.parametrize("shape", [(C,), (C, 1), (C, 1, 1), (C, 1, 1, 1), (C, C, 1, 1), (C, C)])
def test_a_term_keeps_the_axes_that_it_is_broadcast_along(make, shape):
    def block(x, w, b, term):
        return F.silu(F.group_norm(F.conv2d(x, w, b, padding=1) + term, 2) * term + term)

    ran = verify_rewritten(block, make(*IMAGES), *filters(make), make(*shape))
    assert ran["group_norm+silu" if shape in ((C, 1, 1), (C, C, 1, 1)) else "group_norm"] == 1


def test_a_residual_block_leaves_pytorch_only_its_convolutions(make):
    def block(x, w, b, gamma, time):
        h = F.conv2d(F.silu(F.group_norm(x, 2, gamma, b)), w, b, padding=1) + by_channel(time)
        h = F.conv2d(F.dropout(norm(h), 0.1, training=False), w, b, padding=1)
        return (F.conv2d(x, w[..., :1, :1], gamma) + h) / 2**0.5

    inputs = make(*IMAGES), *filters(make), make(C), make(C, C)
    ran = verify_rewritten(block, *inputs)
    # The input, the result and each of the three weights are transposed.
    assert (ran["group_norm+silu"], ran["bias_residual"], ran["gather"]) == (2, 1, 5)
    assert not {"aten::silu", "aten::group_norm", "aten::div"} & operators_run(block, *inputs)


WEIGHTS = {
    "contiguous": (lambda make: make(5, C, 3, 2), 1),
    "of a video": (lambda make: make(5, C, 2, 3, 3), 1),
    "grouped": (lambda make: make(6, C // 2, 3, 3), 1),
    "flipped axes": (lambda make: make(C, 5, 3, 3).transpose(0, 1), 1),
    "channels-last": (lambda make: make(5, 3, 3, C).movedim(-1, 1), 0),
    "pointwise": (lambda make: make(5, C, 1, 1), 0),
    "depthwise": (lambda make: make(C, 1, 3, 3), 0),
}


@pytest.mark.parametrize(("weight", "transpositions"), WEIGHTS.values(), ids=list(WEIGHTS))
def test_a_weight_is_transposed_only_if_its_layout_differs(make, weight, transpositions):
    def block(x, w):
        convolve = F.conv2d if w.dim() == 4 else F.conv3d
        return convolve(norm(x), w, None, groups=C // w.shape[1])

    w = weight(make)
    x = make(2, *[C] * (w.dim() - 1))
    # The input is transposed, and so is the result if the weight makes stock's a planar one.
    others = 1 + block(x, w).is_contiguous()
    assert verify_rewritten(block, x, w)["gather"] == others + transpositions


@torch.no_grad()
def test_a_weight_is_read_at_every_call(device, exact_convolutions):
    def block(x, w, b):
        return F.conv2d(norm(x), w, b)

    make = Maker(device, torch.float32)
    x, w, b = make(*IMAGES), *filters(make)
    compiled = rewritten(block)
    compiled(x, w, b)
    w.data.copy_(make(*w.shape))  # This is how PEFT merges an adapter, and no counter shows it.
    assert_matches(compiled(x, w, b).double(), block(x.double(), w.double(), b.double()))


SECOND_USES = {
    "returned": lambda h, x: (norm(h), h),
    "added twice": lambda h, x: (norm(x), h + h),
    "normalised and added": lambda h, x: (norm(h), h + x),
    "written later": lambda h, x: (norm(h), h.mul_(2), h.flatten(1).add_(1), h),
    "viewed": lambda h, x: (norm(h).view(C, -1), (h + x).view(-1)),
}


@each(SECOND_USES)
def test_a_result_with_another_use_keeps_its_bias_and_strides(make, piece):
    def block(x, w, b):
        return piece(F.conv2d(x, w, b, padding=1), x)

    inputs = make(*IMAGES), *filters(make)
    assert verify_rewritten(block, *inputs)["group_norm+silu"] == 1
    with torch.no_grad():
        results = torch.compile(block, backend="ditfuse")(*inputs)
    assert all(result.is_contiguous() for result in results)


def first_frames(x, count):
    return x[:, :, :1].repeat(1, 1, count, 1, 1)


PADDINGS = {
    "replicate": lambda x: F.pad(x, (1, 2, 0, 1, 2, 0), mode="replicate"),
    "zeros": lambda x: F.pad(x, (0, 1, 1, 0)),
    "first frame": lambda x: torch.cat([first_frames(x, 2), x], 2),
    "both ends": lambda x: torch.cat([first_frames(x, 1), x, x[:, :, -1:]], 2),
}
NEAR_PADDINGS = {
    "reflect": lambda x: F.pad(x, (1, 1, 1, 1, 2, 0), mode="reflect"),
    "ones": lambda x: F.pad(x, (1, 1), value=1.0),
    "a crop": lambda x: F.pad(x, (-1, 1)),
    "the last frame first": lambda x: torch.cat([x[:, :, -1:], x], 2),
    "two frames": lambda x: torch.cat([x[:, :, :2], x], 2),
    "another video's frame": lambda x: torch.cat([first_frames(-x, 2), x], 2),
}


@each(PADDINGS)
def test_a_norm_writes_into_the_padded_input(make, piece):
    def block(x, w, b):
        return F.conv3d(piece(norm(x)), w, b)

    inputs = make(*VIDEOS), *filters(make, 3)
    ran = verify_rewritten(block, *inputs)
    assert ran["group_norm+silu"] == 1 and not ran["bias_residual"]
    assert not {"aten::pad", "aten::cat"} & operators_run(block, *inputs)


@each(NEAR_PADDINGS | {"used again": lambda x: F.pad(x, (1, 1)) + x.sum()})
def test_another_padding_keeps_its_meaning(make, piece):
    inputs = make(*VIDEOS), *filters(make, 3)
    assert verify_rewritten(lambda x, w, b: F.conv3d(piece(norm(x)), w, b), *inputs)


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({"scale_factor": 2.0}, True),
        ({"scale_factor": (1, 4), "mode": "nearest-exact"}, True),
        ({"size": (2 * C, 2 * C)}, True),
        ({"size": (2 * C, 2 * C + 1)}, False),
        ({"scale_factor": 2.1}, False),
        ({"scale_factor": 2.0, "mode": "bilinear"}, False),
    ],
    ids=str,
)
def test_only_nearest_upsampling_by_whole_factors_is_fused(make, options, is_fused):
    def block(x, w, b):
        return F.conv2d(F.interpolate(norm(x), **options), w, b)

    assert verify_rewritten(block, make(*IMAGES), *filters(make))["upsample"] == is_fused


def test_upsampling_is_fused_without_a_norm(make):
    def block(x, w, b):
        return F.conv2d(F.interpolate(x, scale_factor=2.0), w, b)

    assert verify_rewritten(block, make(*IMAGES), *filters(make))["upsample"] == 1


@pytest.mark.parametrize("axis", [0, 1, -3, 2])
def test_a_skip_connection_is_joined_in_any_layout(make, axis):
    def block(x, skip, w, b):
        joined = torch.cat([F.conv2d(norm(x), w, b, padding=1), skip], axis)
        return norm(joined), joined.view(-1)

    inputs = make(*IMAGES), make(*IMAGES), *filters(make)
    assert verify_rewritten(block, *inputs)["group_norm+silu"] == 2


@each({"group_norm": norm, "rms": RMS_NORMS["normalize"]})
def test_noise_is_drawn_for_the_same_positions(device, piece, exact_convolutions):
    def block(x, w, b):
        h = F.conv2d(piece(x), w, b)
        return F.dropout(h, 0.5) + torch.randn_like(h)

    make = Maker(device, torch.float32)
    torch.compiler.reset()
    inputs, results = (make(*IMAGES), *filters(make)), []
    for function in (block, torch.compile(block, backend="ditfuse")):
        function(*inputs)
        torch.manual_seed(1)
        with launches() as ran:
            results.append(function(*inputs))
    assert ran
    assert_matches(*results)


def test_training_fuses_the_norm_and_its_silu(device, exact_convolutions):
    def block(x, w, b, gamma):
        return x + F.conv2d(F.silu(F.group_norm(x, 2, gamma, b)), w, b, padding=1)

    make = Maker(device, torch.float32)
    leaves = [t.requires_grad_() for t in (make(*IMAGES), *filters(make), make(C))]
    cotangent = make(*IMAGES)
    with launches() as ran:
        got = torch.autograd.grad(
            torch.compile(block, backend="ditfuse")(*leaves), leaves, cotangent
        )
    assert kernel_counts(ran)["group_norm+silu_backward"] == 1
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    for ours, exact in zip(got, torch.autograd.grad(block(*wide), wide, cotangent), strict=True):
        assert_matches(ours.double(), exact)


@torch.no_grad()
def test_results_keep_the_order_of_their_axes(make):
    def block(x, w, b):
        h = F.conv2d(norm(F.conv2d(x, w, b)), w, b)
        return *h.chunk(2, 1), h[:, :, 1:], norm(x[0].mT)

    inputs = make(*IMAGES), *filters(make)
    assert verify_rewritten(block, *inputs)["group_norm+silu"] == 2
    assert all(y.stride(-1) == 1 for y in torch.compile(block, backend="ditfuse")(*inputs))
