"""Inputs that have broken other kernel libraries, each with its right value."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter

import ditfuse
from support.call import DTYPES, Call, Maker, assert_same_bits, launches
from support.cases import CASES, TOKENS, each_case, gate_add, gated_norm, plain_norm, rope
from support.oracle import verify

BF16 = torch.bfloat16
each_norm = pytest.mark.parametrize("norm_type", ["layer", "rms"])


@pytest.fixture
def make(device):
    return Maker(device)


@pytest.fixture
def large_memory(request):
    """For tests that take tens of gigabytes, which the other workers then need back."""
    on_gpu = "cuda" in request.node.callspec.params.values()
    if on_gpu and torch.cuda.is_available() and torch.cuda.mem_get_info()[1] < 60e9:
        pytest.skip("needs a GPU of 60 GB")
    yield
    torch.cuda.empty_cache()


def alt(a, device, *rows, width=64, dtype=BF16):
    """Rows of +a, -a, +a, ..., which both norms turn into alt(1)."""
    return torch.tensor([a, -a], dtype=dtype, device=device).repeat(*rows, width // 2)


def norms_of(x, eps=1e-6):
    """Every op that normalises, on x of [rows, width]."""
    yield Call("rmsnorm", input=x, eps=eps)
    for norm_type in ("layer", "rms"):
        yield plain_norm(x, norm_type=norm_type, eps=eps)
        yield gated_norm(torch.zeros_like(x), x, norm_type=norm_type, eps=eps)
        yield rope(x[:, None], norm_type=norm_type, eps=eps)


def calls_on(x, make):
    """Every op that takes activations, on x of [B, S, D]."""
    width = x.shape[-1]
    yield Call("rmsnorm", input=x, weight=make(width))
    yield plain_norm(x, make(width), make(width), weight=make(width), bias=make(width))
    yield gated_norm(x, x, make(width), make(width), make(width), "rms", make(width))
    yield gate_add(x, x, make(width))
    yield rope(x, x, make(width), make(width))
    yield Call("gelu", x=x)
    yield Call("silu_mul", a=x, b=x)
    yield Call("gelu_mul", a=x, b=x, approximate="tanh")


def test_packed_views_are_read_in_place(make):
    x = make(2 * 7680).as_strided((2, 5, 4, 128), (7680, 1536, 128, 1), 512)
    for call in calls_on(x, make):
        with launches() as ran:
            results = verify(call)
        assert ran.total() == 1 and "strided" not in next(iter(ran))
        assert_same_bits(results, call.map(torch.Tensor.contiguous).function())


def test_transposed_residual(make):
    residual, update, gate = make(1, 2240, 7).mT, make(1, 7, 2240), make(1, 1, 2240)
    assert residual.stride() == (15680, 1, 7)
    assert_same_bits(ditfuse.residual_gate_add(residual, update, gate), residual + update * gate)
    for call in calls_on(residual, make):
        assert_same_bits(verify(call), call.map(torch.Tensor.contiguous).function())


@each_case
@pytest.mark.parametrize("offset, gap", [(1, 0), (0, 1)])
def test_each_operand_misaligned_in_turn(make, name, offset, gap):
    call = CASES[name](make, TOKENS)
    for operand, tensor in call.tensors.items():
        shape = (*tensor.shape[:-1], tensor.shape[-1] + gap)
        padded = tensor.new_zeros(offset + math.prod(shape))[offset:].view(shape)
        verify(call.replace(**{operand: padded[..., : tensor.shape[-1]].copy_(tensor)}))


@each_norm
def test_guidance_batch(device, norm_type):
    modulation = torch.zeros(2, 1, 384, dtype=BF16, device=device)
    shift, scale, gate, *_ = modulation.chunk(6, -1)
    shift[0], shift[1], gate[0], gate[1] = 1, 2, 1, 2
    zeros = torch.zeros(2, 3, 64, dtype=BF16, device=device)
    for x in (zeros, zeros[:1].expand(2, -1, -1)):
        for call in (
            plain_norm(x, scale, shift, norm_type),
            gated_norm(x, x, gate, scale, shift, norm_type),
            gate_add(x, x + 1, gate),
        ):
            y = verify(call)[0]
            assert (y[0] == 1).all() and (y[1] == 2).all()


def test_two_axes_mean_samples_even_when_tokens_are_as_many(device):
    x, shift = torch.zeros(3, 3, 8, device=device), torch.arange(3.0, device=device)
    y = ditfuse.fused_norm_scale_shift(x, None, None, None, shift[:, None].repeat(1, 8), "rms")
    assert y[:, :, 0].tolist() == [[0, 0, 0], [1, 1, 1], [2, 2, 2]]
    for residual in (x, x.to("meta")):
        with pytest.raises(RuntimeError, match=r"ambiguous.*\[B,1,D\].*\[1,S,D\]"):
            ditfuse.residual_gate_add(residual, residual, residual[0])


def test_frames(device, make):
    per_frame = torch.tensor([[0, 1, 2], [10, 11, 12]], dtype=BF16, device=device)
    per_frame = per_frame[..., None, None].repeat(1, 1, 1, 64)

    def calls(tokens):
        x = torch.zeros(2, tokens, 64, dtype=BF16, device=device)
        return plain_norm(x, None, per_frame), gate_add(x, x + 1, per_frame)

    for call in calls(6):
        assert verify(call)[0][..., 5].tolist() == [[0, 0, 1, 1, 2, 2], [10, 10, 11, 11, 12, 12]]
    for call in calls(7):
        with pytest.raises(RuntimeError, match="F dividing S"):
            call.function()
    x = make(2, 6, 64)
    verify(gated_norm(x, x, make(2, 2, 1, 64), make(1, 3, 1, 64), make(2, 6, 1, 64)))


def test_rounding_order(device):
    residual = torch.full((1, 1, 64), -1.015625, dtype=BF16, device=device)
    factor = torch.full_like(residual, 1.0078125)
    assert (verify(gate_add(residual, factor, factor))[0] == 0).all()
    assert (verify(gated_norm(residual, factor, factor))[1] == 2**-14).all()


@pytest.mark.parametrize("gate_shape", [(), (1,), (64,)])
@pytest.mark.parametrize("residual_dtype", DTYPES, ids=str)
def test_gate_add_follows_eager_promotion(make, residual_dtype, gate_shape):
    for update_dtype in DTYPES:
        for gate_dtype in DTYPES:
            residual, update = make(9, 64, dtype=residual_dtype), make(9, 64, dtype=update_dtype)
            verify(gate_add(residual, update, make(*gate_shape, dtype=gate_dtype)))


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_every_16_bit_value_and_every_tie(device, dtype):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    for gate in (1.0, 1.5, 0.001, 1000.0):
        gate = torch.tensor([gate], device=device)
        for part in (values, values[1:], values[::3]):
            result = ditfuse.residual_gate_add(part.flip(0), part, gate)
            assert_same_bits(result, (part.flip(0) + part * gate).to(dtype))


@pytest.mark.parametrize("width", [3072, 128, 1001])
def test_batch_invariance_at_size(make, width):
    x = make.fp32(4096, width)
    for call in (Call("rmsnorm", input=x), plain_norm(x), gated_norm(x, x)):
        whole = call.function()
        for size in (1, 255, 256):
            for start in range(0, 4096, 1020 if size == 1 else size):
                rows = slice(start, start + size)
                results = call.map(lambda t, rows=rows: t[rows]).function()
                assert_same_bits(results, [result[rows] for result in whole])


def test_one_row_of_an_oddly_strided_tensor_keeps_its_bits(make):
    x = make.fp32(16, 1025)[:, :1024]
    whole = ditfuse.rmsnorm(x)
    for row in range(0, 16, 4):  # these rows happen to start on 16 bytes
        assert_same_bits(ditfuse.rmsnorm(x[row : row + 1]), whole[row : row + 1])


@each_case
def test_strides_past_32_bits(make, name, large_memory):
    call = CASES[name](make, TOKENS)
    expected = call.function()

    def spread(tensor):
        """The second sample starts 2^31 elements on. The pages between are never touched."""
        strides = (2**31, *tensor[0].contiguous().stride())
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)

    for operand, tensor in call.tensors.items():
        if tensor.shape[0] == 2 and call.op != "patch_embed":
            verify(call.replace(**{operand: spread(tensor)}))
    if call.has_out:
        out = [spread(torch.zeros_like(expected[0])), *map(torch.zeros_like, expected[1:])]
        assert_same_bits(call.function(out), expected)
    else:
        lead = next(iter(call.tensors))
        assert_same_bits(call.replace(**{lead: spread(call.lead)}).function(), expected)


def test_more_than_2_to_the_32_elements(cuda, large_memory):
    make = Maker(cuda)
    for rows in (699052, 1398103):
        x = torch.zeros(rows, 3072, dtype=BF16, device=cuda)
        x[-1] = alt(2, cuda, width=3072)
        assert torch.equal(ditfuse.rmsnorm(x)[-1], alt(1, cuda, width=3072))
        heads = x.view(rows, 24, 128)
        calls = [*calls_on(x[:, None], make), rope(heads, None, make(128))]
        calls += [Call("rmsnorm", input=x[:, 1:]), Call("gelu", x=x[:, 1:])]
        calls += [Call("patch_rows", x=heads[:, None], frames=1, height=2, width=2)]
        for call in calls:
            ends = verify(call.map(lambda t: t[-2:] if t.dim() > 1 else t))
            for result, end in zip(call.function(), ends, strict=True):
                assert_same_bits(result[-2:], end)
                assert all((chunk == end[0]).all() for chunk in result[:-1].split(2**16))
            del result
        del x, heads, calls, call
        t = torch.zeros(rows, device=cuda)
        t[-1] = 999
        last = ditfuse.timestep_embedding(t, 3072, out_dtype=BF16)[-1].clone()
        assert_same_bits(last, ditfuse.timestep_embedding(t[-1], 3072, out_dtype=BF16))


def test_grid_limits(make):
    many = 65537
    for x in (make(1, many, 8), make(many, 1, 8)):
        for call in calls_on(x, make):
            verify(call)
    x = make(1, many, 8)
    verify(gated_norm(x, x, make(1, many, 1, 8), None, make(1, many, 1, 8)))
    verify(plain_norm(make(many, 1, 8), make(many, 8)))
    verify(Call("timestep_embedding", t=make.fp32(many), dim=8))
    verify(Call("patch_rows", x=make(many, 1, 2, 2), frames=1, height=2, width=2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_mixed_dtypes(device, dtype):
    x, weight = alt(2, device, 3), torch.full((64,), 1.5, dtype=dtype, device=device)
    for call in (Call("rmsnorm", input=x, weight=weight), plain_norm(x, weight=weight)):
        assert_same_bits(verify(call), alt(1.5, device, 3))


def test_autocast_gives_one_dtype_eager_and_compiled(device, compiler):
    linear, weight = torch.nn.Linear(64, 64, device=device), torch.ones(64, device=device)

    def model(x):
        return ditfuse.rmsnorm(linear(x), weight)

    x = torch.randn(3, 64, device=device)
    with torch.autocast(device, BF16):
        assert model(x).dtype == compiler(model)(x).dtype == BF16


def test_timestep_precision(device):
    t = torch.tensor([999, 998.39, 100000], device=device)
    sines = verify(Call("timestep_embedding", t=t, dim=256))[0][:, 0].tolist()
    assert sines[:2] == pytest.approx([-0.02646, -0.59434], abs=1e-5)
    assert sines[2] == pytest.approx(0.0357488, abs=1e-7)
    # Neither fits a float32.
    for t in (torch.tensor([2**24 + 1]), torch.tensor([1e7 + 0.25], dtype=torch.float64)):
        sine = ditfuse.timestep_embedding(t.to(device), 2)[0, 0].item()
        assert sine == pytest.approx(math.sin(t.item()), abs=3e-7)


@pytest.mark.parametrize(
    "dtype", [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn], ids=str
)
def test_timesteps_of_rare_dtypes(device, dtype):
    t = torch.tensor([0, 3, 240], device=device)
    assert_same_bits(ditfuse.timestep_embedding(t.to(dtype), 9), ditfuse.timestep_embedding(t, 9))


@pytest.mark.parametrize("width", [1, 65, 1152, 2520, 3584, 16384, 16385, 300001])
def test_widths_keep_guard_bytes(make, width):
    x = make(1, 33 if width < 10**5 else 2, width)
    for call in calls_on(x, make):
        results = verify(call)
        buffers = [r.new_full((r.numel() + 128,), math.nan) for r in results]
        call.function([b[64:-64].view(x.shape) for b in buffers])
        for buffer, result in zip(buffers, results, strict=True):
            assert_same_bits(buffer[64:-64], result.flatten())
            assert buffer.isnan().sum() == 128


@pytest.mark.parametrize("shape", [(3, 0, 64), (0, 1, 64), (3, 2, 0)])
def test_empty(make, shape):
    calls = [
        *calls_on(make(*shape), make),
        Call("rmsnorm", input=make(0, 64), weight=make(64)),
        Call("timestep_embedding", t=make(0), dim=8),
        Call("patch_embed", x=make(0, 1176), weight=make(8, 3, 2, 14, 14), bias=make(8)),
        Call("patch_embed", x=make(0, 3, 4, 4), weight=make(8, 3, 2, 2)),
    ]
    for call in calls:
        call = call.map(lambda t: t.detach().requires_grad_())
        with launches() as ran:
            results = verify(call)
        assert not ran and not any(result.numel() for result in results)
        sum(result.sum() for result in results).backward()
        for tensor in call.tensors.values():
            assert_same_bits(tensor.grad.abs(), torch.zeros_like(tensor))
    verify(Call("rmsnorm", input=make(2, 8)))


def test_float16_range(device):
    for call in norms_of(alt(60000, device, 3, dtype=torch.float16)):
        assert_same_bits(verify(call)[0].view(3, 64), alt(1, device, 3, dtype=torch.float16))
    for call in norms_of(torch.zeros(3, 64, dtype=torch.float16, device=device), eps=1e-12):
        assert not verify(call)[0].any()


@pytest.mark.parametrize("width", [64, 66, 3072, 20000])
def test_cancellation(device, width):
    x = 10000 + alt(1, device, 3, width=width, dtype=torch.float32)
    for call in norms_of(x):
        if call.arguments.get("norm_type") == "layer":
            torch.testing.assert_close(verify(call)[0].view(x.shape), x - 10000, rtol=0, atol=1e-5)


@pytest.mark.parametrize("width", [72, 1536, 2432, 1001])
def test_a_constant_row_centres_to_zero(device, width):
    x = torch.tensor([3.0, 0.7, 1000.0], dtype=BF16, device=device)[:, None].repeat(1, width)
    assert not verify(plain_norm(x))[0].any()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_value_spoils_its_own_row_only(make, bad):
    x = make(5, 64)
    clean = [call.function()[0] for call in norms_of(x)]
    x[2, 7] = bad
    for call, expected in zip(norms_of(x), clean, strict=True):
        y = call.function()[0]
        assert y.view(5, 64)[2, 7].isnan()
        assert_same_bits(y[[0, 1, 3, 4]], expected[[0, 1, 3, 4]])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_activations_over_their_whole_range(device, dtype):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(BF16).to(dtype)
    x = torch.cat([x[x.abs() < 6e4], torch.linspace(-20, 20, 100001, device=device).to(dtype)])
    ones = torch.ones_like(x)
    nan = torch.full((8,), math.nan, dtype=dtype, device=device)
    for call in (
        Call("gelu", x=x),
        Call("gelu", x=x, approximate="tanh"),
        Call("silu_mul", a=x, b=ones),
    ):
        verify(call)
        assert call.map(lambda t: nan).function()[0].isnan().all()
        assert (call.map(lambda t: nan.nan_to_num(math.inf)).function()[0] == math.inf).all()


def test_the_skip_path_hides_no_gradient(device):
    make = Maker(device, torch.float32)
    for trained in range(2):
        operands = [make(3, 64), make(64)]
        x, weight = operands
        leaf = operands[trained].requires_grad_()
        (x + ditfuse.rmsnorm(x, weight)).sum().backward()  # an expanded gradient
        (expected,) = torch.autograd.grad((x + F.rms_norm(x, [64], weight, 1e-6)).sum(), leaf)
        torch.testing.assert_close(leaf.grad, expected)


def test_one_tensor_as_two_operands_is_counted_once_each(device):
    x = torch.randn(5, 8, device=device, requires_grad=True)
    got = torch.autograd.grad(ditfuse.silu_mul(x, x * 2).sum() + ditfuse.silu_mul(x, x).sum(), x)
    torch.testing.assert_close(got, torch.autograd.grad((F.silu(x) * x * 3).sum(), x))


def test_an_unused_result_sends_no_gradient(make):
    q, k = make(3, 2, 8).requires_grad_(), make(3, 2, 8).requires_grad_()
    rope(q, k).function()[0].sum().backward()
    assert q.grad is not None and k.grad is None


def test_overwriting_a_saved_tensor_is_noticed(device):
    x, weight = torch.randn(3, 8, device=device), torch.ones(8, device=device, requires_grad=True)
    y = x * weight
    ditfuse.rmsnorm(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_fake_strides(make, compiler):
    x = make.fp32(2, 64, 5).transpose(1, 2)
    for call in calls_on(x, make):
        torch.library.opcheck(*call.schema_call())

    def model(x):
        return ditfuse.rmsnorm(x).view(-1) + ditfuse.gelu(x).view(-1)

    assert_same_bits(compiler(model)(x), model(x))


def test_mutation_under_compile(make, compiler):
    def model(base, weight):
        ditfuse.rmsnorm(base[0], weight, out=base[0])
        return base * 2

    base, weight = make(2, 3, 64), make(64)
    copy = base.clone()
    assert_same_bits(compiler(model)(base, weight), model(copy, weight))
    assert_same_bits(base, copy)


def test_no_recompiles(make, compiler):
    counter = CompileCounter()

    def block(x, modulation):
        gate, scale, shift = modulation.chunk(3, -1)
        y = ditfuse.fused_norm_scale_shift(x, None, None, scale, shift, "layer")
        return ditfuse.residual_gate_add(x, ditfuse.rmsnorm(y), gate)

    compiled = compiler(block, backend=counter, dynamic=True)
    for tokens in (17, 256, 4097):
        inputs = make(2, tokens, 64), make(2, 1, 192)
        assert_same_bits(compiled(*inputs), block(*inputs))
    assert counter.frame_count == 1


def test_wrong_stream(cuda):
    x = alt(2, cuda, 3)
    ditfuse.rmsnorm(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ditfuse.rmsnorm(x)
    x.copy_(alt(-2, cuda, 3))
    graph.replay()
    assert_same_bits(y, alt(-1, cuda, 3))


def test_wrong_device_leaves_cuda_usable(cuda):
    with pytest.raises(RuntimeError, match="weight must be on input's device, cuda:0, got cpu"):
        ditfuse.rmsnorm(alt(2, cuda, 3), torch.ones(64))
    assert_same_bits(ditfuse.rmsnorm(alt(2, cuda, 3)), alt(1, cuda, 3))


@each_case
def test_dependent_launches_equal_serial_ones(cuda, name):
    """Our own kernel, which lets the next one start early, rewrites each operand in turn."""
    make = Maker(cuda)
    call = CASES[name](make, TOKENS)
    # A wide row keeps the producer busy long after it has let the consumer in.
    slow = make(2**18 + 1)
    graph, steps = torch.cuda.CUDAGraph(), []
    for operand, tensor in call.tensors.items():
        if tensor.is_floating_point():
            buffer = torch.zeros_like(slow, dtype=tensor.dtype)
            late = call.replace(**{operand: buffer[-1 - tensor.numel() : -1].view(tensor.shape)})
            for source in (slow.to(tensor.dtype), -slow.to(tensor.dtype)):
                ditfuse.rmsnorm(source, out=buffer)
                torch.cuda.synchronize()
                steps.append((source, buffer, late, late.function()))
    wrong = torch.zeros((), dtype=torch.bool, device=cuda)
    with torch.cuda.graph(graph):
        wrong |= False
        for source, buffer, late, expected in steps:
            ditfuse.rmsnorm(source, out=buffer)
            for result, want in zip(late.function(), expected, strict=True):
                wrong |= (result != want).any()
    for _ in range(2000 // max(len(steps), 1)):
        graph.replay()
    assert not wrong


def test_no_validation(make):
    x, out = make(2, 128), torch.zeros(2, 64, dtype=BF16, device=make.device)
    with launches() as ran:
        with pytest.raises(
            RuntimeError, match=r"rmsnorm: weight must have shape \[128\], got \[64\]"
        ):
            ditfuse.rmsnorm(x, make(64))
        with pytest.raises(RuntimeError, match=r"out must have shape \[2, 128\], got \[2, 64\]"):
            ditfuse.rmsnorm(x, out=out)
    assert not ran and not out.any()


def test_lazy_views_mean_what_they_say(make):
    turns = torch.view_as_complex(make.fp32(3, 4, 2)).conj()
    verify(rope(make(3, 2, 8), cos=turns.real, sin=turns.imag))
    x = make(3, 8)
    original, shared = x.clone(), torch._lazy_clone(x)
    assert_same_bits(ditfuse.gelu(shared, out=shared), ditfuse.gelu(original))
    assert_same_bits(x, original)
