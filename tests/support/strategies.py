"""Hypothesis strategies for valid calls of every op."""

import math

import torch
from hypothesis import strategies as st

from support.call import DTYPES, Call
from support.cases import gate_add, gated_norm, plain_norm, rope

SIZES = st.sampled_from([2, 3, 1, 4, 6, 2, 3, 5, 12, 2, 3, 0])
WIDTHS = st.one_of(
    st.integers(1, 40).map(lambda n: 8 * n),
    st.sampled_from([512, 1152, 1536, 3072, 3420, 5120]),
    st.integers(0, 70),
    st.integers(71, 1200),
)
INTEGERS = [torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8]


class Drawer:
    """Draws one call's tensors. A tidy call keeps to what the packed kernels take."""

    def __init__(self, draw, device):
        self.draw = draw
        self.device = device
        self.tidy = draw(st.booleans())
        self.dtype = self.pick(*DTYPES)
        self.generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def maybe(self, make):
        return make() if self.pick(True, True, False) else None

    def shape(self, least_rank=1):
        rank = max(self.pick(3, 3, 3, 2, 1, 4, 6), least_rank)
        sizes = SIZES if rank < 5 else st.integers(1, 3)
        return (*(self.draw(sizes) for _ in range(rank - 1)), self.draw(WIDTHS))

    def lay_out(self, values, writable=False):
        """The same values with drawn strides and offset; some axes may repeat their first entry."""
        rank = values.dim()
        order = list(range(rank))
        if self.pick(False, False, True):
            movable = order[:-1] if self.tidy else order
            order[: len(movable)] = self.draw(st.permutations(movable))
        strides, step = [0] * rank, 1 if self.tidy else self.pick(1, 1, 1, 2)
        for axis in reversed(order):
            strides[axis] = step
            gap = self.pick(0, 0, 8) if self.tidy else self.pick(0, 0, 1, 4)
            step *= max(values.shape[axis], 1) + (gap if axis == order[-1] else min(gap, 1))
        offset = self.pick(0, 8) if self.tidy else self.pick(0, 0, 1, 4)
        storage = torch.full((offset + step,), 77, dtype=values.dtype, device=self.device)
        tensor = storage.as_strided(values.shape, strides, offset).copy_(values)
        if rank and values.numel() and not writable and self.pick(*[False] * 7, True):
            axis = self.draw(st.integers(0, rank - 1))
            tensor = tensor.narrow(axis, 0, 1).expand(values.shape)
        return tensor

    def tensor(self, shape, dtypes=None):
        dtypes = dtypes or ([self.dtype] if self.tidy else [self.dtype, self.dtype, *DTYPES])
        return self.lay_out(torch.randn(shape, generator=self.generator).to(self.pick(*dtypes)))

    def parameter(self, shape):
        return self.tensor(shape, [self.dtype, torch.float32] if self.tidy else DTYPES)

    def integers(self, low, high, shape):
        values = torch.randint(low, high, shape, generator=self.generator)
        return self.lay_out(values.to(self.pick(*INTEGERS)))

    def broadcastable(self, shape, least_rank=0):
        kept = self.draw(st.integers(min(least_rank, len(shape)), len(shape)))
        own = [self.pick(size, 1) for size in shape[:-1]]
        own += [self.pick(size, size, size, 1) for size in shape[-1:]]
        return tuple(own[len(own) - kept :])

    def modulation_shape(self, shape, per_sample, least_rank=0):
        own = self.broadcastable(shape, least_rank)
        if len(shape) == 3 and self.pick(False, False, True):
            frames = self.pick(*(f for f in range(1, 13) if shape[1] % f == 0))
            return (self.pick(shape[0], 1), frames, 1, shape[2])
        if len(shape) == 3 and len(own) == 2:
            return (self.pick(shape[0], 1) if per_sample else 1, own[1])
        return own

    def modulation(self, shape, names, per_sample=True):
        options = self.pick(False, False, True)
        indexed = options and len(shape) > 1 and self.pick(True, False)
        choices = self.pick(2, 1, 3)
        arguments = {}
        for name in names:
            if indexed:
                own = list(self.broadcastable(shape, 2))
                own[-2] = choices
            else:
                own = self.modulation_shape(shape, per_sample, int(options))
            absent = self.pick(False, False, True) and not (indexed and name == names[-1])
            arguments[name] = None if absent else self.parameter(own)
            if options and self.pick(True, False):
                arguments[f"{name}_table"] = self.parameter(
                    self.modulation_shape(shape, per_sample, 1)
                )
        if indexed:
            slack = self.pick(0, 0, 1)
            arguments["index"] = self.integers(
                -slack, choices + slack, self.broadcastable(shape[:-1])
            )
        return arguments

    def affine(self, width):
        norm_type = self.pick("layer", "rms")
        return {
            "norm_type": norm_type,
            "weight": self.maybe(lambda: self.parameter([width])),
            "bias": self.maybe(lambda: self.parameter([width])) if norm_type == "layer" else None,
            "eps": self.pick(1e-5, 1e-6, 1e-2),
        }


def _rmsnorm(d):
    shape = d.shape()
    return Call("rmsnorm", input=d.tensor(shape), weight=d.maybe(lambda: d.parameter(shape[-1:])))


def _plain_norm(d):
    shape = d.shape()
    return plain_norm(
        d.tensor(shape), **d.affine(shape[-1]), **d.modulation(shape, ["scale", "shift"])
    )


def _gated_norm(d):
    shape = d.shape()
    modulation = d.modulation(shape, ["gate", "scale", "shift"])
    if modulation["gate"] is None and "gate_table" not in modulation:
        modulation["gate"] = d.pick(None, 1, -0.75)
    return gated_norm(d.tensor(shape), d.tensor(shape), **d.affine(shape[-1]), **modulation)


def _gate_add(d):
    shape = d.shape()
    return gate_add(d.tensor(shape), d.tensor(shape), **d.modulation(shape, ["gate"], False))


def _timestep(d):
    shape = d.shape()[:-1]
    floats = d.tensor(shape, [*DTYPES, torch.float64])
    return Call(
        "timestep_embedding",
        t=floats if d.pick(True, False) else d.integers(-1000, 100000, shape),
        dim=d.draw(WIDTHS),
        flip_sin_to_cos=d.pick(False, True),
        downscale_freq_shift=d.pick(0.0, 0.5, -1.0),
        scale=d.pick(1.0, 1000.0, 0.01),
        max_period=d.pick(10000, 100.5),
        out_dtype=d.pick(*DTYPES),
    )


def _image(d):
    patch = [d.pick(2, 1, 3, 8) for _ in range(d.pick(2, 3))]
    space = [size * d.pick(1, 2, 5) + d.pick(0, size - 1) for size in patch]
    return (d.draw(SIZES) % 4, d.pick(1, 3), *space), patch


def _patch_rows(d):
    shape, patch = _image(d)
    frames, height, width = [1, *patch][-3:]
    return Call("patch_rows", x=d.tensor(shape), frames=frames, height=height, width=width)


def _patch_embed(d):
    shape, patch = _image(d)
    x = d.pick(shape, (shape[0], shape[1] * math.prod(patch)))
    return Call(
        "patch_embed",
        x=d.tensor(x, [d.dtype]),
        weight=d.tensor((5, shape[1], *patch), [d.dtype]),
        bias=d.maybe(lambda: d.tensor([5], [d.dtype])),
    )


def _rope(d):
    size = d.pick(128, 64, 72, 80, 256, 8, 2, 6, 20, 264, 1030)
    tokens = [d.draw(SIZES) for _ in range(d.pick(2, 1))]
    rotates, norm_type = d.pick(True, True, False), d.pick("rms", "layer", None)
    heads = {"q": d.draw(SIZES), "k": d.maybe(lambda: d.draw(SIZES))}
    across = d.pick(False, True)
    arguments = {"norm_type": norm_type, "interleaved": d.pick(True, False)}
    for side, count in heads.items():
        if count is None:
            continue
        own = tokens if rotates else [*tokens[:-1], d.draw(SIZES)]
        arguments[side] = d.tensor((*own, count, size))
        span = size * count if (across if d.tidy else d.pick(False, True)) else size
        if norm_type is not None and d.pick(True, True, True, False):
            arguments[f"{side}_weight"] = d.parameter([span])
        if norm_type == "layer" and d.pick(True, False):
            arguments[f"{side}_bias"] = d.parameter([span])
    if rotates:
        rotary = d.pick(size, size, size // 16 * 8, size // 4 * 2)
        table_heads = heads["q"] if heads["k"] in (None, heads["q"]) else 1
        rows = d.pick(tokens[-1:], [d.pick(n, 1) for n in (*tokens, table_heads)])
        shape = (*rows, d.pick(rotary, rotary // 2))
        if d.pick(False, False, True):
            turns = torch.randn(shape, dtype=torch.complex64, generator=d.generator).to(d.device)
            arguments |= {"cos": turns.real, "sin": turns.imag}
        else:
            arguments |= {"cos": d.parameter(shape), "sin": d.parameter(shape)}
        arguments["rotary_dim"] = None if rotary == size else rotary
    return rope(**arguments)


def _activation(op, names):
    def draw(d):
        shape = d.pick(*[d.shape()] * 9, ())
        options = {} if op == "silu_mul" else {"approximate": d.pick("none", "tanh")}
        return Call(op, **{name: d.tensor(shape) for name in names}, **options)

    return draw


VALID = {
    "rmsnorm": _rmsnorm,
    "fused_norm_scale_shift": _plain_norm,
    "fused_scale_residual_norm_scale_shift": _gated_norm,
    "residual_gate_add": _gate_add,
    "timestep_embedding": _timestep,
    "patch_rows": _patch_rows,
    "patch_embed": _patch_embed,
    "qk_norm_rope": _rope,
    "silu_mul": _activation("silu_mul", "ab"),
    "gelu_mul": _activation("gelu_mul", "ab"),
    "gelu": _activation("gelu", "x"),
}
