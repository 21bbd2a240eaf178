"""`accelerate`, `restore` and `explain`."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from ditfuse.integrations import families, slots  # noqa: F401  (families registers the fusions)
from ditfuse.integrations.fusion import FUSED, IN_PRODUCT, Fusion, choose, unknown_processor
from ditfuse.integrations.modules import models_of, repeated_blocks, walk
from ditfuse.integrations.report import Entry, Report
from ditfuse.integrations.sources import recognises

Target = TypeVar("Target")


def accelerate(model_or_pipeline: Target) -> Target:
    """Gives every module that ditfuse knows a fused forward, in place, and returns the argument.

    Classes, weights, hooks and attention processors stay as they are. Each call checks that fusing
    is still safe, and otherwise runs the stock code; `explain` says where and why.
    """
    models = models_of("accelerate", model_or_pipeline)
    for _, module, parent in walk(models):
        mark, fusion = slots.mark_of(module), choose(module, parent)
        if mark and slots.reaches_ours(module, mark) and fusion in (None, mark.fusion):
            mark.outcome = None
        elif fusion and recognises(fusion.source.name, type(module)):
            slots.install(module, fusion).outcome = None
    _warn_if_little_is_fused(type(model_or_pipeline).__name__, models)
    return model_or_pipeline


def restore(model_or_pipeline: Target) -> Target:
    """Undoes `accelerate`, keeping whatever was added since, and returns the argument."""
    for _, module, _ in walk(models_of("restore", model_or_pipeline)):
        slots.uninstall(module)
    return model_or_pipeline


def explain(model_or_pipeline: Any) -> Report:
    """What runs fused, what does not, and why. Print the result.

    For a module that has been called since `accelerate`, this is what its last call did. For any
    other it is what a call would do now.
    """
    return Report(tuple(entry for _, entry in _entries(models_of("explain", model_or_pipeline))))


def _warn_if_little_is_fused(kind: str, models: Mapping[str, nn.Module]) -> None:
    entries = dict(_entries(models))
    fused = {module for module, entry in entries.items() if entry.reason is None}
    blocks = [block for model in models.values() for block in repeated_blocks(model)]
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
    bypassed: set[nn.Module] = set()
    weights: dict[nn.Module | None, torch.Tensor | None] = {}
    for path, module, parent in walk(models):
        # A module without weights computes where, and in the dtype that, its parent does.
        weights[module] = next(module.parameters(), weights.get(parent))
        mark = slots.mark_of(module)
        fusion = mark.fusion if mark else choose(module, parent)
        outcome: object
        if fusion:
            # A fused parent does this module's work in its own kernel, and never calls it.
            outcome = FUSED if module in bypassed else _outcome(module, fusion, weights[module])
            if outcome is FUSED:
                bypassed.update(getattr(module, name, None) for name in fusion.bypasses)  # type: ignore[misc]
        elif hasattr(module, "processor") and hasattr(module, "set_processor"):
            outcome = unknown_processor(module)
        elif module in blocks:
            outcome = "ditfuse has no fused form of this block"
        else:
            continue
        reason = outcome if isinstance(outcome, str) else None
        yield module, Entry(path, type(module).__name__, reason, outcome is IN_PRODUCT)


def _outcome(module: nn.Module, fusion: Fusion, weight: torch.Tensor | None) -> object:
    """FUSED, IN_PRODUCT, or the reason for running stock."""
    mark = slots.mark_of(module)
    if mark is None:
        return fusion.obstacle(module) or "accelerate has not been called on it"
    if not slots.reaches_ours(module, mark):
        return "its forward was replaced by code that has not called ditfuse's"
    if isinstance(mark.outcome, str):
        return mark.outcome
    if mark.outcome is not None:
        # FSDP and layerwise casting give the weights their usual type only during a call.
        return fusion.obstacle(module, weights=False) or mark.outcome
    reason = fusion.obstacle(module) or (None if weight is None else fusion.input_obstacle(weight))
    with torch.no_grad():
        return reason or (IN_PRODUCT if fusion.in_product(module) else FUSED)
