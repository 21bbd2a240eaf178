"""Launches every CUDA kernel variant, for compute-sanitizer to watch."""

import argparse
import sys

from ditfuse import _C
from support.call import Maker, launches
from support.cases import (
    CASES,
    GRADIENTS,
)
from support.gradients import backward, cotangents_for, native_operands
from support.spec import TOKENS
from support.variants import every_variant, prefetching_calls

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--uniform-index", action="store_true", help="every row makes the same choice")
options = parser.parse_args()

with launches() as ran:
    calls = [case(Maker("cuda"), TOKENS) for name, case in CASES.items() if name != "patch_embed"]
    for call in [*calls, *every_variant("cuda")]:
        if "index" in call.tensors:
            index = call.tensors["index"].cpu()
            if options.uniform_index:
                index.zero_()
            index.view(-1)[0] = -1
            call = call.replace(index=index.cuda())
        # Copying a result to the host makes initcheck report any byte that was not written.
        results = list(call.function())
        # Small calls reach every backward kernel, and racecheck would take minutes on a large one.
        if call.op in GRADIENTS and call.first.numel() < 2**23:
            operands, cotangents = native_operands(call), cotangents_for(call)
            for names in (operands, operands[:1]):
                results += backward(call, names, cotangents).values()
        for result in results:
            result.cpu()
    for call in prefetching_calls("cuda"):
        results = call.function()
        if call.op in GRADIENTS:
            backward(call, native_operands(call)[:1], results)
missed = sorted(n for n in _C.launch_counts() if n.startswith("cuda") and n not in ran)
print(f"{ran.total()} launches of {len(ran)} variants; missed: {missed}")
sys.exit(bool(missed))
