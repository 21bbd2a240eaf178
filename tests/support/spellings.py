"""The ways in which models write each piece of a block, and look-alikes that mean something else.

Activations are [B, S, D], a modulation `m` is [B, 1, D], and a weight `w` is [D].
"""

import math

import torch
import torch.nn.functional as F

EPS = 0.05  # large enough that one in the wrong place shows


def _centered(x):
    return x - x.mean(-1, keepdim=True)


def _squares(x):
    return x.pow(2).mean(-1, keepdim=True)


def _from_var_mean(x, w):
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - mean) * (variance + EPS) ** -0.5


def _in_place(x, w):
    y = _centered(x)
    y *= _squares(y).add_(EPS).rsqrt_()
    return y.mul_(w)


NORMS = {
    "layer_norm": lambda x, w: F.layer_norm(x, x.shape[-1:], w, w.flip(0), EPS),
    "rms_norm": lambda x, w: F.rms_norm(x, (x.shape[-1],), eps=EPS),
    "rsqrt": lambda x, w: w * (x * torch.rsqrt(_squares(x) + EPS)),
    "sqrt": lambda x, w: x / (EPS + (x * x).mean(dim=2, keepdim=True)).sqrt(),
    "variance": lambda x, w: _centered(x) / (x.var(-1, unbiased=False, keepdim=True) + EPS).sqrt(),
    "var_mean": _from_var_mean,
    "weight_first": lambda x, w: w * _centered(x) / torch.sqrt(_squares(_centered(x)) + EPS) + w,
    "sum": lambda x, w: x * (1 / (x.square().sum(-1).unsqueeze(-1) / x.shape[-1] + EPS).sqrt()),
    "length": lambda x, w: x / x.norm(2, -1, keepdim=True) * w,
    "normalize": lambda x, w: F.normalize(x, dim=-1) * math.sqrt(x.shape[-1]) * w,
    "one_plus_weight": lambda x, w: x * (_squares(x) + EPS).rsqrt() * (1.0 + w),
    "in_place": _in_place,
}
NEAR_NORMS = {
    "unbiased": lambda x, w: _centered(x) / (x.var(-1, keepdim=True) + EPS).sqrt(),
    "eps_outside": lambda x, w: x / (_squares(x).sqrt() + EPS),
    "std_plus_eps": lambda x, w: _centered(x) / (x.std(-1, correction=0, keepdim=True) + EPS),
    "over_tokens": lambda x, w: x * (x.pow(2).mean(1, keepdim=True) + EPS).rsqrt(),
    "two_axes": lambda x, w: F.layer_norm(x, x.shape[1:], eps=EPS),
    "not_centered": lambda x, w: x / (x.var(-1, unbiased=False, keepdim=True) + EPS).sqrt(),
    "centered_once": lambda x, w: _centered(x) * (_squares(x) + EPS).rsqrt(),
    "another_tensor": lambda x, w: x * (_squares(x.roll(1, 1)) + EPS).rsqrt(),
    "fourth_power": lambda x, w: x * (x.pow(4).mean(-1, keepdim=True) + EPS).rsqrt(),
    "no_root": lambda x, w: x / (_squares(x) + EPS),
    "l1": lambda x, w: F.normalize(x, p=1, dim=-1),
    "clamped_length": lambda x, w: F.normalize(x, dim=-1, eps=8.0),
}

MODULATIONS = {
    "none": lambda n, scale, shift: n,
    "usual": lambda n, scale, shift: n * (1 + scale) + shift,
    "reversed": lambda n, scale, shift: shift + (scale + 1.0) * n,
    "addcmul": lambda n, scale, shift: torch.addcmul(shift, n, 1 + scale),
    "views_after": lambda n, scale, shift: n * (1 + scale[:, 0])[:, None] + shift[:, 0, None],
    "scale_only": lambda n, scale, shift: n * (1 + scale),
}
NEAR_MODULATIONS = {
    "plain_scale": lambda n, scale, shift: n * scale + shift,
    "two_plus": lambda n, scale, shift: n * (2 + scale) + shift,
    "shift_first": lambda n, scale, shift: (n + shift) * (1 + scale),
    "minus": lambda n, scale, shift: n * (1 - scale) - shift,
    "alpha": lambda n, scale, shift: torch.add(n * (1 + scale), shift, alpha=3),
    "matrix": lambda n, scale, shift: n * (1 + scale[0].expand(n.shape[1], -1).cumsum(0)),
    "read_twice": lambda n, scale, shift: n * (1 + scale) + n.sin(),
}


def _add_in_place(x, update, gate):
    x = x.clone()
    x += gate * update
    return x


def _written_later(x, update, gate):
    product = gate * update
    update.zero_()
    return x + product


RESIDUALS = {
    "gated": lambda x, update, gate: x + gate * update,
    "reversed": lambda x, update, gate: update * gate + x,
    "addcmul": lambda x, update, gate: x.addcmul(gate, update),
    "in_place": _add_in_place,
    "sandwich": lambda x, update, gate: x + gate * F.rms_norm(update, x.shape[-1:], eps=EPS),
}
NEAR_RESIDUALS = {
    "minus": lambda x, update, gate: x - gate * update,
    "value": lambda x, update, gate: x.addcmul(gate, update, value=0.5),
    "gated_sum": lambda x, update, gate: (x + update) * gate,
    "written_later": _written_later,
}


def _pairs(x):
    return x.unflatten(-1, (-1, 2))


def _complex(x, cos, sin):
    turned = torch.view_as_complex(_pairs(x.double())) * torch.complex(cos.double(), sin.double())
    return torch.view_as_real(turned).flatten(-2).type_as(x)


def _stacked(x, cos, sin):
    a, b = _pairs(x).unbind(-1)
    cos, sin = cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
    return (x * cos + torch.stack([-b, a], -1).flatten(-2) * sin).to(x.dtype)


def _halves(x, cos, sin, sign=-1):
    a, b = x.chunk(2, -1)
    cos, sin = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
    return (x * cos + torch.cat([-b if sign < 0 else b, a], -1) * sin).to(x.dtype)


def _strided_writes(x, cos, sin):
    a, b, out = x[..., 0::2], x[..., 1::2], torch.empty_like(x)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out


def _addcmul_on_views(x, cos, sin):
    halves = x.unflatten(-1, (2, -1))
    out = halves * cos.unsqueeze(-2)
    out[..., 0, :].addcmul_(-sin, halves[..., 1, :])
    out[..., 1, :].addcmul_(sin, halves[..., 0, :])
    return out.flatten(-2).to(x.dtype)


def _matrices(x, cos, sin):
    matrices = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
    return (matrices * _pairs(x).unsqueeze(-2)).sum(-1).flatten(-2).to(x.dtype)


def _partial(x, cos, sin):
    size = x.shape[-1] // 2
    turned = _halves(x[..., :size], cos[..., : size // 2], sin[..., : size // 2])
    return torch.cat([turned, x[..., size:]], -1)


def _pairs_become_halves(x, cos, sin):
    a, b = _pairs(x).unbind(-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


def _one_pair_differs(x, cos, sin):
    out = _strided_writes(x, cos, sin)
    out[..., -1] = x[..., 0]
    return out


# These take heads [..., d], and tables [..., d / 2] that broadcast against them.
ROTATIONS = {
    "complex": _complex,
    "stacked": _stacked,
    "halves": _halves,
    "strided_writes": _strided_writes,
    "addcmul_on_views": _addcmul_on_views,
    "matrices": _matrices,
    "partial": _partial,
    "backwards": lambda x, cos, sin: _strided_writes(x, cos, -sin),
}
NEAR_ROTATIONS = {
    "no_minus": lambda x, cos, sin: _halves(x, cos, sin, sign=1),
    "pairs_become_halves": _pairs_become_halves,
    "one_pair_differs": _one_pair_differs,
    "flipped": lambda x, cos, sin: _halves(x.flip(-1), cos, sin),
    "rolled_heads": lambda x, cos, sin: _halves(x, cos, sin) + x.roll(1, 1),
}


def _tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


ACTIVATIONS = {
    "silu": F.silu,
    "silu_in_place": lambda x: F.silu(x.clone(), inplace=True),
    "sigmoid": lambda x: x * x.sigmoid(),
    "gelu": F.gelu,
    "erf": lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
    "tanh": lambda x: F.gelu(x, approximate="tanh"),
    "tanh_written_out": _tanh_gelu,
}
NEAR_ACTIVATIONS = {
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "other_cubic": lambda x: _tanh_gelu(x, 0.04),
    "clamped": lambda x: x.clamp(max=1.0) * x.sigmoid(),
    "mish": F.mish,
}
