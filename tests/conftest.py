import gc

import pytest
import torch
import torch._functorch.config
import torch._inductor.config
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=100, derandomize=True, **COMMON)
settings.register_profile("long", max_examples=1000, print_blob=True, **COMMON)
settings.load_profile("quick")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
SHARES = 5


def pytest_collection_finish():
    """The imported libraries hold many objects, which every full collection would visit."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def exact_vector_math():
    """Calls each of MKL's vector functions on one thread first.

    MKL chooses a function's kernel at its first call. If several threads make that call at once,
    one of them may run a less exact kernel (https://github.com/pytorch/pytorch/issues/188792), and
    then a stock model does not give the same bits twice.
    """
    for dtype in (torch.float32, torch.float64):
        for name in ("cos", "sin", "tanh", "exp", "log", "log2", "sqrt", "erf", "erfc"):
            getattr(torch, name)(torch.ones(1, dtype=dtype))


@pytest.fixture(params=DEVICES, scope="session")
def device(request):
    return request.param


@pytest.fixture
def make(device):
    from support.call import Maker  # It must be imported after register_assert_rewrite.

    return Maker(device)


@pytest.fixture(params=["cuda"])
def cuda(request):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return request.param


@pytest.fixture
def large_memory(request):
    """Skips on a small GPU, and afterwards releases cached memory for the other workers."""
    on_gpu = "cuda" in request.node.callspec.params.values()
    if on_gpu and torch.cuda.is_available() and torch.cuda.mem_get_info()[1] < 60e9:
        pytest.skip("needs a GPU of 60 GB")
    yield
    torch.cuda.empty_cache()


@pytest.fixture
def exact_convolutions(monkeypatch):
    """cuDNN rounds float32 convolutions to TF32, which would make the stock model the worse one."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def fp8_card(device, monkeypatch):
    """`quantize_` asks for a card with FP8 instructions, though it needs none for the weights."""
    if device == "cpu":
        monkeypatch.setattr("torchao.quantization.quant_api.is_sm_at_least_89", lambda: True)
        monkeypatch.setattr(
            "torchao.quantization.quant_api._check_hardware_support", lambda g: None
        )
    elif torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("torchao needs a card with FP8 instructions")


@pytest.fixture
def stock_fp8_product(device):
    """Skips where torchao's own layers cannot run: on the CPU, with an older PyTorch."""
    if device != "cpu":
        return
    matrix, scales = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.ones(16, 1)
    try:
        torch._scaled_mm(matrix, matrix.T, scales, scales.T, out_dtype=torch.bfloat16)
    except RuntimeError as error:
        if "only supports per-tensor scaling" not in str(error):
            raise
        pytest.skip("this PyTorch has no FP8 product with row scales on the CPU")


@pytest.fixture(params=range(SHARES))
def share(request):
    """Splits a long list among several tests, so that parallel workers can divide it."""
    return lambda items: items[request.param :: SHARES]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def compiler():
    """torch.compile with fullgraph, from a clean state and with no cache of older graphs."""
    torch.compiler.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield lambda function, **options: torch.compile(function, fullgraph=True, **options)
