"""`cuda_graphs=True` changes no result. On the CPU, `CpuRecorder` stands in for CUDA's graphs."""

import copy
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import diffusers
import peft
import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend
from torch import nn

import accelerate
import ditfuse
from ditfuse.integrations import slots
from support import catalogue
from support.call import assert_same_bits
from support.fp8_models import quantize_weights
from support.graphs import count_graphs, reason
from support.small_models import build, infer, relative_error


class Twins:
    """A model with graphs and one without, to which the same things are done."""

    def __init__(self, name, device, dtype=torch.float32):
        (self.plain, self.inputs), (self.graphed, _) = (build(name, device, dtype) for _ in "ab")
        ditfuse.accelerate(self.plain, trace=False)
        ditfuse.accelerate(self.graphed, trace=False, cuda_graphs=True)

    def change(self, action):
        for model in (self.plain, self.graphed):
            torch.manual_seed(1)
            action(model)

    def step(self, count=4, **changes):
        """Each step has new latents. Returns the last result."""
        for number in range(count):
            inputs = self.inputs | changes
            inputs["hidden_states"] = inputs["hidden_states"].roll(number, -1)
            expected = infer(self.plain, inputs)
            assert_same_bits(infer(self.graphed, inputs), expected)
        return expected

    def replay(self, **changes):
        result = self.step(**changes)
        assert reason(self.graphed) is None
        return result


@pytest.fixture
def flux(device, graphs):
    twins = Twins("flux", device)
    twins.replay()
    return twins


@pytest.mark.parametrize("name", ["flux", "flux2", "wan", "wan_per_token"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_step_is_replayed_with_no_python_inside(device, graphs, name, dtype, monkeypatch):
    twins = Twins(name, device, dtype)
    twins.step(1)
    assert count_graphs(twins.graphed) == 0 and "2 calls" in reason(twins.graphed)
    expected = twins.replay()
    inputs = twins.inputs | {"hidden_states": twins.inputs["hidden_states"].roll(3, -1)}
    monkeypatch.setattr(nn.functional, "linear", None)
    assert_same_bits(infer(twins.graphed, inputs), expected)
    assert "With a CUDA graph" in str(ditfuse.explain(twins.graphed))


def test_a_traced_unet_is_replayed(cuda):
    model, inputs = catalogue.build("UNet2DConditionModel/sdxl", cuda, torch.bfloat16)
    with torch.no_grad():
        expected = catalogue.run(ditfuse.accelerate(model), inputs)
        ditfuse.accelerate(model, cuda_graphs=True)
        for _ in range(4):
            assert_same_bits(catalogue.run(model, inputs), expected)
    assert reason(model) is None


def test_results_belong_to_the_caller(flux):
    first = infer(flux.graphed, flux.inputs)
    kept = first.clone()
    negative = flux.inputs | {"encoder_hidden_states": -flux.inputs["encoder_hidden_states"]}
    assert not torch.equal(infer(flux.graphed, negative), kept)
    assert torch.equal(first, kept) and reason(flux.graphed) is None


def test_an_output_class_is_kept(flux):
    with torch.no_grad():
        results = [flux.graphed(**flux.inputs) for _ in range(3)]
        expected = flux.plain(**flux.inputs)
    assert reason(flux.graphed) is None and type(results[-1]) is type(expected)
    assert_same_bits(results[-1].sample, expected.sample)


def test_broadcast_and_sliced_inputs(flux):
    wide = flux.inputs["pooled_projections"].repeat(1, 3)
    flux.replay(timestep=flux.inputs["timestep"][1].expand(2), pooled_projections=wide[:, 8:16])
    flux.replay(guidance=flux.inputs["timestep"])
    flux.replay()


def test_lora_is_loaded_rescaled_swapped_and_unloaded(flux):
    def swap(model):
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.mul_(-2)

    config = peft.LoraConfig(r=4, target_modules=["to_q", "proj_out"], init_lora_weights=False)
    results = [flux.replay()]
    for action in (
        lambda model: model.add_adapter(config),
        lambda model: model.set_adapters("default", 0.5),
        swap,
        lambda model: model.disable_adapters(),
        lambda model: model.enable_adapters(),
    ):
        flux.change(action)
        results.append(flux.replay())
        assert relative_error(*results[-2:]) > 1e-3
    for scale in (0.25, 2.0):
        assert not torch.equal(flux.replay(joint_attention_kwargs={"scale": scale}), results[-1])
    flux.change(lambda model: model.unload_lora())
    assert_same_bits(flux.replay(), results[0])


def _assign_new_weights(model):
    model.load_state_dict({k: v * 0.9 for k, v in model.state_dict().items()}, assign=True)


def _move_and_change(model):
    device = model.device
    model.to("cpu", torch.float64).proj_out.weight.data.mul_(2)
    model.to(device, torch.float32)


def _transpose_in_place(model):
    weight = model.transformer_blocks[0].attn.to_q.weight
    weight.data = weight.data.T


def _replace_a_layer(model):
    model.transformer_blocks[1].ff.net[2] = nn.Linear(256, 64).to(model.device)


def _restore_a_block_and_change_it(model):
    ditfuse.restore(model.transformer_blocks[0]).norm2.eps = 0.5


@pytest.mark.parametrize(
    "action",
    [
        _assign_new_weights,
        _move_and_change,
        _transpose_in_place,
        _replace_a_layer,
        _restore_a_block_and_change_it,
        lambda model: model.proj_out.weight.data.mul_(2),
        lambda model: model.transformer_blocks.pop(0),
        lambda model: setattr(model.transformer_blocks[0].attn.norm_q, "eps", 0.5),
        lambda model: setattr(model.time_text_embed.time_proj, "flip_sin_to_cos", False),
    ],
)
def test_a_change_to_the_model_is_followed(flux, action):
    before = flux.replay()
    flux.change(action)
    assert relative_error(flux.replay(), before) > 1e-4


def test_a_patch_of_a_class_is_followed(flux, monkeypatch):
    before = flux.replay()
    monkeypatch.setattr(nn.SiLU, "forward", lambda self, x: x.tanh())
    assert relative_error(flux.step(), before) > 1e-4
    assert "forward of your own" in reason(flux.graphed)


def test_a_replaced_attention_function_is_followed(flux, monkeypatch):
    before, attend = flux.replay(), nn.functional.scaled_dot_product_attention
    halved = lambda *args, **kwargs: attend(*args, **kwargs) / 2  # noqa: E731
    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", halved)
    assert relative_error(flux.replay(), before) > 1e-4


def test_a_layer_of_the_user_s_runs_at_every_step(flux):
    strength = [1.0]

    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * strength[0]

    flux.change(lambda model: setattr(model, "proj_out", Scaled(model.proj_out)))
    flux.step(70)
    before, strength[0] = flux.step(2), 2.0
    assert_same_bits(flux.step(2), 2 * before)
    flux.change(lambda model: setattr(model, "proj_out", model.proj_out[0]))
    flux.replay()


def test_global_settings_select_a_graph(device, flux):
    with torch.autocast(device, torch.bfloat16):
        assert flux.replay().dtype == torch.bfloat16
    with attention_backend("_native_math"):
        flux.replay()
    with torch.inference_mode():
        flux.replay()
    assert flux.replay().dtype == torch.float32 and count_graphs(flux.graphed) == 4


def test_arguments_that_are_not_tensors_select_a_graph(device, graphs):
    twins = Twins("qwen_image", device)
    twins.inputs["encoder_hidden_states_mask"] = None
    results = [twins.replay(img_shapes=[[(1, *grid)]] * 2) for grid in ((4, 6), (6, 4), (4, 6))]
    assert relative_error(results[0], results[1]) > 1e-3


def test_fp8(device, graphs, fp8_card):
    twins = Twins("flux", device, torch.bfloat16)
    before = twins.replay()
    twins.change(quantize_weights)
    assert relative_error(twins.replay(), before) > 1e-3


def test_a_hook_added_between_two_steps_runs_at_every_step(flux):
    seen = []
    layer = flux.graphed.transformer_blocks[1].ff
    with layer.register_forward_hook(lambda _, args, out: seen.append(out.sum().item())):
        flux.step(3)
        assert len(seen) == 3 and "transformer_blocks.1.ff has hooks" in reason(flux.graphed)
    flux.replay()
    with nn.modules.module.register_module_forward_hook(lambda *_: seen.append(0)):
        flux.step(1)
        assert "global hook" in reason(flux.graphed)


def test_a_hook_on_the_model_itself_runs_around_the_graph(flux):
    seen = []
    flux.graphed.register_forward_hook(lambda *call: seen.append(call[-1]))
    flux.replay()
    assert len(seen) == 4


def test_a_processor_of_the_user_s_runs_at_every_step(flux):
    attention, seen = flux.graphed.transformer_blocks[0].attn, []

    class Recording(type(attention.processor)):
        def __call__(self, attn, x, text=None, attention_mask=None, image_rotary_emb=None):
            seen.append(1)
            return super().__call__(attn, x, text, attention_mask, image_rotary_emb)

    attention.set_processor(Recording())
    for _ in range(3):
        infer(flux.graphed, flux.inputs)
    assert len(seen) == 3 and "processor of your own" in reason(flux.graphed)


def test_a_first_block_cache_still_decides(flux):
    flux.change(lambda model: model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1e9)))
    with flux.plain.cache_context("steps"), flux.graphed.cache_context("steps"):
        flux.step()
    assert "hooks" in reason(flux.graphed)
    flux.change(lambda model: model.disable_cache())
    flux.replay()


def test_offload_still_moves_the_weights(device, flux):
    flux.change(lambda model: accelerate.cpu_offload(model.transformer_blocks[0], device))
    flux.step()
    assert "hooks" in reason(flux.graphed)


def test_gradients_flow(flux):
    for _ in range(3):
        flux.graphed(**flux.inputs).sample.sum().backward()
    assert flux.graphed.proj_out.weight.grad.any() and "no_grad" in reason(flux.graphed)


def test_two_threads_keep_their_inputs_apart(flux):
    def run(factor):
        inputs = flux.inputs | {"hidden_states": flux.inputs["hidden_states"] * factor}
        return [infer(flux.graphed, inputs) for _ in range(10)], infer(flux.plain, inputs)

    with ThreadPoolExecutor(2) as pool:
        for results, expected in pool.map(run, (1, -1)):
            assert_same_bits(results, [expected] * 10)
    assert reason(flux.graphed) is None


@pytest.mark.parametrize("how", ["restore", "accelerate", "del"])
def test_the_graphs_are_freed_at_once(device, graphs, how):
    model, inputs = build("flux", device)
    ditfuse.accelerate(model, trace=False, cuda_graphs=True)
    for _ in range(3):
        infer(model, inputs)
    graph = weakref.ref(next(iter(slots.mark_of(model).graphs.graphs.values())))
    weight = weakref.ref(model.proj_out.weight)
    gc.collect()
    gc.disable()
    try:
        if how == "del":
            del model
            assert weight() is None
        else:
            assert not ditfuse.explain(getattr(ditfuse, how)(model)).cuda_graphs
        assert graph() is None
    finally:
        gc.enable()


def test_a_replaced_weight_is_not_kept(flux):
    weight = weakref.ref(flux.graphed.proj_out.weight)
    _assign_new_weights(flux.graphed)
    assert weight() is None


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_copy_captures_graphs_of_its_own(flux, how):
    if how == "deepcopy":
        flux.graphed = copy.deepcopy(flux.graphed)
    else:
        file = io.BytesIO()
        torch.save(flux.graphed, file)
        flux.graphed = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert reason(flux.graphed) == "it has not been called yet"
    flux.replay()


def test_the_option_does_nothing_on_the_cpu():
    twins = Twins("flux", "cpu")
    twins.step()
    assert reason(twins.graphed) == "it is not on a CUDA device"
    assert ditfuse.explain(twins.graphed).entries == ditfuse.explain(twins.plain).entries


def test_torch_compile_on_top_takes_no_graph(flux, compiler):
    expected = infer(flux.plain, flux.inputs)
    torch.testing.assert_close(
        infer(compiler(flux.graphed, backend="eager"), flux.inputs), expected
    )
