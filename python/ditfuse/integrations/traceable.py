"""Which modules go to the rewriter, and the forward that sends them there.

Dynamo is imported only at the first such call, by `tracing`.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ditfuse._core.extension import device_problem
from ditfuse._core.torch_private import has_hooks, is_compiled, is_recording
from ditfuse.integrations import slots
from ditfuse.integrations.modules import is_composite, repeated_blocks
from ditfuse.integrations.outcomes import note_outcome
from ditfuse.integrations.slots import MARK, Mark

HOLDS_BLOCKS = "it holds repeated blocks, which are fused one by one"
_RECORDED = "it was called while something else was tracing or transforming it"


def blocks_to_trace(model: nn.Module) -> set[nn.Module]:
    """The repeated blocks, and the convolutional networks that hold none but convolutional ones.

    A model without either is a stack of one block, or is a block itself.
    """
    lists = [
        (owner, [item for item in items.children() if is_composite(item)])
        for owner in model.modules()
        for items in owner.children()
        if isinstance(items, nn.ModuleList)
    ]
    # A UNet often wraps each transformer block in a convolutional one, in a list of its own.
    wrapped = {
        item
        for owner, items in lists
        if owner is not model and is_convolutional(owner)
        for item in items
        if not is_convolutional(item)
    }
    parts = {part for block in wrapped for child in block.children() for part in child.modules()}
    blocks = (repeated_blocks(model) | wrapped) - parts
    blocks = {block for block in blocks if not is_convolutional(block)}
    blocks |= set(_convolutional_networks(model, blocks))
    single = {items[0] for _, items in lists if len(items) == 1}
    return blocks or single or ({model} if is_composite(model) else set())


def _convolutional_networks(parent: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """The largest ones, such as a VAE's decoder, because the layout changes at a graph's ends."""
    for module in parent.children():
        if module in blocks or not _has_image_kernel(module):
            continue
        is_network = is_composite(module) and is_convolutional(module)
        if is_network and _has_forward(module) and blocks.isdisjoint(module.modules()):
            yield module
        else:
            yield from _convolutional_networks(module, blocks)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _has_image_kernel(module: nn.Module) -> bool:
    """Whether it has a norm of images, or an upsampler that holds a convolution."""
    names = ((part, type(part).__name__) for part in module.modules())
    return any(
        "GroupNorm" in name or "RMS" in name or ("Upsample" in name and is_composite(part))
        for part, name in names
    )


def why_not_whole(module: nn.Module, blocks: set[nn.Module]) -> str | None:
    """Why the module is not worth a graph of its own, if it is not."""
    inner = [part for part in module.modules() if part in blocks and part is not module]
    if not is_convolutional(module):
        return HOLDS_BLOCKS if inner else None
    if not all(map(is_convolutional, inner)):
        return HOLDS_BLOCKS
    if not _has_image_kernel(module):
        return "it is convolutional, and has no GroupNorm or RMS norm to fuse"
    return None


def is_convolutional(module: nn.Module) -> bool:
    """A transformer's block may hold a convolution too, but a pointwise or a depthwise one."""
    # A lazy module's weight has no shape yet.
    weights = [weight for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
    matrices = sum(weight.numel() for weight in weights if weight.dim() == 2)
    filters = [weight for weight in weights if weight.dim() > 3]
    full = [w for w in filters if w.shape[1] > 1 and math.prod(w.shape[2:]) > 1]
    return (
        sum(weight.numel() for weight in full) > matrices
        or sum(weight.numel() for weight in filters) > 10 * matrices
        or any(isinstance(part, nn.GroupNorm) for part in module.modules())
    )


def obstacle(module: nn.Module) -> str | None:
    """Why a graph cannot stand in for the module now. It would skip Python that has to run."""
    for path, part in module.named_modules():
        if part is not module and (has_hooks(part) or slots.is_wrapped(part)):
            return f"its {path} has hooks"
        if part is not module and is_compiled(part):
            return f"its {path} is compiled"
    return None


def input_obstacle(module: nn.Module, inputs: Iterable[Any]) -> str | None:
    tensors = (x for x in (*inputs, *module.parameters()) if isinstance(x, Tensor))
    x = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    if x is None or x.is_meta:
        return "it has no values to check a rewritten graph on"
    if x.dtype == torch.float64:
        return "ditfuse has no kernels for float64"
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return "it was first called inside the capture of a CUDA graph"
    return device_problem(x.device)


def call(module: nn.Module, args: Any, kwargs: Any, declined: str | None = None) -> Any:
    """Runs a marked module that no hand-written forward serves. `declined` says why one did not."""
    if is_recording():
        note_outcome(module, declined or _RECORDED)
    elif module.__dict__[MARK].place is None:
        note_outcome(module, declined)
    else:
        from ditfuse.integrations import tracing

        return tracing.run(module, args, kwargs, declined)
    return slots.stock_forward(type(module))(module, *args, **kwargs)


class TracedFusion:
    """Takes the place of a Fusion in the mark of a module that has no hand-written forward."""

    is_hand_written = False

    def __init__(self, cls: Any, make_forward: Callable[[], Any]) -> None:
        self._class = cls
        self.forward = slots.as_forward(make_forward, cls.__name__, inspect.signature(cls.forward))

    def __reduce__(self) -> tuple[Any, ...]:
        return traced_fusion, (self._class,)


@functools.lru_cache(maxsize=1024)
def traced_fusion(cls: type) -> TracedFusion:
    """Pickles refer to this function."""
    return TracedFusion(cls, _make_forward)


def _make_forward() -> Callable[..., Any]:
    def forward(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = owner.get() if isinstance(owner, Mark) else owner
        if torch.compiler.is_dynamo_compiling() or MARK not in module.__dict__:
            return slots.stock_forward(type(module))(module, *args, **kwargs)
        return call(module, args, kwargs)

    return forward
