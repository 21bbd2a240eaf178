import pytest


@pytest.fixture(autouse=True)
def always_exact_convolutions(exact_convolutions):
    """Nearly every model here has a convolution."""
