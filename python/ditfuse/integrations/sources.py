"""Recognises library code by its source, so that a class that has changed is never fused."""

import ast
import functools
import hashlib
import inspect
import json
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from types import CodeType
from typing import Any

from ditfuse._core.torch_private import constant_while_tracing

REVIEWED_FILE = Path(__file__).with_name("reviewed.json")
REVIEWED: dict[str, dict[str, str]] = json.loads(REVIEWED_FILE.read_text())
"""For each Source's name, the digests that were compared with our code, and where each was seen."""

SOURCES: dict[str, "Source"] = {}

Look = Callable[[Any, str, Any], Any]
"""`getattr`, or something that also notes what it found."""

_INERT_FIELDS = {"annotation", "returns", "decorator_list", "type_comment", "ctx", "kind"}


class Source:
    """The functions of one library class whose arithmetic ditfuse does in their place.

    A path in `functions` is looked up on the class, then in its module, or is `module:name`.
    `copies` has patterns for the names of other classes that may hold the same code.
    """

    def __init__(self, name: str, *functions: str, copies: Sequence[str] = ()) -> None:
        self.name = name
        self.functions = functions or ("forward",)
        self.helpers = tuple(path for path in self.functions if path != "forward")
        self.copies = copies
        self._patterns = (name, *copies)
        SOURCES[name] = self

    def claims(self, cls: type) -> bool:
        names = [base.__name__ for base in cls.__mro__]
        return any(fnmatchcase(name, pattern) for name in names for pattern in self._patterns)

    def digest(self, cls: type, look: Look = getattr) -> str | None:
        # Not the class's own module: a subclass, such as FSDP's, lives elsewhere.
        home = getattr(look(cls, self.functions[0], None), "__module__", "")
        codes = (code for path in self.functions for code in _code(cls, home, path, look))
        return _digest(tuple(codes))

    def matches(self, cls: type, look: Look = getattr) -> bool:
        return self.digest(cls, look) in REVIEWED.get(self.name, ())


class TorchSource(Source):
    """One of PyTorch's own classes, whose formula is documented and so needs no digest."""

    def __init__(self, cls: type, *functions: str) -> None:
        super().__init__(f"torch.nn.{cls.__name__}", *functions)
        self._class = cls

    def claims(self, cls: type) -> bool:
        return cls is self._class

    def matches(self, cls: type, look: Look = getattr) -> bool:
        scopes = (getattr(look(cls, name, None), "__globals__", {}) for name in self.functions)
        # A function from anywhere else is someone's patch.
        return all(scope.get("__name__", "").startswith("torch.nn.") for scope in scopes)


class _Verdict:
    """Whether a class holds a source's code. A yes stands while all that it rested on does."""

    def __init__(self, source: Source, cls: type) -> None:
        self._source, self._class = source, cls
        self._evidence: list[tuple[Any, str, Any]] = []

    def is_yes(self) -> bool:
        for owner, name, found in self._evidence:
            if getattr(owner, name, None) is not found:
                return self._examine()
        return bool(self._evidence) or self._examine()

    def _examine(self) -> bool:
        evidence = []

        def look(owner: Any, name: str, default: Any) -> Any:
            evidence.append((owner, name, getattr(owner, name, default)))
            return evidence[-1][-1]

        matches = self._source.matches(self._class, look)
        self._evidence = evidence if matches else []
        return matches


@constant_while_tracing
def recognises(name: str, cls: type) -> bool:
    """Asked at every call: a class can be patched, or a pickle opened beside another release."""
    verdict = _verdict(name, cls)
    return verdict is not None and verdict.is_yes()


@constant_while_tracing
def claims(name: str, cls: type) -> bool:
    """Whether the source is about this class, whatever its code is now."""
    return _verdict(name, cls) is not None


@functools.lru_cache(maxsize=4096)
def _verdict(name: str, cls: type) -> _Verdict | None:
    return _Verdict(SOURCES[name], cls) if SOURCES[name].claims(cls) else None


def _code(cls: type, home: str, path: str, look: Look) -> Iterator[CodeType | None]:
    """The function's code and that of each decorator around it; None for anything else."""
    module, _, path = path.rpartition(":")
    first, *rest = path.split(".")
    found: Any = None if module else look(cls, first, None)
    found = found or look(sys.modules.get(module or home), first, None)
    for name in rest:
        found = look(found, name, None)
    while True:
        yield look(found, "__code__", None)
        found = look(found, "__wrapped__", None)
        if found is None:
            return


@functools.lru_cache(maxsize=4096)
def _digest(codes: tuple[CodeType | None, ...]) -> str | None:
    try:
        texts = [inspect.getsource(code) for code in codes]  # type: ignore[arg-type]
        # Indenting every line once more makes methods and functions parse alike.
        trees = [ast.parse("if 1:\n" + textwrap.indent(text, " ")) for text in texts]
    except (OSError, TypeError, SyntaxError):
        return None
    return hashlib.sha256(repr(_essence(trees)).encode()).hexdigest()[:16]


def _essence(node: Any) -> Any:
    """The syntax tree without layout, docstrings and annotations, alike on every Python."""
    if isinstance(node, list):
        return [_essence(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = [
        (name, _essence(value))
        for name, value in ast.iter_fields(node)
        if name not in _INERT_FIELDS and value is not None and value != []
    ]
    return type(node).__name__, fields


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
