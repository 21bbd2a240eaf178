"""An FP8 activation on its way from the kernel that made it to the Linear layers that read it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Fp8Activation:
    """Only forwards of ours are given one; see `fp8_inputs`."""

    data: Tensor
    scale: Tensor
    dtype: torch.dtype
    """That of the tensor it stands for, and so of a Linear's result."""

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    def __getitem__(self, rows: Any) -> "Fp8Activation":
        return Fp8Activation(self.data[rows], self.scale[rows], self.dtype)


Activation = Tensor | Fp8Activation


def dequantized(x: Any) -> Any:
    """For stock code, which a fused forward may leave a call to after its input was quantised."""
    return (x.data.float() * x.scale).to(x.dtype) if isinstance(x, Fp8Activation) else x
