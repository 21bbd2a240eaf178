"""The steps between the convolutions of a VAE or a UNet, on images and videos [N, C, *space].

Every weight and bias here is [C], or [N, C] with a row for each sample.
"""

from torch import Tensor

from ditfuse import reference
from ditfuse._core.broadcasting import Axes
from ditfuse._core.checks import Checks, result_like
from ditfuse._core.define import define
from ditfuse._core.images import empty_channels_last, empty_images_like
from ditfuse._core.spec import FIRST, Arguments, Gradient, Sharding, Spec

Maybe = Tensor | None

MAX_FACTOR = 1024
"""Of `upsample_nearest`, along each axis."""


def _check_images(op: str, input: Tensor, **parameters: Maybe) -> Checks:
    checks = Checks(op, "input", input)
    checks.floats(input=input)
    if not 3 <= input.dim() <= 5:
        checks.fail(f"input must be [N, C, ...] of 3 to 5 axes, got {list(input.shape)}")
    checks.floats(**parameters)
    samples, channels = input.shape[:2]
    for name, parameter in parameters.items():
        if parameter is None:
            continue
        own = list(parameter.shape)
        rows_fit = len(own) == 1 or (len(own) == 2 and (own[0] == 1 or own[0] == samples))
        if not rows_fit or own[-1] != channels:
            checks.fail(
                f"{name} must have shape [{channels}] or [{samples}, {channels}], got {own}"
            )
    return checks


def _group_norm_fake(
    input: Tensor, num_groups: int, eps: float, silu: bool, **parameters: Maybe
) -> Tensor:
    checks = _check_images("group_norm", input, **parameters)
    if num_groups < 1 or input.shape[1] % num_groups != 0:
        checks.fail(
            f"num_groups must be 1 or more and divide input's {input.shape[1]} channels, "
            f"got {num_groups}"
        )
    checks.eps(eps)
    return empty_images_like(input)


def _rmsnorm_fake(input: Tensor, eps: float, silu: bool, **parameters: Maybe) -> Tensor:
    _check_images("channel_rmsnorm", input, **parameters).eps(eps)
    return empty_channels_last(input)


def _add_fake(input: Tensor, bias: Maybe, residual: Maybe, scale: float) -> Tensor:
    checks = _check_images("bias_residual_add", input, bias=bias)
    checks.floats(residual=residual)
    checks.shape("residual", residual, input.shape)
    return empty_channels_last(input)


def _upsample_fake(input: Tensor, height: int, width: int, frames: int) -> Tensor:
    checks = _check_images("upsample_nearest", input)
    factors, lacking = [frames, height, width], 5 - input.dim()
    if not all(1 <= f <= (1 if i < lacking else MAX_FACTOR) for i, f in enumerate(factors)):
        checks.fail(
            f"frames, height and width must be from 1 to {MAX_FACTOR}, and 1 for an axis that "
            f"input lacks, got {factors} for {list(input.shape)}"
        )
    space = [size * f for size, f in zip(input.shape[2:], factors[lacking:], strict=True)]
    return empty_channels_last(input, (*input.shape[:2], *space))


def _operand_axes(call: Arguments, name: str, rank: int, axis: int) -> Axes:
    own = len(call[name].shape)
    return [1] if own == 1 else list(range(own))


def _group_norm_gradient(name: str, operand: Tensor) -> Tensor:
    return empty_images_like(operand) if name == "input" else result_like(operand)


_BY_SAMPLE = Sharding(lambda call, rank: [0], _operand_axes)

_group_norm = define(
    Spec(
        name="group_norm",
        fake=_group_norm_fake,
        reference=reference.group_norm,
        sharding=_BY_SAMPLE,
        gradient=Gradient(
            {"input": FIRST, "weight": FIRST, "bias": FIRST}, empty=_group_norm_gradient
        ),
    )
)
_rmsnorm = define(
    Spec(
        name="channel_rmsnorm",
        fake=_rmsnorm_fake,
        reference=reference.channel_rmsnorm,
        sharding=_BY_SAMPLE,
    )
)
_add = define(
    Spec(
        name="bias_residual_add",
        fake=_add_fake,
        reference=reference.bias_residual_add,
        sharding=_BY_SAMPLE,
    )
)
_upsample = define(
    Spec(
        name="upsample_nearest",
        fake=_upsample_fake,
        reference=reference.upsample_nearest,
        sharding=_BY_SAMPLE,
    )
)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Maybe = None,
    bias: Maybe = None,
    eps: float = 1e-5,
    *,
    silu: bool = False,
    input_bias: Maybe = None,
    out: Maybe = None,
) -> Tensor:
    """`F.group_norm` of `input + input_bias`, then SiLU if asked, rounded once.

    The result is channels-last if the input is, and otherwise contiguous.
    """
    if out is None:
        return _group_norm.call(input, num_groups, weight, bias, eps, silu, input_bias)
    _group_norm.out.call(input, num_groups, weight, bias, eps, silu, input_bias, out)
    return out


def channel_rmsnorm(
    input: Tensor,
    weight: Maybe = None,
    bias: Maybe = None,
    eps: float = 1e-6,
    *,
    silu: bool = False,
    input_bias: Maybe = None,
    out: Maybe = None,
) -> Tensor:
    """The RMS norm of `input + input_bias` over axis 1, then SiLU if asked. It is channels-last."""
    if out is None:
        return _rmsnorm.call(input, weight, bias, eps, silu, input_bias)
    _rmsnorm.out.call(input, weight, bias, eps, silu, input_bias, out)
    return out


def bias_residual_add(
    input: Tensor,
    bias: Maybe = None,
    residual: Maybe = None,
    scale: float = 1.0,
    *,
    out: Maybe = None,
) -> Tensor:
    """`(input + bias + residual) * scale`, in the input's dtype and channels-last."""
    if out is None:
        return _add.call(input, bias, residual, scale)
    _add.out.call(input, bias, residual, scale, out)
    return out


def upsample_nearest(input: Tensor, height: int = 2, width: int = 2, frames: int = 1) -> Tensor:
    """Repeats every position by these factors. The result is channels-last."""
    return _upsample.call(input, height, width, frames)
