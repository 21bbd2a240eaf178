"""Lists the installed libraries' classes whose code ditfuse has not been compared with.

Read each one's change against its fusion before passing --accept, then run tests/accelerate.
"""

import argparse
import json
import sys

import diffusers
import transformers
from diffusers.models.transformers.transformer_ltx import LTXVideoRotaryPosEmbed
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from ditfuse.integrations.sources import REVIEWED, REVIEWED_FILE, SOURCES, TorchSource
from support import vaes
from support.small_models import SMALL, build


def library_classes():
    models = [*(build(name)[0] for name in SMALL), *map(vaes.build, vaes.HAND_WRITTEN)]
    modules = [module for model in models for module in model.modules()]
    found = [*modules, *(module.processor for module in modules if hasattr(module, "processor"))]
    classes = {*map(type, found), GemmaRMSNorm, LlamaRMSNorm, T5LayerNorm}
    classes |= {LTXVideoRotaryPosEmbed, diffusers.Transformer2DModel}
    return {cls.__name__: cls for cls in classes if not cls.__module__.startswith("torch.")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accept", action="store_true", help="records them as reviewed")
    accept = parser.parse_args().accept
    classes, changed = library_classes(), 0
    for source in SOURCES.values():
        if isinstance(source, TorchSource):
            continue
        # A copy that is named in full may differ in ways that change no result.
        names = [source.name, *(copy for copy in source.copies if "*" not in copy)]
        # A source of helpers is named for them, and lists its classes as copies.
        for name in names[source.name.endswith("Projections") :]:
            if source.matches(classes[name]):
                continue
            digest = source.digest(classes[name])
            assert digest, f"{name} has lost one of {source.functions}"
            is_diffusers = classes[name].__module__.startswith("diffusers")
            library = diffusers if is_diffusers else transformers
            release = f"{library.__name__} {library.__version__}"
            print(f"{release}: {name}: {', '.join(source.functions)}")
            REVIEWED.setdefault(source.name, {})[digest] = release
            changed += 1
    if accept:
        REVIEWED_FILE.write_text(json.dumps(REVIEWED, indent=1, sort_keys=True) + "\n")
    return bool(changed) and not accept


if __name__ == "__main__":
    sys.exit(main())
