"""VAEs and UNets, compared with the stock ones."""

import copy
import json
import pickle

import diffusers
import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import ditfuse
from support import catalogue, vaes
from support.call import Allocations, launches
from support.small_models import assert_matches, kernel_counts, relative_error

each_causal = pytest.mark.parametrize("name", vaes.HAND_WRITTEN)


def fused(run, *arguments):
    """Calls twice, because a capture also runs the kernels. Returns the second call's kernels."""
    run(*arguments)
    with launches() as ran:
        result = run(*arguments)
    return result, kernel_counts(ran)


def planar_convolutions(file, run, *arguments):
    """Counts with the profiler, because a hook or a dispatch mode would keep the model stock."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
        run(*arguments)
    trace.export_chrome_trace(str(file))
    events = json.loads(file.read_text())["traceEvents"]
    events = [event for event in events if event.get("name") == "aten::_convolution"]
    assert len(events) > 5
    return sum(event["args"]["Input Strides"][0][1] != 1 for event in events)


def norms_in(network):
    return sum(
        "GroupNorm" in type(m).__name__ or "RMS" in type(m).__name__ for m in network.modules()
    )


@pytest.mark.parametrize("name", vaes.VAES)
def test_both_directions_match_stock_with_every_norm_fused(device, name, tmp_path):
    vae = vaes.build(name, device)
    weights = {key: (w.clone(), w.stride()) for key, w in vae.state_dict().items()}
    work = [
        (vaes.decode, vaes.latents(vae), vae.decoder),
        (vaes.encode, vaes.pixels(vae), vae.encoder),
    ]
    expected = [run(vae, given) for run, given, _ in work]
    ditfuse.accelerate(vae)
    for (run, given, network), stock in zip(work, expected, strict=True):
        got, ran = fused(run, vae, given)
        assert_matches(got, stock)
        assert got.stride() == stock.stride()
        norms = ran["group_norm"] + ran["group_norm+silu"] + ran["channel_rmsnorm"]
        # The causal VAEs run three times, and their attention's norm is stock.
        calls, stock_norms = (3, 1) if name in vaes.HAND_WRITTEN else (1, 0)
        assert norms == calls * (norms_in(network) - stock_norms)
        # One convolution lies outside the network.
        assert planar_convolutions(tmp_path / f"{run.__name__}.json", run, vae, given) <= 1
    fused_paths = {entry.path for entry in ditfuse.explain(vae).fused}
    assert {"encoder", "decoder"} <= fused_paths
    for key, w in vae.state_dict().items():
        assert torch.equal(w, weights[key][0]) and w.stride() == weights[key][1]
    assert torch.equal(vaes.decode(ditfuse.restore(vae), work[0][1]), expected[0])


@pytest.mark.parametrize("name", ["kl", "wan", "wan22", "hunyuan_video", "ltx"])
def test_bfloat16_is_as_close_to_float32_as_stock(device, name):
    wide, vae = (vaes.build(name, device, dtype) for dtype in (torch.float32, torch.bfloat16))
    exact, stock = vaes.decode(wide, vaes.latents(wide)), vaes.decode(vae, vaes.latents(vae))
    got, ran = fused(vaes.decode, ditfuse.accelerate(vae), vaes.latents(vae))
    assert ran["bias_residual"] and got.dtype == stock.dtype
    assert relative_error(got, exact) <= relative_error(stock, exact)


@each_causal
@pytest.mark.parametrize(("latent_frames", "frames"), [(1, 1), (2, 5), (3, 9)])
def test_a_cache_does_not_outlive_its_video(device, name, latent_frames, frames):
    vae = vaes.build(name, device)
    a, b = (vaes.latents(vae, latent_frames, batch=1, seed=seed) for seed in (1, 2))
    expected = vaes.decode(vae, a)
    first, _, again = (vaes.decode(ditfuse.accelerate(vae), z) for z in (a, b, a))
    assert first.shape[2] == frames and torch.equal(first, again)
    assert_matches(first, expected)


@pytest.mark.parametrize("name", ["kl", *vaes.HAND_WRITTEN])
def test_tiles_with_ragged_edges_and_slices(device, name):
    vae = vaes.build(name, device)
    vae.enable_slicing()
    if name == "kl":
        vae.enable_tiling()
        vae.tile_sample_min_size, vae.tile_latent_min_size = 16, 8
        work = [(vaes.decode, vaes.latents(vae, size=(9, 16)))]
    else:
        vae.enable_tiling(64, 64, 48, 48)
        z, x = vaes.latents(vae, 2, size=(7, 11)), vaes.pixels(vae, 5, size=(64, 112))
        work = [(vaes.decode, z), (vaes.encode, x)]
    for run, given in work:
        expected = run(ditfuse.restore(vae), given)
        got, ran = fused(run, ditfuse.accelerate(vae), given)
        assert ran["bias_residual"] > 50 and got.stride() == expected.stride()
        assert_matches(got, expected)


@pytest.mark.parametrize("name", ["kl", "wan"])
def test_upcasting_and_back(device, name):
    """As SDXL's pipeline does around every decoding."""
    stock, vae = (vaes.build(name, device, torch.bfloat16) for _ in range(2))
    first = vaes.decode(ditfuse.accelerate(vae), vaes.latents(vae))
    got, ran = fused(vaes.decode, vae.float(), vaes.latents(vae))
    assert ran
    assert_matches(got, vaes.decode(stock.float(), vaes.latents(stock)))
    assert torch.equal(vaes.decode(vae.bfloat16(), vaes.latents(vae)), first)


@each_causal
def test_stock_and_fused_layers_share_one_cache(device, name):
    """A hook that comes and goes between chunks moves layers from one code to the other."""
    vae = vaes.build(name, device)
    z, x = vaes.latents(vae, 4), vaes.pixels(vae, 13)
    expected = vaes.decode(vae, z), vaes.encode(vae, x)
    ditfuse.accelerate(vae)
    handles, seen = [], []

    def toggle(network, args):
        for handle in handles:
            handle.remove()
        layers = [] if handles else [m for m in network.modules() if isinstance(m, nn.Conv3d)]
        handles[:] = [m.register_forward_hook(lambda m, x, y: seen.append(m)) for m in layers]

    for network in (vae.decoder, vae.encoder):
        network.register_forward_pre_hook(toggle)
    for _ in range(2):
        with launches() as ran:
            assert_matches(vaes.decode(vae, z), expected[0])
            assert_matches(vaes.encode(vae, x), expected[1])
        assert ran and seen
        toggle(vae, ())


@pytest.mark.parametrize("name", ["kl", "wan"])
def test_a_hook_on_a_block_sees_stock_s_tensor(device, name):
    vae, seen = vaes.build(name, device), []
    block = vae.decoder.up_blocks[0].resnets[0]
    block.register_forward_hook(lambda module, args, y: seen.append(y))
    z = vaes.latents(vae, 1)
    expected = vaes.decode(vae, z)
    got, ran = fused(vaes.decode, ditfuse.accelerate(vae), z)
    assert ran["bias_residual"] and len(seen) == 3
    assert_matches(seen[-1], seen[0])
    assert seen[-1].is_contiguous() or not seen[0].is_contiguous()
    assert_matches(got, expected)
    assert got.stride() == expected.stride()
    assert "hooks" in next(e.reason for e in ditfuse.explain(vae).stock if e.path == "decoder")


@pytest.mark.parametrize("name", ["kl", "wan"])
def test_gradients_match_stock(device, name):
    def gradients(vae):
        z = vaes.latents(vae, 2).requires_grad_()
        loss = vae.decode(z).sample.square().mean()
        return torch.autograd.grad(loss, [z, vae.decoder.conv_in.weight])

    vae = vaes.build(name, device)
    expected = gradients(vae)
    got, ran = fused(gradients, ditfuse.accelerate(vae))
    assert bool(ran["group_norm+silu_backward"]) == (name == "kl")
    for ours, theirs in zip(got, expected, strict=True):
        assert_matches(ours, theirs)


def test_a_causal_vae_stays_stock_under_autocast_and_while_recorded(device):
    vae = vaes.build("wan", device)
    z = vaes.latents(vae, 2)
    for context in (lambda: torch.autocast(device, torch.bfloat16), Allocations):
        with context():
            expected = vaes.decode(ditfuse.restore(vae), z)
            got, ran = fused(vaes.decode, ditfuse.accelerate(vae), z)
        assert torch.equal(got, expected) and not ran
        assert not ditfuse.explain(vae.decoder).fused


def test_copies_and_pickles_stay_fused(device):
    vae = ditfuse.accelerate(vaes.build("wan", device), trace=False)
    z = vaes.latents(vae, 2)
    for other in (copy.deepcopy(vae), pickle.loads(pickle.dumps(vae))):
        got, ran = fused(vaes.decode, other, z)
        assert ran["channel_rmsnorm"] and torch.equal(got, vaes.decode(vae, z))


def test_without_tracing_the_group_norms_are_fused_one_by_one(device):
    vae = vaes.build("kl", device)
    expected = vaes.decode(vae, vaes.latents(vae))
    got, ran = fused(vaes.decode, ditfuse.accelerate(vae, trace=False), vaes.latents(vae))
    assert ran["group_norm"] == norms_in(vae.decoder)
    assert_matches(got, expected)


@pytest.mark.parametrize("key", ["UNet2DConditionModel", "ControlNetModel"])
@torch.no_grad()
def test_every_residual_block_of_a_unet_is_fused(device, key):
    model, inputs = catalogue.build(key, device, torch.float32)
    expected = catalogue.run(model, inputs)
    got, ran = fused(catalogue.run, ditfuse.accelerate(model), inputs)
    blocks = sum(isinstance(m, diffusers.models.resnet.ResnetBlock2D) for m in model.modules())
    assert ran["group_norm+silu"] == 2 * blocks and ran["bias_residual"] >= blocks
    for ours, theirs in zip(got, expected, strict=True):
        assert_matches(ours, theirs)
        assert ours.stride() == theirs.stride()


@pytest.mark.parametrize("name", vaes.VAES)
def test_decoding_takes_no_more_memory_than_stock(cuda, name):
    def peak():
        vaes.decode(vae, z)
        torch.cuda.reset_peak_memory_stats()
        vaes.decode(vae, z)
        return torch.cuda.max_memory_allocated()

    vae = vaes.build(name, cuda, torch.bfloat16)
    z = vaes.latents(vae, size=(32, 32), batch=1)
    stock = peak()
    ditfuse.accelerate(vae)
    assert peak() <= stock


def test_a_list_of_layers_may_hold_none(device):
    """diffusers puts one where a block has no attention."""
    vae = vaes.build("kl", device)
    vae.decoder.mid_block.attentions = nn.ModuleList([None])
    expected = vaes.decode(vae, vaes.latents(vae))
    got, ran = fused(vaes.decode, ditfuse.accelerate(vae), vaes.latents(vae))
    assert ran["group_norm+silu"] == norms_in(vae.decoder)
    assert_matches(got, expected)


@pytest.mark.parametrize("name", ["kl", "wan22"])
@torch.no_grad()
def test_a_compiler_gets_the_stock_decoder_as_one_graph(device, name, compiler):
    vae = vaes.build(name, device)
    z = vaes.latents(vae, 1)

    def decode(z):
        if name == "kl":
            return vae.decoder(z)
        return vae.decoder(z, feat_cache=[None] * 40, feat_idx=[0], first_chunk=True)

    expected = decode(z)
    ditfuse.accelerate(vae)
    with launches() as ran:
        assert torch.equal(compiler(decode, backend="eager")(z), expected)
    assert not ran
