"""Collects the op families from `specs`, and parametrises tests over their cases."""

import importlib
import pkgutil

import pytest
import torch

import specs
from support.call import DTYPES, Maker
from support.spec import TOKENS

FAMILIES = [
    importlib.import_module(f"specs.{m.name}") for m in pkgutil.iter_modules(specs.__path__)
]
OPS = {op.name: op for family in FAMILIES for op in family.OPS}
CASES = {name: case for op in OPS.values() for name, case in op.cases.items()}
GRADIENTS = {op.name: op.gradients for op in OPS.values() if op.gradients}


def build(name, device, dtype=torch.bfloat16, tokens=TOKENS):
    return CASES[name](Maker(device, dtype), tokens)


SAMPLES = {name: build(name, "cpu") for name in CASES}


def _cases_where(condition):
    return pytest.mark.parametrize("name", [n for n, call in SAMPLES.items() if condition(call)])


each_case = pytest.mark.parametrize("name", CASES)
with_out = _cases_where(lambda call: call.has_out)
differentiable = _cases_where(lambda call: call.first.is_floating_point() and not call.is_fp8)
inference_only = _cases_where(lambda call: call.is_fp8)
with_backward = _cases_where(lambda call: call.op in GRADIENTS)
# patch_embed's matrix product is F.linear's, for which ditfuse can promise nothing.
without_product = _cases_where(lambda call: call.op != "patch_embed")
# Every op can be called through its Python function or through torch.ops.
each_entry = pytest.mark.parametrize("entry", ["function", "operator"])
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
