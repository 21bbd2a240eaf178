"""Finds the nodes that do more than return a value, which limit how far a read may move."""

import inspect
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.fx import Node

from ditfuse._core.dynamo_private import (
    AUTOCAST_SWITCHES,
    IS_TRANSFORMED,
    LOG_USAGE,
    HigherOrderOperator,
    schemas_of,
)
from ditfuse._core.torch_private import tree_leaves
from ditfuse.integrations.rewriter.nodes import EXAMPLE, arguments, first, is_tensor, name, value

_WRITING_OPERATORS = {
    f"i{operator}"
    for operator in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
} | {"setitem", "__setitem__"}
# Python's keywords force an underscore on these, which write nothing.
_KEYWORD_OPERATORS = {"and_", "or_", "not_", "is_"}
_RANDOM = {"rand_like", "randn_like", "randint_like", "normal", "uniform", "bernoulli", "random"}
_RANDOM |= {"exponential", "geometric", "cauchy", "log_normal", "poisson", "rrelu"}

_ALIASES: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def memory_of(node: Node) -> set[int]:
    """Identifies the storages that the node's result lies in."""
    tensors = [leaf for leaf in tree_leaves(node.meta.get(EXAMPLE)) if isinstance(leaf, Tensor)]
    return {id(_storage(tensor)) for tensor in tensors}


def _storage(tensor: Tensor) -> Any:
    return _ALIASES.get(tensor.untyped_storage(), tensor.untyped_storage())


def is_idle_dropout(node: Node) -> bool:
    """Whether the node is a dropout that drops nothing, and so returns its very input."""
    if "dropout" not in name(node) or not is_tensor(node) or not is_tensor(first(node)):
        return False
    found = arguments(node, "input", p=0.5, training=True, inplace=False, train=True)
    return found is not None and (found[1] == 0 or False in (found[2], found[4]))


def draws_by_layout(node: Node) -> bool:
    """Whether the node draws a random number for each element of a tensor, in memory's order."""
    if "dropout" in name(node):
        return not is_idle_dropout(node)
    return name(node).removesuffix("_") in _RANDOM


def note_hidden_aliases(nodes: Iterable[Node]) -> None:
    """Dynamo's example of an idle dropout has a storage of its own, unlike the real result."""
    for node in filter(is_idle_dropout, nodes):
        own, real = value(node).untyped_storage(), _storage(value(first(node)))
        if own is not real:
            _ALIASES[own] = real


def written_by(node: Node) -> list[Node]:
    """The inputs that the node may write to. The value check confirms that there are no others."""
    if any(schema.is_mutable for schema in schemas_of(node.target)):
        return node.all_input_nodes
    kind = name(node)
    if kind in ("batch_norm", "instance_norm"):  # They may update their running statistics.
        return node.all_input_nodes[1:]
    is_in_place = kind.endswith("_") and not kind.endswith("__") and kind not in _KEYWORD_OPERATORS
    writes_first = is_in_place or kind in _WRITING_OPERATORS or _asks_for_inplace(node)
    targets = [first(node) if writes_first else None, node.kwargs.get("out")]
    return [target for target in tree_leaves(targets) if isinstance(target, Node)]


def _asks_for_inplace(node: Node) -> bool:
    function: Any = node.target
    if not inspect.isfunction(function) or "inplace" not in function.__code__.co_varnames:
        return False
    return bool(
        inspect.signature(function).bind(*node.args, **node.kwargs).arguments.get("inplace")
    )


def is_barrier(node: Node) -> bool:
    """Whether no computation may move across the node, as across a change of the grad mode."""
    if node.op != "call_function" or name(node) or node.target in (LOG_USAGE, IS_TRANSFORMED):
        return False
    if isinstance(node.target, HigherOrderOperator):
        return True
    # Our ops ignore autocast, and matrix products are never moved.
    return node.meta.get(EXAMPLE) is None and node.target not in AUTOCAST_SWITCHES
