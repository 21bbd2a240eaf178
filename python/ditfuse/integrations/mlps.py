"""Runs a block's MLP layer by layer, so that it can take FP8 and its input can be freed early."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ditfuse._core.torch_private import attribute, is_compiled
from ditfuse.integrations.formulas import SILU, Formula
from ditfuse.integrations.fp8_inputs import Fp8, activate_for, is_fp8, wanted_by
from ditfuse.integrations.quantized import Activation
from ditfuse.integrations.sources import Source, TorchSource
from ditfuse.ops.activation import gelu, silu_mul

PROJECTED_GELU = Source("GELU", "forward", "gelu")
SWIGLU = Formula("a plain SwiGLU", (Source("Flux2SwiGLU"),), lambda layer: SILU.fits(layer.gate_fn))

_GELU = Formula("a Linear and GELU", (PROJECTED_GELU,), lambda layer: "gelu" not in layer.__dict__)
_NO_DROPOUT = Formula(
    "an idle Dropout", (TorchSource(nn.Dropout),), lambda layer: layer.p == 0 or not layer.training
)
_GELU_MLP = Formula(
    "a FeedForward with GELU",
    (Source("FeedForward"),),
    lambda mlp: len(mlp.net) == 3 and _GELU.fits(mlp.net[0]) and _NO_DROPOUT.fits(mlp.net[1]),
)
_SWIGLU_MLP = Formula(
    "a FeedForward with SwiGLU", (Source("Flux2FeedForward"),), lambda mlp: SWIGLU.fits(mlp.act_fn)
)


def plan(mlp: Any) -> tuple[Fp8, Callable[[Activation], Any], Callable[[Any], Tensor]]:
    """What the MLP wants of its input (see `fp8_inputs`), and its two halves.

    Memory peaks in the second, so the caller should drop the input before it.
    """
    layers = attribute(mlp, "net")
    if isinstance(layers, nn.ModuleList) and _GELU_MLP.fits(mlp) and not is_compiled(mlp):
        up: Any
        up, _, down = layers
        if not is_fp8(down):
            return None, up, down
        return (
            wanted_by(up.proj),
            lambda x: activate_for(down, gelu, up.proj(x), approximate=up.approximate),
            down,
        )
    if is_fp8(attribute(mlp, "linear_out")) and _SWIGLU_MLP.fits(mlp):
        return (
            wanted_by(mlp.linear_in),
            lambda x: activate_for(mlp.linear_out, silu_mul, *mlp.linear_in(x).chunk(2, -1)),
            mlp.linear_out,
        )
    return None, mlp, lambda result: result
