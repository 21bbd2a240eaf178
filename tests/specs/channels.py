"""The ops on images and videos: two norms, the end of a residual block, and upsampling."""

import math

import torch

from specs.norm import normalize
from support.call import Call
from support.spec import ELEMENTWISE_WIDTHS, B, Exact, OpSpec, magnitude, with_derivative
from support.strategies import SIZES


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def is_channels_last(x):
    return x.movedim(1, -1).is_contiguous()


def _per_channel(parameter, x):
    return parameter.reshape(*parameter.shape, *[1] * (x.dim() - 2))


def _plus(h, terms, bias):
    if bias is None:
        return h, terms
    return h + _per_channel(bias.double(), h), terms + _per_channel(magnitude(bias), h)


def _finish(h, terms, x, weight, bias, silu):
    if weight is not None:
        h, terms = h * _per_channel(weight.double(), h), terms * _per_channel(magnitude(weight), h)
    h, terms = _plus(h, terms, bias)
    if silu:
        # SiLU's slope is below 1.1, and its own error is proportional to its input. In a gradient,
        # the slope is itself off by its input's error, times a curvature of at most 1/2.
        terms = with_derivative(1.1 * terms + h.abs(), terms, 1.1 + terms.detach())
        h = h * h.sigmoid()
    return [Exact(h, terms, x.dtype)]


def _group_oracle(input, num_groups, weight=None, bias=None, eps=1e-5, silu=False, input_bias=None):
    grouped = (len(input), num_groups, math.prod(input.shape[1:]) // num_groups)
    rows = (t.reshape(grouped) for t in _plus(input.double(), magnitude(input), input_bias))
    h, terms = (t.reshape(input.shape) for t in normalize(*rows, None, None, "layer", eps))
    return _finish(h, terms, input, weight, bias, silu)


def _rms_oracle(input, weight=None, bias=None, eps=1e-6, silu=False, input_bias=None):
    rows = (t.movedim(1, -1) for t in _plus(input.double(), magnitude(input), input_bias))
    h, terms = (t.movedim(-1, 1) for t in normalize(*rows, None, None, "rms", eps))
    return _finish(h, terms, input, weight, bias, silu)


def _add_oracle(input, bias=None, residual=None, scale=1.0):
    h, terms = _plus(input.double(), magnitude(input), bias)
    if residual is not None:
        h, terms = h + residual.double(), terms + magnitude(residual)
    return [Exact(h * scale, terms * abs(scale), input.dtype)]


def _repeat(input, height=2, width=2, frames=1):
    for axis, factor in zip(range(input.dim() - 1, 1, -1), (width, height, frames), strict=False):
        sources = torch.arange(input.shape[axis] * factor, device=input.device) // factor
        input = input.index_select(axis, sources)
    return input


def _upsample_oracle(input, **factors):
    return [
        Exact(*(_repeat(t, **factors) for t in (input.double(), magnitude(input))), input.dtype)
    ]


def _draw_images(d, shape):
    if d.pick(True, False):
        return d.tensor(shape)
    return d.tensor((shape[0], *shape[2:], shape[1])).movedim(-1, 1)


def _draw_shape(d, channels):
    space = [d.draw(SIZES) for _ in range(d.pick(1, 0, 2))]
    return (d.pick(2, 1, 3, 0), channels, *space, d.pick(8, 5, 1, 16, 37, 136))


def _draw_parameter(d, shape):
    return d.maybe(lambda: d.parameter(d.pick(shape[1:2], shape[1:2], shape[:2], (1, shape[1]))))


def _draw_norm(d, op, channels, **options):
    shape = _draw_shape(d, channels)
    x = _draw_images(d, shape)
    parameters = {name: _draw_parameter(d, shape) for name in ("weight", "bias", "input_bias")}
    return Call(op, input=x, **options, **parameters, silu=d.pick(True, False))


def _draw_group_norm(d):
    groups = d.pick(4, 1, 8, 3)
    return _draw_norm(d, "group_norm", groups * d.pick(2, 1, 5, 8, 17), num_groups=groups)


_CHANNELS = (16, 1, 3, 12, 96, 301)


def _draw_add(d):
    shape = _draw_shape(d, d.pick(*_CHANNELS))
    return Call(
        "bias_residual_add",
        input=_draw_images(d, shape),
        bias=_draw_parameter(d, shape),
        residual=d.maybe(lambda: _draw_images(d, shape)),
        scale=d.pick(1.0, 0.5**0.5),
    )


def _draw_upsample(d):
    shape = _draw_shape(d, d.pick(*_CHANNELS[:5]))
    names = ("width", "height", "frames")
    factors = {n: d.pick(2, 1, 3) if i < len(shape) - 2 else 1 for i, n in enumerate(names)}
    return Call("upsample_nearest", input=_draw_images(d, shape), **factors)


def group_norm(x, groups, weight=None, bias=None, **options):
    return Call("group_norm", input=x, num_groups=groups, weight=weight, bias=bias, **options)


def _last(make, *shape):
    return channels_last(make(*shape))


def _follows_input(call, result):
    x = call.first
    is_last = x.stride(1) == 1 and x.shape[1] > 1 and math.prod(x.shape[2:]) > 1
    return is_channels_last(result) if is_last else result.is_contiguous()


def _channels_last_spec(op, oracle, case, draw, **more):
    cases = {op: lambda make, s: Call(op, **case(make, s))}
    return OpSpec(op, oracle, cases, draw, has_layout=lambda _, y: is_channels_last(y), **more)


OPS = [
    OpSpec(
        "group_norm",
        _group_oracle,
        {
            "group_norm": lambda make, s: group_norm(
                _last(make, B, 40, s, 5), 4, make(40), make(40), silu=True, input_bias=make(B, 40)
            ),
            "group_norm-planar": lambda make, s: group_norm(
                make(B, 12, s, 3, 8), 3, make.fp32(12), make(B, 12)
            ),
        },
        _draw_group_norm,
        ["input", "weight", "bias"],
        has_layout=_follows_input,
        # On CUDA the planar case has small groups, while the other's are too narrow for a block.
        launches=lambda call: 1 if call.first.is_cuda and call.first.stride(1) > 1 else 3,
    ),
    _channels_last_spec(
        "channel_rmsnorm",
        _rms_oracle,
        lambda make, s: {
            "input": _last(make, B, 24, s, 3, 4),
            "weight": make(24),
            "bias": make.fp32(B, 24),
            "silu": True,
            "input_bias": make(24),
        },
        lambda d: _draw_norm(d, "channel_rmsnorm", d.pick(*_CHANNELS)),
    ),
    _channels_last_spec(
        "bias_residual_add",
        _add_oracle,
        lambda make, s: {
            "input": _last(make, B, 24, s, 5),
            "bias": make(24),
            "residual": _last(make, B, 24, s, 5),
            "scale": 0.75,
        },
        _draw_add,
    ),
    _channels_last_spec(
        "upsample_nearest",
        _upsample_oracle,
        lambda make, s: {"input": _last(make, B, 16, s, 3, 4), "height": 2, "width": 3},
        _draw_upsample,
        same_bits_as=_repeat,
    ),
]


def variant_calls(make):
    # In both layouts: vectors and single elements, several chunks with a ragged last one, and
    # blocks whose threads do not all have a channel or a position.
    for silu in (False, True):
        # On CUDA, the groups of the first four shapes are small enough for a block each.
        small = ((2, 520, 77), (2, 36, 1, 6), (2, 160, 1000), (1, 12, 2301))
        for shape in (*small, (2, 8, 65544), (2, 1040, 77), (1, 12, 9001)):
            x, (weight, bias) = make(*shape), make(2, shape[1])
            yield group_norm(x, 4, weight, bias, silu=silu)
            yield group_norm(channels_last(x), 4, weight, bias, silu=silu, input_bias=bias)
    per_vector = 16 // make.dtype.itemsize
    packed = [vectors * per_vector for vectors in (5, 48, 128, 191, 256, 640, 2048)]
    for channels in (*packed, 65, 101, 301, 2501, 8195, 2**16 + 1):
        weight, bias = make(channels), make.fp32(2, channels)
        x = _last(make, 2, channels, 3)
        yield Call("channel_rmsnorm", input=x, weight=weight, silu=True, input_bias=bias)
    for channels in ELEMENTWISE_WIDTHS:
        x = _last(make, 2, channels, 2, 3)
        yield Call("bias_residual_add", input=x, bias=make(channels), residual=-2 * x)
        yield Call("upsample_nearest", input=x)
