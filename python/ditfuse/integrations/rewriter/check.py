"""Runs a rewritten graph beside the original, on the inputs of the call that was captured."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from ditfuse._core.dynamo_private import hint, schemas_of, version_of
from ditfuse._core.torch_private import tree_leaves
from ditfuse.integrations.rewriter.effects import is_barrier, memory_of, written_by
from ditfuse.integrations.rewriter.graph import ORIGINAL, REPLACES, order_in_memory
from ditfuse.integrations.rewriter.nodes import EXAMPLE, dtype, is_tensor

_SAMPLES = 1 << 14
# Relative to a tensor's norm. They leave room for the original's own roundings, which add up along
# the graph, and are far below what a wrong operand or axis causes.
_TOLERANCES = {torch.bfloat16: 0.1, torch.float16: 0.02}
_FLOAT32_TOLERANCE = 1e-3

Orders = dict[Node, list[int]]
"""The order in memory of the axes of each image that the original graph computed."""


class Mismatch(Exception):
    """The rewritten graph cannot be shown to compute what the original does."""


def check(original: fx.GraphModule, rewritten: fx.GraphModule, inputs: Sequence[Any]) -> Orders:
    """Compares every replaced value and every result. Inputs and random state stay as they were."""
    watched = {n: n.meta[ORIGINAL] for n in rewritten.graph.nodes if n.meta.get(REPLACES)}
    outputs = [module.graph.output_node() for module in (original, rewritten)]
    watched[outputs[1]] = outputs[0]
    expected = _run(original, inputs, original, set(watched.values()))
    got = _run(rewritten, inputs, original, set(watched))
    pairs = [(old.name, got.samples[new], expected.samples[old]) for new, old in watched.items()]
    # Those runs interpret the graphs, whereas later calls run the Python that FX has generated.
    if not any(map(is_collective, original.graph.nodes)):
        with _isolated(inputs):
            results = _samples(rewritten.forward(*_copies(original, inputs)))
        pairs.append(("code", results, expected.samples[outputs[0]][: len(results)]))
    tolerance = _tolerance(original)
    for label, samples, wanted in pairs:
        for ours, theirs in zip(samples, wanted, strict=True):
            known = theirs.isfinite()
            error, size = (ours - theirs)[known].norm(), theirs[known].norm()
            if not error <= tolerance * size:
                raise Mismatch(f"its rewritten {label} was off by {error / size:.1e}")
    return expected.orders


def _tolerance(module: fx.GraphModule) -> float:
    tensors = [node for node in module.graph.nodes if is_tensor(node)]
    dtypes = set(map(dtype, tensors))
    # TF32 rounds a product's inputs as float16 does, which magnifies any small difference in them.
    if any(node.meta[EXAMPLE].is_cuda for node in tensors) and _uses_tf32(module):
        dtypes.add(torch.float16)
    # Any narrower type, such as float8, rounds at least as much as bfloat16.
    if any(kind.is_floating_point and kind.itemsize == 1 for kind in dtypes):
        dtypes.add(torch.bfloat16)
    return max(_TOLERANCES.get(kind, _FLOAT32_TOLERANCE) for kind in dtypes)


def _uses_tf32(module: fx.GraphModule) -> bool:
    convolves = any("conv" in str(node.target) for node in module.graph.nodes)
    return convolves or torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def _isolated(inputs: Sequence[Any]) -> Iterator[None]:
    devices = {x.device.index for x in inputs if isinstance(x, Tensor) and x.is_cuda}
    # Tensors made in inference mode have no version counter to show a write.
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices):
        yield


def _run(
    module: fx.GraphModule, inputs: Sequence[Any], original: fx.GraphModule, watched: set[Node]
) -> "_Recorder":
    with _isolated(inputs):
        recorder = _Recorder(module, watched, confirms_writes=module is original)
        copies = _copies(original, inputs)
        recorder.run(*copies)
        # What a graph writes into its inputs is a result too.
        written = [x for x, given in zip(copies, inputs, strict=True) if x is not given]
        samples = [_sample(x) for x in written if type(x) is Tensor]
        recorder.samples[module.graph.output_node()] += samples
    recorder.forget_values()
    return recorder


def _copies(module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Copies whole storages, to keep strides and aliases. Weights that are only read are shared."""
    nodes = list(module.graph.nodes)
    written = set().union(*(memory_of(target) for node in nodes for target in written_by(node)))
    storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def copy(node: Node, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return hint(x)
        if isinstance(x, nn.Parameter) and not memory_of(node) & written:
            return x
        if not is_tensor(node) or x.is_conj() or x.is_neg():
            return x.clone()
        storage = x.untyped_storage()
        if storage not in storages:
            storages[storage] = storage.clone()
        return x.new_empty(0).set_(storages[storage], x.storage_offset(), x.shape, x.stride())

    return list(map(copy, nodes, inputs))


def is_collective(node: Node) -> bool:
    return any("c10d" in schema.name for schema in schemas_of(node.target))


class _Recorder(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, watched: set[Node], confirms_writes: bool) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.samples: dict[Node, list[Tensor]] = {}
        self.orders: Orders = {}
        self._watched, self._confirms_writes = watched, confirms_writes

    def run_node(self, n: Node) -> Any:
        is_declared = not self._confirms_writes or written_by(n) or is_barrier(n)
        versions = self._versions(n)
        run: Callable[[Node], Any] = _stand_in if is_collective(n) else super().run_node
        result = run(n)
        if not is_declared and versions != self._versions(n):
            raise Mismatch(f"its {n.name} writes to a tensor in a way that ditfuse does not follow")
        if type(result) is Tensor and result.layout == torch.strided and result.dim() > 3:
            self.orders[n] = order_in_memory(result.shape, result.stride())
        if n in self._watched:
            self.samples[n] = _samples(result)
        return result

    def forget_values(self) -> None:
        """The results and the inputs' copies would otherwise stay allocated during the next run."""
        self.env.clear()
        self.args_iter = iter(())

    def _versions(self, node: Node) -> list[int]:
        operands = tree_leaves([self.env[operand] for operand in node.all_input_nodes])
        return [version_of(x) for x in operands if isinstance(x, Tensor)]


def _stand_in(node: Node) -> Tensor:
    """Noise in place of a collective's result, since the other ranks may not be checking now."""
    example = node.meta.get(EXAMPLE)
    if not is_tensor(node) or not example.is_floating_point():  # type: ignore[union-attr]
        raise Mismatch("it exchanges values between ranks that cannot be stood in for")
    return torch.randn(list(map(hint, example.shape)), dtype=example.dtype, device=example.device)  # type: ignore[union-attr]


def _samples(results: Any) -> list[Tensor]:
    return [_sample(x) for x in tree_leaves(results) if isinstance(x, Tensor)]


def _sample(x: Tensor) -> Tensor:
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    x = x.bfloat16() if x.dtype == torch.float8_e4m3fn else x  # which `take` lacks
    if x.numel() <= _SAMPLES:
        return x.flatten().to("cpu", torch.float64, copy=True)
    generator = torch.Generator().manual_seed(0)
    positions = torch.randint(x.numel(), (_SAMPLES,), generator=generator, device="cpu")
    return x.take(positions.to(x.device)).to("cpu", torch.float64)
