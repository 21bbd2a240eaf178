"""Draws shapes, layouts and tensors with Hypothesis, for the `draw` functions of `specs`."""

import torch
from hypothesis import strategies as st

from support.call import DTYPES

SIZES = st.sampled_from([2, 3, 1, 4, 6, 2, 3, 5, 12, 2, 3, 0])
WIDTHS = st.one_of(
    st.integers(1, 40).map(lambda n: 8 * n),
    st.sampled_from([512, 1152, 1536, 3072, 3420, 5120]),
    st.integers(0, 70),
    st.integers(71, 1200),
)
INTEGERS = [torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8]


class Drawer:
    """Draws the tensors of one call.

    If `vectorizable` is set, their dtypes and alignments suit the vectorized kernels.
    """

    def __init__(self, draw, device):
        self.draw = draw
        self.device = device
        self.vectorizable = draw(st.booleans())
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
        """Copies values to random strides and offset. Unless `writable`, may broadcast an axis."""
        rank = values.dim()
        order = list(range(rank))
        if self.pick(False, False, True):
            movable = order[:-1] if self.vectorizable else order
            order[: len(movable)] = self.draw(st.permutations(movable))
        strides, step = [0] * rank, 1 if self.vectorizable else self.pick(1, 1, 1, 2)
        for axis in reversed(order):
            strides[axis] = step
            gap = self.pick(0, 0, 8) if self.vectorizable else self.pick(0, 0, 1, 4)
            step *= max(values.shape[axis], 1) + (gap if axis == order[-1] else min(gap, 1))
        offset = self.pick(0, 8) if self.vectorizable else self.pick(0, 0, 1, 4)
        storage = torch.full((offset + step,), 77, dtype=values.dtype, device=self.device)
        tensor = storage.as_strided(values.shape, strides, offset).copy_(values)
        if rank and values.numel() and not writable and self.pick(*[False] * 7, True):
            axis = self.draw(st.integers(0, rank - 1))
            tensor = tensor.narrow(axis, 0, 1).expand(values.shape)
        return tensor

    def tensor(self, shape, dtypes=None):
        dtypes = dtypes or (
            [self.dtype] if self.vectorizable else [self.dtype, self.dtype, *DTYPES]
        )
        return self.lay_out(torch.randn(shape, generator=self.generator).to(self.pick(*dtypes)))

    def parameter(self, shape):
        return self.tensor(shape, [self.dtype, torch.float32] if self.vectorizable else DTYPES)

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
