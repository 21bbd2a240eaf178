import pytest
import torch


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """cuDNN rounds float32 convolutions to TF32, which would make the stock model the worse one."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
