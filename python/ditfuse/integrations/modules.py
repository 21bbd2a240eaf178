"""Finds the modules of a model or a pipeline, and its repeated blocks."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def models_of(caller: str, target: Any) -> dict[str, nn.Module]:
    """The module itself, or a pipeline's models by name."""
    if isinstance(target, nn.Module):
        return {"": target}
    # diffusers' pipelines have components, and those of transformers one model.
    components = getattr(target, "components", None)
    is_pipeline = isinstance(components, Mapping)
    parts: Any = components if is_pipeline else {"model": getattr(target, "model", None)}
    models = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    if models:
        return models
    kind = type(target).__name__
    if is_pipeline:
        cure = "call its load_components()" if hasattr(target, "load_components") else "load one"
        raise ValueError(f"ditfuse.{caller}: this {kind} has no model loaded; {cure} first")
    raise ValueError(
        f"ditfuse.{caller}: model_or_pipeline must be a torch.nn.Module or a pipeline that "
        f"holds one, got {kind}"
    )


def walk(models: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module, nn.Module | None]]:
    """The path, module and parent of every module, once each, parents first."""
    modules: dict[str, nn.Module] = {}
    seen: set[nn.Module] = set()
    for prefix, model in models.items():
        for path, module in model.named_modules(memo=seen, prefix=prefix):
            yield path, module, modules.get(path.rpartition(".")[0])
            modules[path] = module


def repeated_blocks(model: nn.Module) -> set[nn.Module]:
    """The blocks that the model declares, and the composite modules that it holds several of."""
    declared = {
        name for m in model.modules() for name in getattr(m, "_repeated_blocks", None) or ()
    }
    lists = [
        [item for item in module.children() if is_composite(item)]
        for module in model.modules()
        if isinstance(module, _CONTAINERS)
    ]
    stacked = {cls for items in lists for cls, n in Counter(map(type, items)).items() if n > 1}
    listed = [item for items in lists for item in items]
    blocks = {module for module in model.modules() if type(module).__name__ in declared}
    blocks |= {item for item in listed if type(item) in stacked}
    # A model may also keep each block's parts in a list of their own: [[attention, mlp], ...].
    inside = {part for block in blocks for part in block.modules()}
    counts = Counter(type(item) for item in listed if item not in inside)
    return blocks | {item for item in listed if item not in inside and counts[type(item)] > 1}


def is_composite(module: nn.Module) -> bool:
    is_callable = not isinstance(module, (nn.ModuleList, nn.ModuleDict))
    return is_callable and any(next(c.parameters(), None) is not None for c in module.children())
