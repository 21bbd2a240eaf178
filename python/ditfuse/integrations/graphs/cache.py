"""Decides, at each step of one model, whether to replay a graph, capture one, or do neither."""

import inspect
import threading
from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ditfuse._core.torch_private import attribute, has_function_modes, has_global_hooks
from ditfuse.integrations import traceable
from ditfuse.integrations.graphs import keys
from ditfuse.integrations.graphs.captured import Arguments, CapturedStep, Step
from ditfuse.integrations.graphs.recorder import Recorder
from ditfuse.integrations.graphs.refusal import NotCapturable
from ditfuse.integrations.graphs.snapshot import Snapshot

MAX_GRAPHS = 8
# A capture costs about three steps, so a call has to recur more often to evict another's graph.
CALLS_TO_CAPTURE, CALLS_TO_EVICT = 2, 16

_LIBRARIES = {"torch", "diffusers", "transformers", "peft", "torchao", "ditfuse"}
_MAX_COUNTED_KEYS = 256
_MAX_PAUSE = 64
_CHANGES = "its attributes or its weights' addresses change from one step to the next"


def _package(function: Any) -> str:
    return str(getattr(function, "__globals__", {}).get("__name__", "")).partition(".")[0]


def _foreign_code(model: nn.Module) -> str | None:
    """Like hooks, processors and wrapping layers are how users put their own Python into a step."""
    trusted = _LIBRARIES | {_package(inspect.unwrap(type(model).forward))}
    for path, part in model.named_modules():
        processor = attribute(part, "processor")
        functions = {"forward": type(part).forward}
        if callable(processor) and not isinstance(processor, nn.Module):
            is_function = inspect.isfunction(processor)
            functions["processor"] = processor if is_function else type(processor).__call__
        for name, function in functions.items():
            if _package(function) not in trusted:
                return f"its {path} has a {name} of your own, which may have to run at every step"
    return None


class GraphCache:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.graphs: OrderedDict[Hashable, CapturedStep] = OrderedDict()  # the latest used is last
        self.reason: str | None = None
        """Why the last step ran without a graph."""
        self._calls: Counter[Hashable] = Counter()
        self._refusals: dict[Hashable, str] = {}
        self._snapshot: Snapshot | None = None
        self._changes = 0  # consecutive steps that found the model changed
        self._pause = 0  # steps until the next snapshot
        self._lock = threading.RLock()

    def call(self, model: nn.Module, step: Step, arguments: Arguments) -> Any:
        with self._lock:
            try:
                key, tensors = self._key(arguments)
                # Comparing the model takes milliseconds, so the GPU starts first. If the model has
                # changed, the graph is dropped and this result with it.
                has_started = key in self.graphs and self.graphs[key].is_harmless()
                result = self.graphs[key].replay(tensors) if has_started else None
                self._follow_changes(model)
                self._count_call(key)
            except NotCapturable as refusal:
                self.reason = str(refusal)
            else:
                if key not in self.graphs:
                    return self._run_and_capture(model, step, arguments, key, tensors)
                self.graphs.move_to_end(key)
                self.reason = None
                return result if has_started else self.graphs[key].replay(tensors)
        return step(*arguments)

    def _count_call(self, key: Hashable) -> None:
        """Returns only for a call that has a graph, or should get one now."""
        if key in self._refusals:
            raise NotCapturable(self._refusals[key])
        if key not in self.graphs:
            if len(self._calls) >= _MAX_COUNTED_KEYS:
                self._calls.clear()
                self._refusals.clear()
            self._calls[key] += 1
            needed = CALLS_TO_CAPTURE if len(self.graphs) < MAX_GRAPHS else CALLS_TO_EVICT
            if self._calls[key] < needed:
                raise NotCapturable(f"a graph is captured once {needed} calls have been alike")

    def _key(self, arguments: Arguments) -> tuple[Hashable, list[Tensor]]:
        if torch.is_grad_enabled():
            raise NotCapturable("gradients are enabled; call it under torch.no_grad()")
        if has_global_hooks() or has_function_modes():
            raise NotCapturable("a global hook or a torch function mode has to see every call")
        device = self.recorder.device
        tensors: list[Tensor] = []
        described = keys.describe(arguments, device, tensors)
        return (described, keys.settings(device), self.recorder.stream()), tensors

    def _follow_changes(self, model: nn.Module) -> None:
        if self._snapshot is not None and self._snapshot.matches(model):
            self._changes = self._pause = 0
            return
        self.drop()
        reason = traceable.obstacle(model) or _foreign_code(model)
        if reason is not None:
            raise NotCapturable(reason)
        if self._pause > 0:
            self._pause -= 1
            raise NotCapturable(self.reason or _CHANGES)
        # A snapshot takes as long as a small step, so a model that never settles gets few of them.
        self._changes += 1
        self._pause = min(2**self._changes, _MAX_PAUSE) if self._changes > 3 else 0
        try:
            self._snapshot = Snapshot(model, self.recorder.device)
        except (RuntimeError, ValueError) as error:
            raise NotCapturable(f"one of its tensors has no fixed address: {error}") from None
        if self._changes > 3:
            raise NotCapturable(_CHANGES)

    def drop(self) -> None:
        self._snapshot = None
        for table in (self.graphs, self._calls, self._refusals):
            table.clear()

    def _run_and_capture(
        self,
        model: nn.Module,
        step: Step,
        arguments: Arguments,
        key: Hashable,
        tensors: list[Tensor],
    ) -> Any:
        """The caller gets the result of an ordinary step, which the graph must then repeat."""
        snapshot, random_state = self._snapshot, self.recorder.random_state()
        assert snapshot is not None
        result = step(*arguments)
        if not torch.equal(random_state, self.recorder.random_state()):
            # Another thread may have drawn them, so the next call tries again.
            self.reason = "it draws random numbers"
            return result
        try:
            key_now, tensors_now = self._key(arguments)
            if key_now != key or list(map(id, tensors_now)) != list(map(id, tensors)):
                raise NotCapturable("it changes its arguments")
            if not snapshot.matches(model):
                raise NotCapturable(_CHANGES)
            graph = CapturedStep(self.recorder, step, arguments, tensors, result, snapshot.storages)
            if not snapshot.matches(model):
                raise NotCapturable(_CHANGES)
        except NotCapturable as refusal:
            self.reason = self._refusals[key] = str(refusal)
        except Exception as error:
            failure = f"{type(error).__name__}: {error}".splitlines()[0]
            self.reason = self._refusals[key] = f"its capture failed with {failure}"
        else:
            if len(self.graphs) >= MAX_GRAPHS:
                self.graphs.popitem(last=False)
            self.graphs[key], self.reason = graph, None
            del self._calls[key]
        return result
