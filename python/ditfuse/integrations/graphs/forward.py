"""The forward that `cuda_graphs=True` gives a denoiser, and what `explain` says of it."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ditfuse._core.torch_private import is_recording
from ditfuse.integrations import slots, traceable
from ditfuse.integrations.graphs import cache, recorder
from ditfuse.integrations.report import Entry
from ditfuse.integrations.slots import MARK, Mark

_NOT_ON_CUDA = "it is not on a CUDA device"


def denoisers(models: Mapping[str, nn.Module]) -> set[nn.Module]:
    """A lone model, or those of a pipeline's that run at every step."""
    pattern = "^$|^model$|transformer|unet|controlnet|prior$"
    return {model for name, model in models.items() if re.search(pattern, name)}


class GraphedFusion(traceable.TracedFusion):
    """Where no graph is replayed, the model runs as it does with a TracedFusion."""

    def __reduce__(self) -> tuple[Any, ...]:
        return graphed_fusion, (self._class,)


@functools.lru_cache(maxsize=1024)
def graphed_fusion(cls: type) -> GraphedFusion:
    """Pickles refer to this function."""
    return GraphedFusion(cls, _make_forward)


def _make_forward() -> Callable[..., Any]:
    def forward(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        model = owner.get() if isinstance(owner, Mark) else owner
        if torch.compiler.is_dynamo_compiling() or MARK not in model.__dict__:
            return slots.stock_forward(type(model))(model, *args, **kwargs)
        return _call(model, args, kwargs)

    return forward


def _device(model: nn.Module) -> torch.device | None:
    weight: Tensor | None = next(model.parameters(), None)
    return weight.device if weight is not None and recorder.Recorder.serves(weight.device) else None


def _call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    mark, device, step = vars(model)[MARK], _device(model), functools.partial(traceable.call, model)
    if device is None:
        mark.graphs = None
    if device is None or is_recording() or recorder.Recorder.is_capturing():
        return step(args, kwargs)
    graphs = mark.graphs
    if graphs is None or graphs.recorder.device != device:
        graphs = mark.graphs = cache.GraphCache(recorder.Recorder(device))
    return graphs.call(model, step, (args, kwargs))


def entry(path: str, model: nn.Module, mark: Mark) -> Entry:
    kind, graphs = type(model).__name__, mark.graphs
    if graphs is None:
        reason = traceable.obstacle(model) or (None if _device(model) else _NOT_ON_CUDA)
        return Entry(path, kind, reason or "it has not been called yet")
    held = f"replayed; {len(graphs.graphs)} of at most {cache.MAX_GRAPHS} graphs"
    return Entry(path, kind, graphs.reason, detail=None if graphs.reason else held)
