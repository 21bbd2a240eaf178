"""The rules about which part of the Python package may use what."""

import ast
import re
from pathlib import Path

import ditfuse

PACKAGE = Path(ditfuse.__file__).parent
PRIVATE_NAME = re.compile(r"torch(\.\w+)*\._(?!_)")


def dotted_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_private_names_of_pytorch_are_used_in_one_place():
    users = {
        path.name
        for path in PACKAGE.rglob("*.py")
        if any(PRIVATE_NAME.match(name) for name in dotted_names(path))
    }
    assert users == {"torch_private.py", "dynamo_private.py"}


def test_the_ops_never_import_the_integrations():
    paths = [*PACKAGE.glob("_core/*.py"), *PACKAGE.glob("ops/*.py"), PACKAGE / "reference.py"]
    assert len(paths) > 10
    for path in paths:
        assert not any(name.startswith("ditfuse.integrations") for name in dotted_names(path)), path
