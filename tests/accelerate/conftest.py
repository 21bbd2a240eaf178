import pytest

from ditfuse.integrations.graphs import recorder
from support.cpu_graphs import CpuRecorder


@pytest.fixture(autouse=True)
def always_exact_convolutions(exact_convolutions):
    """Nearly every model here has a convolution."""


@pytest.fixture
def graphs(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(recorder, "Recorder", CpuRecorder)
