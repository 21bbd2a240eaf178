"""`fp8.linear`, through PyTorch's row-scaled product and through each of its fallbacks."""

import io

import pytest
import torch

from ditfuse import fp8
from ditfuse._core import scaled_product
from specs.fp8 import FP8
from support.call import Maker, assert_same_bits, overload
from support.cases import each_dtype
from support.recorders import each_recorder


def _without_row_scales(product):
    def limited(x, weight, x_scale, *rest):
        if x_scale.numel() > 1:
            raise RuntimeError("Per-row scaling is not supported for this platform")
        return product(x, weight, x_scale, *rest)

    return limited


def _ignoring_scales(product):
    def wrong(x, weight, x_scale, weight_scale, *rest):
        return product(x, weight, x_scale.new_ones(()), x_scale.new_ones(()), *rest)

    return wrong


def _missing(product):
    def refuse(*arguments):
        raise RuntimeError("this needs a card of compute capability 8.9")

    return refuse


FAULTS = {
    "as installed": lambda product: product,
    "no row scales": _without_row_scales,
    "wrong values": _ignoring_scales,
    "missing": _missing,
}


@pytest.fixture(params=FAULTS)
def fault(request, monkeypatch):
    """Stands in for the cards and releases whose product is limited or broken."""
    faulty = FAULTS[request.param](scaled_product.scaled_mm)
    monkeypatch.setattr(scaled_product, "scaled_mm", faulty)
    monkeypatch.setattr(scaled_product, "_found", {})
    return request.param


def operands(make, rows=(2, 5), inputs=64, outputs=48):
    """The rows differ in size, so that a scale in the wrong place shows."""
    x, weight = make(*rows, inputs) * make(*rows, 1), make(outputs, inputs) * make(outputs, 1)
    return fp8.quantize(x), *fp8.quantize(weight), make(outputs)


def verify_linear(x, weight, weight_scale, bias=None, out_dtype=torch.bfloat16, **options):
    got = fp8.linear(x, weight, weight_scale, bias, out_dtype=out_dtype, **options)
    a, b = x[0].double() * x[1], weight.double() * weight_scale.reshape(-1, 1)
    offset = 0 if bias is None else bias.double()
    exact, terms = a @ b.T + offset, a.abs() @ b.abs().T + abs(offset)
    assert (got.shape, got.dtype) == (exact.shape, out_dtype) and got.is_contiguous()
    # A fallback rounds up to three times, and the bias may be cast. Hopper's tensor cores keep
    # about 14 bits of an FP8 sum.
    bound = 2 * torch.finfo(out_dtype).eps + (2**-10 if got.is_cuda else 2**-20)
    assert ((got - exact).abs() <= bound * terms + 2**-24).all()
    return got


@each_dtype
@pytest.mark.parametrize("fast_accum", [True, False])
def test_matches_float64(make, fault, dtype, fast_accum):
    x, weight, scales, bias = operands(make)
    for scale in (scales, scales[:, 0], scales.T, scales[0, 0], scales[:1]):
        for offset in (None, bias, bias.float()):
            verify_linear(x, weight, scale, offset, dtype, fast_accum=fast_accum)


def test_a_fallback_is_chosen_with_its_reason(make, fault):
    drawback = scaled_product.choose_method(operands(make)[1], torch.bfloat16, True).drawback
    if fault == "missing":
        assert "no FP8 product" in drawback
    elif fault != "as installed":
        assert "this PyTorch has no" in drawback
    elif make.device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert drawback is None


@pytest.mark.parametrize("tokens", [0, 1, 7])
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(3420, 1280), (64, 12), (64, 16), (0, 16), (16, 0)]
)
def test_any_size(make, tokens, inputs, outputs):
    verify_linear(*operands(make, (tokens,), inputs, outputs))


def test_a_single_row_without_a_token_axis(make):
    verify_linear(*operands(make, ()))


def test_strided_and_unaligned_operands(make, fault):
    def shifted(tensor):
        storage = tensor.new_empty(tensor.numel() + 1)
        return storage[1:].view(tensor.shape).copy_(tensor)

    (data, scale), *others = operands(make)
    expected = verify_linear((data, scale), *others)
    assert_same_bits(
        fp8.linear(tuple(map(shifted, (data, scale))), *map(shifted, others)), expected
    )
    verify_linear((data[:, 1:], scale[:, 1:]), others[0].T.contiguous().T, *others[1:])


@each_dtype
def test_a_row_of_zeros_gives_the_bias(device, fault, dtype):
    make = Maker(device, dtype)
    x, (_, weight, scales, bias) = make(4, 64), operands(make)
    x[2] = 0
    assert torch.equal(verify_linear(fp8.quantize(x), weight, scales, bias, dtype)[2], bias)


def test_float16_survives_unscaled_sums_beyond_its_range(device, fault):
    x = fp8.quantize(torch.ones(2, 512, dtype=torch.float16, device=device))
    weight = fp8.quantize(torch.full((16, 512), 0.01, device=device))
    # Fast accumulation truncates each of these equal terms the same way, and loses 0.7% on Hopper.
    result = fp8.linear(x, *weight, out_dtype=torch.float16, fast_accum=False)
    torch.testing.assert_close(result, torch.full_like(result, 5.12))
    assert fp8.linear(x, *weight, out_dtype=torch.float16).isfinite().all()


def test_autocast_changes_nothing(make, fault):
    given = operands(make)
    with torch.autocast(make.device, torch.bfloat16):
        got = fp8.linear(*given, out_dtype=torch.float32)
    assert_same_bits(got, verify_linear(*given, torch.float32))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("data", torch.Tensor.float),
        ("scale", torch.Tensor.half),
        ("scale", lambda t: t[..., 0]),
        ("weight", torch.Tensor.bfloat16),
        ("weight", lambda t: t.T),
        ("weight", lambda t: t.to("meta")),
        ("weight_scale", lambda t: t[:2]),
        ("bias", lambda t: t[:2]),
        ("bias", torch.Tensor.int),
        ("out_dtype", lambda dtype: FP8),
    ],
)
def test_a_bad_argument_is_named(make, name, change):
    x, *others = operands(make)
    names = ("data", "scale", "weight", "weight_scale", "bias", "out_dtype")
    given = dict(zip(names, (*x, *others, torch.bfloat16), strict=True))
    given[name] = change(given[name])
    data, scale, *others, dtype = given.values()
    with pytest.raises(RuntimeError, match=f"ditfuse.fp8.linear: {name} must"):
        fp8.linear((data, scale), *others, out_dtype=dtype)
    with pytest.raises(RuntimeError, match=f"ditfuse.fp8.linear: {name} must"):
        overload("fp8_linear")(*given.values(), True)


def test_a_plain_tensor_is_no_input(make):
    with pytest.raises(ValueError, match=r"x must be \(data, scale\), got Tensor"):
        fp8.linear(make(2, 64), *operands(make)[1:])


def test_a_gradient_is_refused_by_name(make):
    x, weight, scales, bias = operands(make)
    bias.requires_grad_()
    with pytest.raises(RuntimeError, match=r"fp8\.linear: bias .*gradient"):
        fp8.linear(x, weight, scales, bias)
    with pytest.raises(RuntimeError, match=r"fp8\.linear: bias .*gradient"):
        overload("fp8_linear")(*x, weight, scales, bias, torch.bfloat16, True)
    with torch.no_grad():
        verify_linear(x, weight, scales, bias)


class Layer(torch.nn.Module):
    def forward(self, x, weight, scales, bias):
        return fp8.linear(fp8.gelu(x), weight, scales, bias)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_every_length(make, compiler):
    compiled, weights = compiler(Layer(), dynamic=True), operands(make)[1:]
    for tokens in (5, 33):
        x = make(2, tokens, 64)
        assert_same_bits(compiled(x, *weights), Layer()(x, *weights))


@each_recorder
def test_a_recorded_graph_holds_the_op(make, record):
    weights, x = operands(make)[1:], make(2, 5, 64)
    graph, text = record(lambda *given: Layer()(*given), torch.zeros_like(x), *weights)
    assert "fp8_linear" in text
    assert_same_bits(graph(x, *weights), Layer()(x, *weights))


def test_export_saved_and_loaded(make):
    inputs, file = (make(2, 5, 64), *operands(make)[1:]), io.BytesIO()
    torch.export.save(torch.export.export(Layer(), inputs), file)
    file.seek(0)
    assert_same_bits(torch.export.load(file).module()(*inputs), Layer()(*inputs))


def test_a_cuda_graph_reads_new_values(cuda, fault):
    make = Maker(cuda)
    inputs, graph = (make(2, 5, 64), *operands(make)[1:]), torch.cuda.CUDAGraph()
    Layer()(*inputs)
    with torch.cuda.graph(graph):
        result = Layer()(*inputs)
    inputs[0].normal_()
    graph.replay()
    assert_same_bits(result, Layer()(*inputs))
