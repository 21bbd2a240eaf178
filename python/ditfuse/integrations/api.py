"""`accelerate`, `restore` and `explain`."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch import nn

from ditfuse.integrations import families, slots  # noqa: F401  (families registers the fusions)
from ditfuse.integrations.fusion import FUSIONS, Fusion, Mark, unknown_processor
from ditfuse.integrations.report import Entry, Report
from ditfuse.integrations.sources import recognises

Target = TypeVar("Target")


def accelerate(model_or_pipeline: Target) -> Target:
    """Gives every module that ditfuse knows a fused forward, in place, and returns the argument.

    Classes, weights, hooks and attention processors stay as they are. Each call checks that fusing
    is still safe, and otherwise runs the stock code; `explain` says where and why.
    """
    for _, module, parent in _walk("accelerate", model_or_pipeline):
        fusion = None if slots.is_installed(module) else _choose(module, parent)
        if fusion and recognises(fusion.source.name, type(module)) and slots.can_install(module):
            slots.install(module, fusion.forward, Mark(module, fusion.name))
    report = explain(model_or_pipeline)
    if not report.fused:
        kind = type(model_or_pipeline).__name__
        warnings.warn(
            f"ditfuse.accelerate fused nothing in this {kind}.\n{report}",
            RuntimeWarning,
            stacklevel=2,
        )
    return model_or_pipeline


def restore(model_or_pipeline: Target) -> Target:
    """Undoes `accelerate`, keeping whatever was added since, and returns the argument."""
    for _, module, _ in _walk("restore", model_or_pipeline):
        slots.uninstall(module)
    return model_or_pipeline


def explain(model_or_pipeline: Any) -> Report:
    """What a call would run fused at this moment, what it would not, and why. Print the result."""
    entries = []
    blocks: set[str] = set()
    for path, module, parent in _walk("explain", model_or_pipeline):
        kind = type(module).__name__
        blocks.update(getattr(module, "_repeated_blocks", None) or ())
        mark = vars(module).get(slots.MARK)
        fusion = FUSIONS[mark.name] if mark else _choose(module, parent)
        if fusion:
            entries.append(Entry(path, kind, _reason(module, fusion)))
        elif hasattr(module, "processor") and hasattr(module, "set_processor"):
            entries.append(Entry(path, kind, unknown_processor(module)))
        elif kind in blocks:
            entries.append(Entry(path, kind, "ditfuse has no fused form of this block"))
    return Report(tuple(entries))


def _reason(module: nn.Module, fusion: Fusion) -> str | None:
    if slots.is_installed(module):
        return fusion.obstacle(module)
    if not slots.can_install(module):
        return "its forward was replaced by code that ditfuse cannot get under"
    return fusion.obstacle(module) or "accelerate has not been called on it"


def _choose(module: nn.Module, parent: nn.Module | None) -> Fusion | None:
    """The fusion for the module's class and processor, preferring one whose source is unchanged."""
    if type(module).__module__.startswith("ditfuse."):
        return None
    processor = type(getattr(module, "processor", None))
    candidates = [
        fusion
        for fusion in FUSIONS.values()
        if fusion.source.claims(type(module)) and fusion.applies(module, parent)
    ]
    # One attention class may serve many models, and then only the processor tells them apart.
    if len({fusion.processor for fusion in candidates}) > 1:
        candidates = [f for f in candidates if f.processor and f.processor.claims(processor)]
    unchanged = [fusion for fusion in candidates if recognises(fusion.source.name, type(module))]
    return next(iter(unchanged or candidates), None)


def _walk(caller: str, target: Any) -> Iterator[tuple[str, nn.Module, nn.Module | None]]:
    """The path, module and parent of every module, once each."""
    modules: dict[str, nn.Module] = {}
    seen: set[nn.Module] = set()
    for prefix, model in _models(caller, target).items():
        for path, module in model.named_modules(memo=seen, prefix=prefix):
            yield path, module, modules.get(path.rpartition(".")[0])
            modules[path] = module


def _models(caller: str, target: Any) -> dict[str, nn.Module]:
    if isinstance(target, nn.Module):
        return {"": target}
    # diffusers' pipelines have components, and those of transformers one model.
    parts = getattr(target, "components", None)
    if not isinstance(parts, Mapping):
        parts = {"model": getattr(target, "model", None)}
    models = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    if not models:
        raise ValueError(
            f"ditfuse.{caller}: model_or_pipeline must be a torch.nn.Module or a pipeline that "
            f"holds one, got {type(target).__name__}"
        )
    return models
