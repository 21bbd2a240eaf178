"""Captures and replays CUDA graphs, through PyTorch. It decides nothing."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ditfuse._core.torch_private import abandon_capture, free_cublas_workspaces

# PyTorch allows one capture at a time in a process.
_capturing = threading.RLock()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Graphs share memory only if they were captured on one stream."""
    return torch.cuda.Stream(device)


class Recorder:
    """The graphs of one model. They share a pool of memory, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._finished = torch.cuda.Event()

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda"

    @staticmethod
    def is_capturing() -> bool:
        return torch.cuda.is_current_stream_capturing()

    def stream(self) -> Hashable:
        """It is part of a graph's key, because the input buffers are allocated on it."""
        return torch.cuda.current_stream(self.device)

    def random_state(self) -> torch.Tensor:
        return torch.cat([torch.get_rng_state(), torch.cuda.get_rng_state(self.device)])

    def capture(self, step: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Returns a function that runs the step's kernels, and the result that they will fill."""
        # A pool cannot be used again once its last graph is gone.
        sibling = next(iter(self._graphs), None)
        pool = torch.cuda.graph_pool_handle() if sibling is None else sibling.pool()
        graph, side = torch.cuda.CUDAGraph(), _capture_stream(self.device)
        is_inference = torch.is_inference_mode_enabled()
        with (
            _capturing,
            torch.cuda.device(self.device),
            # `torch.cuda.graph` does not leave its stream after an error, so this enters it too.
            torch.cuda.stream(side),
            # A capture writes to the generators' tensors, which must not be inference tensors.
            torch.inference_mode(False),
        ):
            # PyTorch frees a stream's cuBLAS workspace when it pleases, but a graph keeps its
            # address. With none left, the capture allocates one in the pool, which lives as long.
            free_cublas_workspaces()
            try:
                with (
                    torch.cuda.graph(graph, pool, side, "thread_local"),
                    torch.inference_mode(is_inference),
                    torch.no_grad(),
                ):
                    result = step()
            except BaseException:
                self._recover(pool, side)
                raise
            finally:
                free_cublas_workspaces()
        self._graphs.add(graph)
        return graph.replay, result

    def _recover(self, pool: Any, side: torch.cuda.Stream) -> None:
        abandon_capture(self.device, pool)
        # The allocator of pinned memory may still be recording into that pool, so it is not reused.
        self._graphs.clear()
        # The generators believe that a capture is going on until one has ended well.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the graph is empty
            with torch.cuda.graph(torch.cuda.CUDAGraph(), None, side, "thread_local"):
                pass

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Orders the enclosed work after the previous replay's, which may be on another stream."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self._finished)
        try:
            yield
        finally:
            self._finished.record(stream)
