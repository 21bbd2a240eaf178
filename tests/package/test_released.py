"""What earlier releases defined, and what users stored with them, keeps working."""

import inspect
import pydoc
from pathlib import Path

import pytest
import torch

import ditfuse
import ditfuse.compat.sglang
from support.call import overload, public_ops
from support.signatures import parse_signature

RELEASED = Path(__file__).parents[1] / "released"
SCHEMAS = RELEASED.joinpath("schemas.txt").read_text().splitlines()
SIGNATURES = RELEASED.joinpath("signatures.txt").read_text().splitlines()


def test_released_schemas_still_hold():
    for line in SCHEMAS:
        released = torch._C.parse_schema(line)
        current = overload(released.name.removeprefix("ditfuse::"))._schema
        assert current.is_backward_compatible_with(released), f"{current} breaks {released}"


def test_every_public_op_is_recorded():
    recorded = sorted(line.partition("(")[0].removeprefix("ditfuse::") for line in SCHEMAS)
    assert recorded == public_ops()


def keeps(current, released):
    """Whether every call of the released signature means the same to the current one."""
    now, then = (
        [(p.name, p.kind, p.default) for p in signature.parameters.values()]
        for signature in (current, released)
    )
    positional = [p for p in then if p[1] is not inspect.Parameter.KEYWORD_ONLY]
    return (
        now[: len(positional)] == positional
        and all(p in now for p in then)
        and all(p[2] is not inspect.Parameter.empty for p in now if p not in then)
    )


@pytest.mark.parametrize("line", SIGNATURES, ids=lambda line: line.partition("(")[0])
def test_a_released_signature_still_holds(line):
    name = line.partition("(")[0]
    current = inspect.signature(pydoc.locate(name))
    assert keeps(current, parse_signature(line.removeprefix(name))), f"{name}{current}"


@pytest.mark.parametrize(
    ("current", "kept"),
    [
        ("(x, eps=1, mode=None, *, fast=False, out=None)", True),
        ("(input, eps=1, *, out=None)", False),
        ("(x, eps=2, *, out=None)", False),
        ("(x, mode=None, eps=1, *, out=None)", False),
        ("(x, *, eps=1, out=None)", False),
        ("(x, eps=1, *, out=None, mode)", False),
        ("(x, eps=1)", False),
    ],
)
def test_a_break_would_be_noticed(current, kept):
    assert keeps(parse_signature(current), parse_signature("(x, eps=1, *, out=None)")) == kept


def public_callables():
    for module in (ditfuse, ditfuse.fp8, ditfuse.nn, ditfuse.reference, ditfuse.compat.sglang):
        for name in module.__all__:
            if callable(getattr(module, name)):
                yield f"{module.__name__}.{name}"


def test_every_public_function_and_class_is_recorded():
    assert sorted(line.partition("(")[0] for line in SIGNATURES) == sorted(public_callables())
