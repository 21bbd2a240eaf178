"""The layers that are fused in any model, and released weights that hold them."""

import itertools

import pytest
import torch
import transformers
from diffusers.models.activations import GELU
from diffusers.models.embeddings import Timesteps
from diffusers.models.normalization import FP32LayerNorm, RMSNorm
from torch import nn
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.qwen2.modeling_qwen2 import Qwen2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm
from transformers.models.umt5.modeling_umt5 import UMT5LayerNorm

import ditfuse
from support.call import DTYPES, launches
from support.small_models import assert_matches, kernel_counts, randomize, relative_error, released

NORMS = {
    "torch": lambda: nn.RMSNorm(24, 0.1),
    "diffusers": lambda: RMSNorm(24, 0.1),
    "diffusers, no weight": lambda: RMSNorm(24, 0.1, elementwise_affine=False),
    "qwen2": lambda: Qwen2RMSNorm(24, 0.1),
    "t5": lambda: T5LayerNorm(24, 0.1),
    "umt5": lambda: UMT5LayerNorm(24, 0.1),
    "gemma2": lambda: Gemma2RMSNorm(24, 0.1),
    "fp32 layer": lambda: FP32LayerNorm(24, 0.1),
}


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("name", NORMS)
def test_norms_keep_their_formula_and_dtype(device, name):
    norm, x = randomize(NORMS[name]()).to(device), torch.randn(3, 5, 24).bfloat16().to(device)
    exact = norm.double()(x.double())
    for weight_dtype, dtype in itertools.product(DTYPES, DTYPES):
        stock = ditfuse.restore(norm).to(weight_dtype)(x.to(dtype))
        with launches() as ran:
            fused = ditfuse.accelerate(norm)(x.to(dtype))
        assert ran.total() == 1 and fused.dtype == stock.dtype
        torch.testing.assert_close(fused, exact.to(fused.dtype))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: Olmo2RMSNorm(8),
        lambda: RMSNorm(8, 1e-6, bias=True),
        lambda: RMSNorm((8, 8), 1e-6),
        lambda: nn.RMSNorm((8, 8), 1e-6),
        lambda: nn.Conv2d(8, 4, 1),
        lambda: nn.Conv2d(8, 4, 2),
        lambda: nn.Conv2d(8, 4, 2, 2, padding=1),
        lambda: nn.Conv2d(8, 4, 2, 2, dilation=2),
        lambda: nn.Conv2d(8, 4, 2, 2, groups=2),
        lambda: nn.Conv3d(2, 4, 2, 2),  # given an input with no batch axis
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 4, 2, 2)),
        lambda: GELU(8, 8),
    ],
)
@pytest.mark.filterwarnings("ignore:ditfuse.accelerate fused nothing")
def test_other_formulas_stay_stock(layer):
    layer, x = randomize(layer()), torch.randn(2, 8, 8, 8)
    expected = layer(x)
    with launches() as ran:
        assert torch.equal(ditfuse.accelerate(layer)(x), expected)
    assert not ran
    assert not ditfuse.explain(layer).fused


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_default_eps_is_pytorch_s(device, dtype):
    norm = nn.RMSNorm(64, device=device, dtype=dtype)
    x = (3e-4 * torch.randn(5, 64)).to(device, dtype)  # so small that eps decides the result
    expected = norm(x)
    with launches() as ran:
        torch.testing.assert_close(ditfuse.accelerate(norm)(x), expected)
    assert ran.total() == 1


@pytest.mark.parametrize("kernel", [(2, 3), (1, 2, 2), (2, 7, 9)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_patch_convolutions_keep_shape_and_layout(device, kernel, channels_last):
    conv = (nn.Conv2d if len(kernel) == 2 else nn.Conv3d)(3, 8, kernel, kernel, device=device)
    x = torch.randn(2, *(2, 7, 9)[-len(kernel) :], 3, device=device).movedim(-1, 1)
    x = x if channels_last else x.contiguous()
    expected = conv(x)
    with launches() as ran:
        got = ditfuse.accelerate(conv)(x)
    assert_matches(got, expected)
    assert got.is_contiguous() == expected.is_contiguous()
    assert ran.total() == (x.shape[2:] != kernel)  # whole patches need no gather


def test_timesteps(device):
    layer, t = Timesteps(65, True, 1, scale=3), torch.tensor([0, 7, 30], device=device)
    expected = layer(t)
    with launches() as ran:
        assert_matches(ditfuse.accelerate(layer)(t), expected)
    assert ran.total() == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [64, 1, 37])
def test_the_gelu_epilogue_is_the_tanh_gelu(cuda, dtype, width):
    layer = randomize(GELU(32, width, "tanh")).to(cuda)
    x = 3 * torch.randn(2, 500, 32, device=cuda).bfloat16()
    with torch.no_grad():
        exact = layer.double()(x.double())
        stock = layer.to(dtype)(x.to(dtype))
        with launches() as ran:
            fused = ditfuse.accelerate(layer)(x.to(dtype))
    report = ditfuse.explain(layer)
    assert bool(ran) == bool(report.fused) == (not report.in_product) == (width != 64)
    assert relative_error(fused, exact) <= 1.15 * relative_error(stock, exact)


def test_flan_t5_gives_the_same_answers(device):
    model = released(transformers.AutoModelForSeq2SeqLM, "google/flan-t5-small", device)
    prompts = ["Translate to German: The house is small.", "What is the capital of France?"]
    inputs = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")(
        prompts, padding=True, return_tensors="pt"
    ).to(device)

    def answer():
        return model.generate(
            **inputs, max_new_tokens=12, output_logits=True, return_dict_in_generate=True
        )

    expected = answer()
    ditfuse.accelerate(model)
    with launches() as ran:
        got = answer()
    assert kernel_counts(ran)["rmsnorm"] > 100
    assert torch.equal(got.sequences, expected.sequences)
    assert_matches(torch.stack(got.logits), torch.stack(expected.logits))


def test_dinov2_gives_the_same_features(device):
    model = released(transformers.AutoModel, "facebook/dinov2-small", device)
    pixels = torch.randn(2, 3, 112, 154, device=device)
    with torch.no_grad():
        expected = model(pixels).last_hidden_state
        with launches() as ran:
            assert_matches(ditfuse.accelerate(model)(pixels).last_hidden_state, expected)
    assert kernel_counts(ran)["gather"] == 1 and kernel_counts(ran)["residual_norm"] >= 12
