import weakref
from unittest import mock

import pytest

from ditfuse.integrations import tracing
from ditfuse.integrations.graphs import recorder
from support.cpu_graphs import CpuRecorder


@pytest.fixture(autouse=True)
def always_exact_convolutions(exact_convolutions):
    """Nearly every model here has a convolution."""


@pytest.fixture
def graphs(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(recorder, "Recorder", CpuRecorder)


@pytest.fixture
def captures():
    """Counts the graphs that reach the rewriter, from a clean state."""
    with (
        mock.patch.object(tracing, "_KINDS", weakref.WeakValueDictionary()),
        mock.patch.object(tracing, "rewrite", wraps=tracing.rewrite) as rewrite,
    ):
        yield rewrite
