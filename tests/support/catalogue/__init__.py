"""A small form of every diffusers transformer, ControlNet and UNet.

A key is a class name, or "ClassName/variant" where released checkpoints take different paths
through the blocks. Classes are looked up only when built, so an older diffusers may lack some:
a key can be built if `class_name(key) in all_classes()`.
"""

import importlib
import importlib.util

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from support.catalogue.controlnets import CONTROLNETS
from support.catalogue.entry import Entry, Sampler
from support.catalogue.images import IMAGES
from support.catalogue.others import OTHERS
from support.catalogue.unets import UNETS
from support.catalogue.videos import VIDEOS
from support.small_models import cast, randomize

CATALOGUE: dict[str, Entry] = IMAGES | VIDEOS | OTHERS | UNETS | CONTROLNETS
UNBUILDABLE: dict[str, str] = {
    "ControlNetXSAdapter": "It only holds weights, and runs as a part of UNetControlNetXSModel.",
    "MotionAdapter": "It only holds weights, and runs as a part of UNetMotionModel.",
}
if importlib.util.find_spec("torchvision") is None:
    del CATALOGUE["CosmosControlNetModel"]
    UNBUILDABLE["CosmosControlNetModel"] = "It resizes a mask with torchvision, which is missing."


def _classes():
    packages = ("transformers", "controlnets", "unets")
    return {
        name: value
        for package in packages
        for name, value in vars(importlib.import_module(f"diffusers.models.{package}")).items()
        if isinstance(value, type) and issubclass(value, torch.nn.Module)
    }


def all_classes():
    """The names of the installed diffusers' models, without the wrappers of several ControlNets."""
    return sorted(name for name in _classes() if "MultiControlNet" not in name)


def class_name(key):
    return key.partition("/")[0]


def _cast_saved_buffers(model, dtype):
    """`from_pretrained` casts the buffers that a checkpoint holds, as it does the parameters."""
    saved = model.state_dict()
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, buffer in model.named_buffers():
        if name in saved and buffer.is_floating_point() and not kept & set(name.split(".")):
            buffer.data = buffer.data.bfloat16().to(dtype)


def build(key, device="cpu", dtype=torch.float32, batch=2, size=0):
    """Returns a model and its keywords, with the same values at every call and in every dtype.

    Each `size` gives the same model a different number of image tokens and of text tokens, unless
    its configuration fixes them.
    """
    torch.manual_seed(0)
    entry = CATALOGUE[key]
    model = cast(randomize(entry.make(_classes()[class_name(key)]).eval()), dtype)
    _cast_saved_buffers(model, dtype)
    kwargs = entry.inputs(Sampler(model, device, dtype, batch, size))
    return model.to(device), tree_map_only(torch.Tensor, lambda x: x.to(device), kwargs)


def run(model, kwargs):
    """Calls the model, and returns every floating-point tensor in its result."""
    # Some models edit the lists and dicts that they are given, so those are rebuilt.
    result = model(**tree_map(lambda leaf: leaf, kwargs))
    return [x for x in tree_leaves(result) if torch.is_tensor(x) and x.is_floating_point()]
