"""Patch embedding, and the gather that arranges its input as rows."""

import math

import torch
import torch.nn.functional as F

from support.call import Call
from support.spec import B, Exact, OpSpec, magnitude
from support.strategies import SIZES


def _rows_oracle(x, frames, height, width):
    video = x if x.dim() == 5 else x[:, :, None]
    b, c, t, h, w = video.shape
    t, h, w = t // frames, h // height, w // width
    cells = video[:, :, : t * frames, : h * height, : w * width].double()
    cells = cells.reshape(b, c, t, frames, h, height, w, width).permute(0, 2, 4, 6, 1, 3, 5, 7)
    rows = cells.reshape(b, t * h * w, c * frames * height * width)
    return [Exact(rows, torch.zeros_like(rows), x.dtype)]


def _embed_oracle(x, weight, bias=None):
    """F.linear computes the product, and may round partial sums to x's dtype."""

    def convolve(x, weight, bias):
        images = x.reshape(len(x), *weight.shape[1:]) if x.dim() == 2 else x
        convolution = F.conv3d if weight.dim() == 5 else F.conv2d
        tokens = convolution(images, weight, bias, weight.shape[2:]).flatten(2).mT
        return tokens[:, 0] if x.dim() == 2 else tokens

    wide = [None if t is None else t.double() for t in (x, weight, bias)]
    terms = convolve(*(None if t is None else magnitude(t) for t in wide))
    return [Exact(convolve(*wide), terms * max(torch.finfo(x.dtype).eps * 2**21, 1), x.dtype)]


def _draw_image(d):
    patch = [d.pick(2, 1, 3, 8) for _ in range(d.pick(2, 3))]
    space = [size * d.pick(1, 2, 5) + d.pick(0, size - 1) for size in patch]
    return (d.draw(SIZES) % 4, d.pick(1, 3), *space), patch


def _draw_rows(d):
    shape, patch = _draw_image(d)
    frames, height, width = [1, *patch][-3:]
    return Call("patch_rows", x=d.tensor(shape), frames=frames, height=height, width=width)


def _draw_embed(d):
    shape, patch = _draw_image(d)
    x = d.pick(shape, (shape[0], shape[1] * math.prod(patch)))
    return Call(
        "patch_embed",
        x=d.tensor(x, [d.dtype]),
        weight=d.tensor((5, shape[1], *patch), [d.dtype]),
        bias=d.maybe(lambda: d.tensor([5], [d.dtype])),
    )


def _rows_case(make, s):
    return Call("patch_rows", x=make(B, 3, s, 7, 9), frames=1, height=3, width=4)


def _embed_case(make, s):
    return Call("patch_embed", x=make(B, 3, s, 7, 9), weight=make(16, 3, 1, 3, 4), bias=make(16))


OPS = [
    OpSpec("patch_rows", _rows_oracle, {"patch_rows": _rows_case}, _draw_rows),
    OpSpec("patch_embed", _embed_oracle, {"patch_embed": _embed_case}, _draw_embed),
]


def variant_calls(make):
    yield Call("patch_rows", x=make(2, 3, 31, 45), frames=1, height=2, width=2)
    yield Call("patch_rows", x=make(2, 3, 2, 29, 45), frames=2, height=14, width=14)
