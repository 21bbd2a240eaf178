"""`accelerate`, `restore` and `explain`."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from ditfuse.integrations import families, slots, traceable  # noqa: F401  (families registers)
from ditfuse.integrations.families.fp8_linear import product_drawback
from ditfuse.integrations.fp8_inputs import is_fp8
from ditfuse.integrations.fusion import Fusion, choose, unknown_processor
from ditfuse.integrations.graphs import forward as cuda_graph
from ditfuse.integrations.modules import is_composite, models_of, repeated_blocks, walk
from ditfuse.integrations.outcomes import FUSED, IN_PRODUCT, Traced
from ditfuse.integrations.report import Entry, Report
from ditfuse.integrations.sources import recognises
from ditfuse.integrations.watch import unwatch, watch

Target = TypeVar("Target")

_PENDING = object()
_REPLACED = "its forward was replaced by code that has not called ditfuse's"
_NOT_TRACED = "it has no hand-written forward, and `accelerate` has not been asked to trace it"
_IN_HAND_WRITTEN = "it has no hand-written forward, and the module around it is not traced"


def accelerate(
    model_or_pipeline: Target, *, trace: bool = True, cuda_graphs: bool = False
) -> Target:
    """Gives a model's or a pipeline's modules fused forwards, in place, and returns the argument.

    A block with no hand-written forward is traced and rewritten at its first call, unless `trace`
    is false. Classes, weights, hooks and attention processors stay as they are. Each call checks
    that fusing is still safe, and otherwise runs the stock code; `explain` says where and why.

    With `cuda_graphs`, a denoiser's step is replayed as a CUDA graph wherever that is safe.
    """
    models = models_of("accelerate", model_or_pipeline)
    places = _places_to_trace(models) if trace else {}
    graphed = cuda_graph.denoisers(models) if cuda_graphs else set()
    for _, module, parent in walk(models):
        watch(module)
        mark, fusion, place = (
            slots.mark_of(module),
            _hand_written(module, parent),
            places.get(module),
        )
        if fusion is None and mark and isinstance(mark.fusion, Fusion):
            fusion = mark.fusion  # Its processor or its class may change back.
        if fusion is None and place is None and module not in graphed:
            slots.uninstall(module)
            continue
        fusion_of = cuda_graph.graphed_fusion if module in graphed else traceable.traced_fusion
        chosen = fusion or fusion_of(type(module))  # type: ignore[arg-type]
        if not (mark and mark.fusion is chosen and slots.reaches_ours(module, mark)):
            mark = slots.install(module, chosen)
        mark.place, mark.outcome, mark.graphs = place, None, None
    _warn_if_little_is_fused(type(model_or_pipeline).__name__, models)
    return model_or_pipeline


def _hand_written(module: nn.Module, parent: nn.Module | None) -> Fusion | None:
    fusion = choose(module, parent)
    return fusion if fusion and recognises(fusion.source.name, type(module)) else None


def _places_to_trace(models: Mapping[str, nn.Module]) -> dict[nn.Module, str]:
    """The blocks, and their parts, which are traced by themselves when a block cannot be."""
    blocks = {block for model in models.values() for block in traceable.blocks_to_trace(model)}
    in_block: set[nn.Module | None] = set()
    served: set[nn.Module | None] = set()
    places = {}
    for path, module, parent in walk(models):
        if module not in blocks and parent not in in_block:
            continue
        in_block.add(module)
        has_forward = _hand_written(module, parent) is not None
        if has_forward or parent in served:
            served.add(module)
        # A hand-written forward has seen to its children, but for an attention that it cannot know.
        is_wanted = has_forward or parent not in served or hasattr(module, "processor")
        # Nor is there a graph to fall back on for a VAE's caches.
        is_wanted &= not (has_forward and traceable.is_convolutional(module))
        if is_wanted and is_composite(module) and not traceable.why_not_whole(module, blocks):
            places[module] = re.sub(r"\b\d+\b", "", path)
    return places


def restore(model_or_pipeline: Target) -> Target:
    """Undoes `accelerate`, keeping whatever was added since, and returns the argument."""
    for _, module, _ in walk(models_of("restore", model_or_pipeline)):
        slots.uninstall(module)
        unwatch(module)
    return model_or_pipeline


def explain(model_or_pipeline: Any) -> Report:
    """What runs fused, what does not, and why. Print the result.

    For a module that has been called since `accelerate`, this is what its last call did. For any
    other it is what a call would do now.
    """
    models = models_of("explain", model_or_pipeline)
    steps = [
        cuda_graph.entry(path, module, mark)
        for path, module, _ in walk(models)
        if (mark := slots.mark_of(module)) and isinstance(mark.fusion, cuda_graph.GraphedFusion)
    ]
    return Report(tuple(entry for _, entry in _entries(models)), tuple(steps))


def _warn_if_little_is_fused(kind: str, models: Mapping[str, nn.Module]) -> None:
    entries = dict(_entries(models))
    fused = {module for module, entry in entries.items() if entry.reason is None}
    blocks = [block for model in models.values() for block in repeated_blocks(model)]
    graphs = [module for module, entry in entries.items() if entry.pending]
    fused.update(part for module in graphs for part in module.modules())
    if fused and (not blocks or any(fused.intersection(block.modules()) for block in blocks)):
        return
    where = f"the repeated blocks of this {kind}" if fused else f"this {kind}"
    warnings.warn(
        f"ditfuse.accelerate fused nothing in {where}.\n{Report(tuple(entries.values()))}",
        RuntimeWarning,
        stacklevel=3,
    )


def _entries(models: Mapping[str, nn.Module]) -> Iterator[tuple[nn.Module, Entry]]:
    blocks = {block for model in models.values() for block in repeated_blocks(model)}
    traced = {block for model in models.values() for block in traceable.blocks_to_trace(model)}
    bypassed: set[nn.Module] = set()
    served: set[nn.Module | None] = set()  # those with a hand-written forward, and their parts
    graphs: dict[nn.Module | None, object] = {}  # the outcome of the traced module around each
    weights: dict[nn.Module | None, torch.Tensor | None] = {}
    for path, module, parent in walk(models):
        # A module without weights computes where, and in the dtype that, its parent does.
        weights[module] = next(module.parameters(), weights.get(parent))
        mark, around = slots.mark_of(module), graphs.get(parent)
        if mark and mark.place is None and isinstance(mark.fusion, cuda_graph.GraphedFusion):
            mark = None  # It is there for the CUDA graphs alone.
        fusion = mark.fusion if mark else choose(module, parent)
        if parent in served or (mark and isinstance(fusion, Fusion)):
            served.add(module)
        outcome: object = None
        if is_fp8(module) and isinstance(fusion, Fusion):
            outcome = _fp8_outcome(module, fusion, is_in_graph=isinstance(around, Traced))
        elif isinstance(around, Traced):
            is_absorbed = isinstance(fusion, Fusion) and type(module) in around.absorbed
            if is_absorbed and not is_composite(module):
                outcome = FUSED
        elif isinstance(fusion, Fusion):
            # A fused parent does this module's work in its own kernel, and never calls it.
            outcome = FUSED if module in bypassed else _outcome(module, fusion, weights[module])
            if outcome is FUSED:
                bypassed.update(getattr(module, name, None) for name in fusion.bypasses)  # type: ignore[misc]
        elif mark:
            # The parts of a block are of interest only once they have been called by themselves.
            is_part = not (module in traced or module in blocks or hasattr(module, "processor"))
            if around is not _PENDING and not (is_part and mark.outcome is None):
                outcome = _traced_outcome(module, mark)
        elif hasattr(module, "processor") and hasattr(module, "set_processor"):
            outcome = unknown_processor(module)
        elif module in blocks and around is not _PENDING:
            outcome = traceable.why_not_whole(module, blocks) or _unmarked_reason(
                module, parent in served
            )
        is_graph = isinstance(outcome, Traced) or outcome is _PENDING
        graphs[module] = outcome if is_graph else around
        if outcome is not None:
            yield module, _entry(path, module, outcome)


def _unmarked_reason(block: nn.Module, is_in_hand_written: bool) -> str:
    if any(slots.mark_of(part) and is_composite(part) for part in block.modules()):
        return traceable.HOLDS_BLOCKS
    return _IN_HAND_WRITTEN if is_in_hand_written else _NOT_TRACED


def _entry(path: str, module: nn.Module, outcome: object) -> Entry:
    kind = type(module).__name__
    if isinstance(outcome, Traced):
        return Entry(path, kind, None, in_product=not outcome.kernels, detail=str(outcome))
    reason = outcome if isinstance(outcome, str) else None
    detail = product_drawback(module) if reason is None and is_fp8(module) else None
    return Entry(path, kind, reason, outcome is IN_PRODUCT, outcome is _PENDING, detail)


def _fp8_outcome(linear: nn.Module, fusion: Fusion, is_in_graph: bool) -> object:
    outcome = _outcome(linear, fusion, next(linear.parameters()))
    # The block's entry lists the kernels that quantise this layer's input.
    return IN_PRODUCT if is_in_graph and outcome is FUSED else outcome


def _traced_outcome(module: nn.Module, mark: slots.Mark) -> object:
    if not slots.reaches_ours(module, mark):
        return _REPLACED
    if isinstance(mark.outcome, str):
        return mark.outcome
    if mark.outcome is not None:
        return traceable.obstacle(module) or mark.outcome
    return traceable.obstacle(module) or traceable.input_obstacle(module, ()) or _PENDING


def _outcome(module: nn.Module, fusion: Fusion, weight: torch.Tensor | None) -> object:
    mark = slots.mark_of(module)
    if mark is None:
        return fusion.obstacle(module) or "accelerate has not been called on it"
    if not slots.reaches_ours(module, mark):
        return _REPLACED
    if isinstance(mark.outcome, (str, Traced)):
        return _traced_outcome(module, mark)
    # FSDP and layerwise casting give the weights their usual type only during a call.
    reason = fusion.obstacle(module, weights=mark.outcome is None)
    if reason and mark.place is not None:
        can_trace = not (traceable.obstacle(module) or traceable.input_obstacle(module, ()))
        return _PENDING if can_trace else reason
    if mark.outcome is not None:
        return reason or mark.outcome
    reason = reason or (None if weight is None else fusion.input_obstacle(weight))
    with torch.no_grad():
        return reason or (IN_PRODUCT if fusion.in_product(module) else FUSED)
