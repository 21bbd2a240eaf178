"""Every family gives the stock model's answers, on our kernels."""

from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import ditfuse
from ditfuse.integrations.families import vision_towers
from ditfuse.integrations.fusion import FUSIONS
from ditfuse.integrations.joins import join_tokens, project_joined
from ditfuse.integrations.slots import MARK
from support import vaes
from support.call import Allocations, as_tuple, launches
from support.small_models import (
    SMALL,
    TOWERS,
    assert_matches,
    blocks_of,
    build,
    each_diffusion_family,
    each_family,
    each_model,
    fused_blocks,
    infer,
    infer_fused,
    kernel_counts,
    output,
    relative_error,
)

each_tower = pytest.mark.parametrize("name", TOWERS)


@each_model
@pytest.mark.parametrize("batch", [1, 2])
def test_float32_matches_stock(device, name, batch):
    model, inputs = build(name, device, batch=batch)
    expected = infer(model, inputs)
    assert ditfuse.accelerate(model) is model
    assert len(fused_blocks(model)) == len(blocks_of(model))
    assert_matches(infer_fused(model, inputs), expected)
    with torch.inference_mode():
        assert_matches(output(model, inputs), expected)


@each_model
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_lose_no_accuracy(device, name, dtype):
    exact = infer(*build(name, device))
    model, inputs = build(name, device, dtype)
    stock = infer(model, inputs)
    fused = infer_fused(ditfuse.accelerate(model), inputs)
    assert fused.dtype == stock.dtype
    assert relative_error(fused, exact) <= 1.15 * relative_error(stock, exact)


@each_family
def test_autocast_keeps_every_block_s_dtypes(device, name):
    model, inputs = build(name, device)
    exact, dtypes = infer(model, inputs), []
    for block in blocks_of(model):
        block.register_forward_hook(
            lambda _, args, out: dtypes.append([x.dtype for x in as_tuple(out)])
        )
    with torch.autocast(device, torch.bfloat16):
        stock = infer(model, inputs)
        fused = infer_fused(ditfuse.accelerate(model), inputs)
    assert dtypes[: len(dtypes) // 2] == dtypes[len(dtypes) // 2 :]
    assert relative_error(fused, exact) <= 1.15 * relative_error(stock, exact)


@pytest.mark.parametrize("name", ["qwen_image", "hunyuan_video"])
def test_values_are_joined_without_a_copy_unless_a_layer_is_watched(device, name, monkeypatch):
    model, inputs = build(name, device, batch=1)
    expected, stock, joins = infer(model, inputs), torch.cat, []
    monkeypatch.setattr(torch, "cat", lambda *a, **k: joins.append(1) or stock(*a, **k))

    def count_joins():
        joins.clear()
        assert_matches(infer_fused(model, inputs), expected)
        return len(joins)

    ditfuse.accelerate(model)
    count_joins()  # fills the model's own caches
    unwatched, seen = count_joins(), []
    model.transformer_blocks[0].attn.to_v.register_forward_hook(lambda *_: seen.append(1))
    assert count_joins() == unwatched + 1 and seen


@each_diffusion_family
def test_attention_gets_its_gradient_in_one_layout(device, name, monkeypatch):
    """In a stock single-stream block it is a slice of the joined tensor's."""
    stock, is_dense = torch.nn.functional.scaled_dot_product_attention, []

    def watched(*args, **kwargs):
        result = stock(*args, **kwargs)
        result.register_hook(lambda g: is_dense.append(g.transpose(1, 2).is_contiguous()))
        return result

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    model, inputs = build(name, device)
    output(ditfuse.accelerate(model), inputs).sin().sum().backward()
    assert is_dense and all(is_dense)


@each_model
@pytest.mark.parametrize("checkpointed", [False, True])
def test_gradients_match_stock(device, name, checkpointed):
    model, inputs = build(name, device)
    model.train()
    if checkpointed:
        (
            model.gradient_checkpointing_enable
            if name in TOWERS
            else model.enable_gradient_checkpointing
        )()
    leaves = [inputs["hidden_states"].requires_grad_(), *model.parameters()]
    entries = []
    last_linear = [m for m in blocks_of(model)[0].modules() if type(m) is torch.nn.Linear][-1]
    last_linear.register_forward_pre_hook(lambda *_: entries.append(1))

    def gradients():
        entries.clear()
        found = torch.autograd.grad(output(model, inputs).sin().sum(), leaves, allow_unused=True)
        assert len(entries) == 1 + checkpointed
        return found

    expected = gradients()
    ditfuse.accelerate(model)
    with launches() as ran:
        got = gradients()
    assert kernel_counts(ran)["qk_norm_rope"]
    assert [g is None for g in got] == [g is None for g in expected]
    # Some gradients, such as a key bias's, are zero but for rounding.
    typical = torch.stack([g.abs().max() for g in expected if g is not None]).median()
    for a, b in zip(got, expected, strict=True):
        if b is not None:
            torch.testing.assert_close(a, b, rtol=0, atol=1e-3 * float(max(b.abs().max(), typical)))


@each_model
def test_inputs_and_every_layer_s_results_are_left_unwritten(device, name):
    model, inputs = build(name, device, torch.bfloat16)
    seen = []

    def keep(module, args, result):
        seen.extend((x, x.clone()) for x in (*args, *as_tuple(result)) if torch.is_tensor(x))

    for module in [*blocks_of(model), *(m for m in model.modules() if type(m) is torch.nn.Linear)]:
        module.register_forward_hook(keep)
    infer_fused(ditfuse.accelerate(model), inputs)
    assert all(torch.equal(x, copy) for x, copy in seen)


def test_every_family_fusion_is_tested():
    used = set()
    for model in (*(build(name)[0] for name in SMALL), *map(vaes.build, vaes.VAES)):
        modules = ditfuse.accelerate(model, trace=False).modules()
        used |= {getattr(module, MARK).fusion.name for module in modules if hasattr(module, MARK)}
    # test_layers.py has the first two. The others are in test_torchao.py,
    # test_traced_diffusers.py and test_unets.py.
    others = {"layers.t5_rms_norm", "layers.gemma_rms_norm"}
    others |= {"fp8_linear.linear", "ltx.rotary_tables", "spatial_transformer.transformer"}
    assert set(FUSIONS) - used == others


@each_diffusion_family
def test_float16_is_clipped_where_the_stock_block_clips(device, name):
    model, inputs = build(name, device, torch.float16)
    calls = {}
    for block in blocks_of(model):
        block.register_forward_pre_hook(
            lambda *call: calls.update({call[0]: call[1:]}), with_kwargs=True
        )
    infer(model, inputs)

    def overflow(linear, args, result):
        """The layers that end an MLP are the ones that narrow their input."""
        return (
            torch.full_like(result, torch.inf) if linear.in_features > linear.out_features else None
        )

    def infinities():
        results = [as_tuple(block(*args, **named)) for block, (args, named) in list(calls.items())]
        return [(bool(x.isinf().all()), bool((x.abs() == 65504).all())) for x in sum(results, ())]

    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.register_forward_hook(overflow)
    with torch.no_grad():
        expected = infinities()
        ditfuse.accelerate(model)
        assert infinities() == expected
    assert any(clipped for _, clipped in expected) == (name not in ("wan", "hunyuan_video"))


def test_wan_reads_even_cosines_and_odd_sines(device):
    model, inputs = build("wan", device)
    model.rope.register_forward_hook(
        lambda _, args, tables: [t + torch.arange(16, device=device) / 16 for t in tables]
    )
    expected = infer(model, inputs)
    assert_matches(infer_fused(ditfuse.accelerate(model), inputs), expected)


def test_unequal_epsilons_are_each_honoured(device):
    model, inputs = build("flux", device)
    for block in blocks_of(model):
        block.attn.norm_k.eps = 0.5
    expected = infer(model, inputs)
    assert_matches(infer_fused(ditfuse.accelerate(model), inputs), expected)


def test_flux2_reference_tokens_have_their_own_modulation(device):
    model, inputs = build("flux2", device)
    inputs |= {"kv_cache_mode": "extract", "num_ref_tokens": 5}
    expected = infer(model, inputs)
    assert_matches(
        infer_fused(ditfuse.accelerate(model), inputs, ["norm", "residual_norm"]), expected
    )


def test_hunyuan_s_residual_is_contiguous_from_the_start(device):
    model, inputs = build("hunyuan_video", device)
    strides = []
    model.transformer_blocks[0].register_forward_pre_hook(
        lambda _, args: strides.append(args[0].stride(-1))
    )
    infer(model, inputs)
    infer(ditfuse.accelerate(model), inputs)
    assert strides[0] != 1 and strides[1] == 1


def test_a_family_can_project_attention_joined_with_an_activation(device):
    linear = torch.nn.Linear(24, 8, device=device)
    attended, hidden = torch.randn(2, 5, 24, device=device).split([8, 16], -1)
    with torch.no_grad(), launches() as ran:
        result = project_joined(linear, attended, ditfuse.gelu, hidden, approximate="tanh")
    activated = torch.nn.functional.gelu(hidden.double(), approximate="tanh")
    assert_matches(result.double(), linear.double()(torch.cat([attended, activated], -1)))
    assert kernel_counts(ran) == {"activation": 1}


def test_only_true_neighbours_are_joined_in_place():
    x = torch.randn(2, 8, 4)
    assert join_tokens(x[:, 1:3], x[:, 3:]).data_ptr() == x[:, 1:].data_ptr()
    pairs = [
        (x[:, 1:3], x[:, 3:]),
        (x[:, :3], x[:, 4:]),
        (x[:, 3:], x[:, :3]),
        (x[:, :3], x[:, 3::2]),
        (x[:, :3], x.neg()[:, 3:]),
    ]
    for pair in pairs:
        assert torch.equal(join_tokens(*pair), torch.cat(pair, 1))


@each_tower
@pytest.mark.parametrize("implementation", ["eager", "flash_stand_in"])
def test_towers_keep_their_attention_backend(device, name, implementation):
    def packed(
        module,
        q,
        k,
        v,
        *,
        cu_seq_lens_q,
        cu_seq_lens_k,
        max_length_q,
        max_length_k,
        attention_mask,
        **options,
    ):
        assert max_length_q == max_length_k == cu_seq_lens_k.diff().max()
        image = torch.bucketize(torch.arange(q.shape[2], device=device), cu_seq_lens_q, right=True)
        return sdpa_attention_forward(
            module, q, k, v, (image[:, None] == image)[None, None], **options
        )

    AttentionInterface.register("flash_stand_in", packed)
    model, inputs = build(name, device)
    expected = infer(model, inputs)
    model.config._attn_implementation = implementation
    assert_matches(infer(model, inputs), expected)
    assert_matches(infer_fused(ditfuse.accelerate(model), inputs), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_towers_notice_boundaries_changed_in_place(device, mode):
    stock, fused = (build("glm4v", device)[0].blocks[0] for _ in range(2))
    ditfuse.accelerate(fused)
    with mode(), torch.device(device):
        x, tables, boundaries = (
            torch.randn(12, 64),
            torch.randn(2, 12, 16),
            torch.tensor([0, 4, 8, 12]),
        )
        for middle in (4, 2):
            boundaries[1] = middle
            assert_matches(fused(x, boundaries, tables), stock(x, boundaries, tables))


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_towers_batch_images_only_where_no_scores_are_stored(device, implementation):
    model, _ = build("qwen3_vl", device)
    model.config._attn_implementation = implementation
    grid = torch.tensor([[8, 12, 12]], device=device)
    inputs = {"hidden_states": torch.randn(8 * 144, 96, device=device), "grid_thw": grid}
    with sdpa_kernel(SDPBackend.MATH):
        with Allocations() as stock:
            expected = infer(model, inputs)
        ditfuse.accelerate(model)
        # A dispatch mode would itself turn the batching off.
        with mock.patch.object(vision_towers, "is_recording", bool), Allocations() as fused:
            assert_matches(infer_fused(model, inputs), expected)
    assert max(fused.sizes) <= max(stock.sizes)
    if implementation == "sdpa":
        attention = torch.nn.functional.scaled_dot_product_attention
        with mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=attention) as spy:
            assert_matches(infer_fused(model, inputs), expected)
        assert spy.call_count == len(model.blocks)
