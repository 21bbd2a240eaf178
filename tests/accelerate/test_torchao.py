"""Models with torchao's FP8 weights: what runs, and how close the result is."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torchao.quantization import PerTensor
from torchao.quantization.quantize_.common import KernelPreference

import ditfuse
from ditfuse._core import scaled_product
from ditfuse.integrations import fp8_inputs, torchao_weights
from support import catalogue
from support.call import assert_same_bits, launches
from support.fp8_models import fp8_layers, fp8_weight, quantize_weights, torchao_forbidden
from support.small_models import (
    blocks_of,
    build,
    each_family,
    each_model,
    infer,
    kernel_counts,
    pictures,
    relative_error,
    released,
)

pytestmark = pytest.mark.usefixtures("fp8_card")

BF16 = torch.bfloat16
# The bound of every 16-bit model here. At this size, the ratio of two errors varies by chance.
CHANCE = 1.15


def fp8_model(name, device, **options):
    model, inputs = build(name, device, BF16)
    return ditfuse.accelerate(quantize_weights(model), **options), inputs


@each_model
@pytest.mark.usefixtures("stock_fp8_product")
def test_the_error_is_that_of_torchao(device, name):
    model, inputs = build(name, device, BF16)
    unquantised = infer(model, inputs)
    theirs = infer(quantize_weights(model), inputs)
    with torchao_forbidden(), launches() as ran:
        ours = infer(ditfuse.accelerate(model, trace=False), inputs)
    assert any(kernel.startswith("fp8") and "norm" in kernel for kernel in kernel_counts(ran))
    assert relative_error(ours, unquantised) <= CHANCE * relative_error(theirs, unquantised)
    assert_same_bits(infer(ditfuse.restore(model), inputs), theirs)


@each_model
def test_quantising_in_the_producer_changes_no_bit(device, name, monkeypatch):
    model, inputs = fp8_model(name, device, trace=False)
    expected = infer(model, inputs)
    monkeypatch.setattr(fp8_inputs, "takes_fp8", lambda module: False)
    with launches() as ran:
        assert_same_bits(infer(model, inputs), expected)
    assert {kernel for kernel in kernel_counts(ran) if "fp8" in kernel} == {"fp8_quantize"}


@each_family
def test_no_activation_in_a_block_is_quantised_twice(device, name, monkeypatch):
    model, inputs = fp8_model(name, device, trace=False)
    multiply, read, repeated = scaled_product.choose_method, [], []

    def recording(*arguments):
        method = multiply(*arguments)
        return method._replace(product=lambda x, *rest: read.append(x) or method.product(x, *rest))

    def count_repeats(*_):
        tensors = {x.data_ptr(): x for x in read if len(x) > 2}  # The others are modulation.
        contents = {x.view(torch.uint8).cpu().numpy().tobytes() for x in tensors.values()}
        repeated.append(len(tensors) - len(contents))

    monkeypatch.setattr(scaled_product, "choose_method", recording)
    for block in blocks_of(model):
        block.register_forward_pre_hook(lambda *_: read.clear())
        block.register_forward_hook(count_repeats)
    infer(model, inputs)
    assert read and repeated == [0] * len(blocks_of(model))


def test_a_flux_single_block_quantises_in_its_norm_and_its_gelu(device):
    model, inputs = fp8_model("flux", device)
    block, calls = model.single_transformer_blocks[0], []
    block.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    infer(model, inputs)
    with torch.no_grad(), launches() as ran:
        block(*calls[0][0], **calls[0][1])
    # One fp8_quantize is for the modulation. The other is the GELU, joined to attention's output.
    assert kernel_counts(ran) == {
        "fp8_quantize": 2,
        "fp8_norm": 1,
        "qk_norm_rope": 1,
        "gated_residual": 2,  # The first single block gets its streams as separate tensors.
    }


@pytest.mark.parametrize(
    "key",
    [
        "ChromaTransformer2DModel",
        "SD3Transformer2DModel/sd35",
        "LTXVideoTransformer3DModel/per_token",
    ],
)
@pytest.mark.usefixtures("stock_fp8_product")
def test_a_traced_block_quantises_in_its_producers(device, key):
    model, inputs = catalogue.build(key, device, BF16)
    with torch.no_grad():
        unquantised = catalogue.run(model, inputs)[0]
        theirs = catalogue.run(quantize_weights(model), inputs)[0]
        catalogue.run(ditfuse.accelerate(model), inputs)
        with torchao_forbidden(), launches() as ran:
            ours = catalogue.run(model, inputs)[0]
    assert {"fp8_norm", "fp8_residual_norm"} <= set(kernel_counts(ran))
    assert relative_error(ours, unquantised) <= CHANCE * relative_error(theirs, unquantised)
    assert not [entry for entry in ditfuse.explain(model).stock if "Block" in entry.kind]


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
@torch.no_grad()
@pytest.mark.usefixtures("stock_fp8_product")
def test_trained_weights_lose_no_more_than_under_torchao(device, name):
    model = released(transformers.AutoModel, name, device).to(BF16)
    x = pictures(8 if device == "cuda" else 2, 224, device).to(BF16)
    unquantised = model(x).last_hidden_state
    theirs = quantize_weights(model)(x).last_hidden_state
    with torchao_forbidden():
        ours = ditfuse.accelerate(model)(x).last_hidden_state
    assert relative_error(ours, unquantised) <= CHANCE * relative_error(theirs, unquantised)


def lone_linear(device, inputs=64, outputs=32, **settings):
    model = nn.Sequential(nn.Linear(inputs, outputs)).to(device, BF16)
    model[0].weight = fp8_weight(model[0].weight, **settings)
    return model.requires_grad_(False)


@pytest.fixture(params=[False, True], ids=["called", "traced"])
def accelerate(request):
    return partial(ditfuse.accelerate, trace=request.param)


def test_a_row_of_zeros_gives_the_bias(make, accelerate):
    model, x = accelerate(lone_linear(make.device)), make(4, 64)
    x[2] = 0
    assert torch.equal(model(x)[2], model[0].bias)


@pytest.mark.parametrize("tokens", [0, 1, 7])
@pytest.mark.parametrize(("inputs", "outputs"), [(3420, 1280), (64, 12), (64, 32)])
def test_any_size(make, accelerate, tokens, inputs, outputs):
    model, x = accelerate(lone_linear(make.device, inputs, outputs)), make(tokens, inputs)
    layer = model[0]
    exact = x.double() @ (layer.weight.qdata.double() * layer.weight.scale).T + layer.bias
    assert model(x).shape == exact.shape
    assert tokens == 0 or relative_error(model(x), exact) < 0.05
    assert ("multiples of 16" in str(ditfuse.explain(model))) == (outputs != 32)


@pytest.mark.parametrize("fast_accum", [True, False])
@pytest.mark.parametrize("granularity", [None, PerTensor()], ids=["row", "tensor"])
@pytest.mark.parametrize("bound", [None, 64.0])
def test_the_weight_s_settings_are_honoured(
    make, accelerate, fast_accum, granularity, bound, monkeypatch
):
    model = lone_linear(make.device, 64, 32, fast_accum=fast_accum, hp_value_lb=bound)
    if granularity:
        plain = model[0].weight.dequantize()
        model[0].weight = fp8_weight(plain, granularity, fast_accum, hp_value_lb=bound)
    layer, x, asked = model[0], make(5, 64), []
    accelerate(model)(x)
    product = scaled_product.scaled_mm
    monkeypatch.setattr(scaled_product, "scaled_mm", lambda *a: asked.append(a[-1]) or product(*a))
    got = model(x)
    assert asked == [fast_accum] or "no FP8 product" in str(ditfuse.explain(model))
    data, scale = ditfuse.reference.fp8_quantize(x, min_scale=(bound or 0) / 448)
    exact = (data.double() * scale) @ (layer.weight.qdata.double() * layer.weight.scale).T
    # Another scale would move the result by 3%.
    assert relative_error(got, exact + layer.bias) < 0.008


def _changed(**attributes):
    def change(weight):
        for name, value in attributes.items():
            setattr(weight, name, value)
        return weight

    return lambda plain: change(fp8_weight(plain))


def _per_tensor_input(plain):
    weight = fp8_weight(plain, PerTensor())
    weight.act_quant_kwargs.granularity = PerTensor()
    return weight


@pytest.mark.parametrize(
    ("quantise", "reason"),
    [
        (_changed(act_quant_kwargs=None), "only its weight is quantised"),
        (_per_tensor_input, "granularity=PerRow()"),
        (lambda plain: fp8_weight(plain, hp_value_ub=1.0), "activation_value_ub"),
        (lambda plain: fp8_weight(plain, hp_value_lb=1000.0), "activation_value_lb"),
        (lambda plain: fp8_weight(plain, float8_dtype=torch.float8_e5m2), "another FP8 format"),
    ],
)
@pytest.mark.usefixtures("stock_fp8_product")
def test_other_settings_are_left_to_torchao_with_the_reason(make, accelerate, quantise, reason):
    model, x = nn.Sequential(nn.Linear(64, 32)).to(make.device, BF16), make(5, 64)
    model[0].weight = quantise(model[0].weight)
    if "format" in reason and make.device == "cuda":
        pytest.skip("PyTorch has no row-scaled product of e5m2 on most cards")
    with torch.no_grad(), launches() as ran:
        expected = model(x)
        assert_same_bits(accelerate(model)(x), expected)
    assert not ran and reason in str(ditfuse.explain(model))


def test_a_wish_for_another_library_s_kernels_is_left_to_torchao():
    weight = fp8_weight(torch.randn(32, 64))
    others = set(KernelPreference) - {KernelPreference.AUTO, KernelPreference.TORCH}
    for weight.kernel_preference in others:
        assert "another library" in torchao_weights.obstacle(weight)
    assert others


@pytest.mark.parametrize("version", ["0.15.0", "0.19.0+cu130"])
@pytest.mark.usefixtures("stock_fp8_product")
def test_an_untested_torchao_is_left_alone(make, version, monkeypatch):
    monkeypatch.setattr("torchao.__version__", version)
    model = lone_linear(make.device)
    with launches() as ran:
        ditfuse.accelerate(model, trace=False)(make(5, 64))
    assert not ran and f"not tested against torchao {version}" in str(ditfuse.explain(model))


def test_a_slow_product_is_reported(make, monkeypatch):
    monkeypatch.setattr(scaled_product, "_works", lambda *arguments: False)
    monkeypatch.setattr(scaled_product, "_found", {})
    model = ditfuse.accelerate(lone_linear(make.device))
    assert "has no FP8 product here" in str(ditfuse.explain(model))


@pytest.mark.usefixtures("stock_fp8_product")
def test_an_input_that_needs_a_gradient_goes_to_torchao(make, accelerate):
    model, x = lone_linear(make.device), make(5, 64).requires_grad_()
    expected = model(x)
    with launches() as ran:
        got = accelerate(model)(x)
    assert_same_bits(got.detach(), expected.detach())
    assert not ran and got.requires_grad == expected.requires_grad
    assert "needs a gradient" in str(ditfuse.explain(model))


@pytest.mark.parametrize("name", ["flux", "wan"])
def test_layers_that_disagree_on_a_bound_each_get_their_own(device, name, monkeypatch):
    model, inputs = build(name, device, BF16)
    for path, layer in quantize_weights(model).named_modules():
        if path.endswith("to_k"):
            layer.weight = fp8_weight(layer.weight.dequantize(), hp_value_lb=100.0)
    expected = infer(ditfuse.accelerate(model), inputs)
    monkeypatch.setattr(fp8_inputs, "takes_fp8", lambda module: False)
    assert_same_bits(infer(model, inputs), expected)


@pytest.mark.parametrize("name", ["flux", "flux2", "wan", "qwen_image"])
def test_a_model_may_be_quantised_in_part(device, name):
    """Each layer of the first block of each kind stays unquantised in turn."""
    model, inputs = build(name, device, BF16)
    unquantised, plain = (
        infer(model, inputs),
        {m: m.weight for m in model.modules() if type(m) is nn.Linear},
    )
    error = relative_error(infer(ditfuse.accelerate(quantize_weights(model)), inputs), unquantised)
    for block in {type(block): block for block in reversed(blocks_of(model))}.values():
        for layer in fp8_layers(block):
            quantised, layer.weight = layer.weight, plain[layer]
            with torchao_forbidden():
                assert relative_error(infer(model, inputs), unquantised) <= 1.3 * error
            layer.weight = quantised
