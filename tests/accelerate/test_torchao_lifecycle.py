"""What users do to FP8 models: ordering, files, adapters, hooks, offload and compiling."""

import copy
import gc
import io
import subprocess
import sys
import weakref

import diffusers
import peft
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

import accelerate
import ditfuse
from support import catalogue
from support.call import assert_same_bits, launches
from support.fp8_models import fp8_layers, quantize_weights, torchao_forbidden
from support.small_models import (
    blocks_of,
    build,
    each_diffusion_family,
    each_family,
    infer,
    kernel_counts,
    relative_error,
)

pytestmark = pytest.mark.usefixtures("fp8_card")

BF16 = torch.bfloat16


def run_fp8(model, inputs):
    """Checks that a norm quantised its own result, and that torchao quantised nothing."""
    with torchao_forbidden(), launches() as ran:
        result = infer(model, inputs)
    assert any(kernel.startswith("fp8") and "norm" in kernel for kernel in kernel_counts(ran))
    return result


def accelerated(name, device):
    """A model that was quantised first, its inputs and its result."""
    model, inputs = build(name, device, BF16)
    return model, inputs, run_fp8(ditfuse.accelerate(quantize_weights(model)), inputs)


@each_family
def test_quantising_after_accelerate_gives_the_same_bits(device, name):
    model, inputs = build(name, device, BF16)
    infer(ditfuse.accelerate(model), inputs)
    assert_same_bits(run_fp8(quantize_weights(model), inputs), accelerated(name, device)[2])


def test_quantising_a_block_that_was_already_traced(device):
    results = []
    for is_warm in (False, True):
        model, inputs = catalogue.build("ChromaTransformer2DModel", device, BF16)
        with torch.no_grad():
            if is_warm:
                catalogue.run(ditfuse.accelerate(model), inputs)
            catalogue.run(quantize_weights(ditfuse.accelerate(model)), inputs)
            with torchao_forbidden(), launches() as ran:
                results.append(catalogue.run(model, inputs))
        assert "fp8_norm" in kernel_counts(ran)
    assert_same_bits(*results)


def test_quantising_after_compare(device):
    model, inputs = build("wan", device, BF16)
    ditfuse.compare(ditfuse.accelerate(model), lambda: infer(model, inputs))
    run_fp8(quantize_weights(model), inputs)


@pytest.mark.usefixtures("stock_fp8_product")
def test_quantising_after_restore_fuses_nothing(device):
    model, inputs = build("wan", device, BF16)
    with launches() as ran:
        infer(quantize_weights(ditfuse.restore(ditfuse.accelerate(model))), inputs)
    assert not ran and not any("ditfuse" in key for m in model.modules() for key in vars(m))


def by_row():
    return Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), set_inductor_config=False
    )


@pytest.mark.parametrize("order", ["before", "after"])
def test_torchao_s_own_quantize(device, order):
    model, inputs = build("flux", device, BF16)
    if order == "after":
        ditfuse.accelerate(model)
    quantize_(model, by_row())
    if order == "before":
        ditfuse.accelerate(model)
    assert_same_bits(run_fp8(model, inputs), accelerated("flux", device)[2])


def test_diffusers_quantises_while_it_loads(device, tmp_path):
    model, inputs = build("flux", device, BF16)
    model.save_pretrained(tmp_path)
    config = diffusers.TorchAoConfig(by_row())
    loaded = type(model).from_pretrained(tmp_path, quantization_config=config, torch_dtype=BF16)
    result = run_fp8(ditfuse.accelerate(loaded.to(device)), inputs)
    assert_same_bits(result, accelerated("flux", device)[2])


def test_a_quantised_state_dict_loads_into_an_accelerated_model(device):
    source, inputs, expected = accelerated("flux", device)
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    assert b"ditfuse" not in file.getvalue()
    file.seek(0)
    model = ditfuse.accelerate(build("flux", device, BF16)[0].requires_grad_(False))
    model.load_state_dict(torch.load(file), assign=True)
    assert_same_bits(run_fp8(model, inputs), expected)


def test_a_copy_runs_its_own_weights(device):
    model, inputs, expected = accelerated("flux", device)
    twin = copy.deepcopy(model)
    for layer in fp8_layers(model):
        layer.weight.scale.mul_(2)
    assert_same_bits(run_fp8(twin, inputs), expected)
    assert relative_error(run_fp8(model, inputs), expected) > 0.1


def test_a_pickle_notices_quantising_in_a_new_process(tmp_path):
    model = ditfuse.accelerate(nn.Sequential(nn.Linear(64, 32)).to(BF16))
    torch.save(model, tmp_path / "model.pt")
    script = f"""
import sys, torch
sys.path[:0] = {sys.path!r}
from support.fp8_models import quantize_weights, torchao_forbidden
model = quantize_weights(torch.load({str(tmp_path / "model.pt")!r}, weights_only=False))
with torch.no_grad(), torchao_forbidden():
    assert torch.equal(model(torch.zeros(1, 64).bfloat16())[0], model[0].bias)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_two_lengths_in_turn_and_a_move(device):
    model, inputs, expected = accelerated("wan", device)
    shorter = inputs | {"hidden_states": inputs["hidden_states"][:, :, :1]}
    first = run_fp8(model, shorter)
    assert_same_bits(run_fp8(model, inputs), expected)
    assert_same_bits(run_fp8(model.cpu().to(device), shorter), first)


def test_nothing_outlives_a_weight(device):
    model, _, _ = accelerated("flux", device)
    layer = fp8_layers(blocks_of(model)[0])[1]
    data = weakref.ref(layer.weight.qdata)
    layer.weight = nn.Parameter(layer.weight.dequantize())
    gc.collect()
    assert data() is None


def _by_group(level):
    def enable(model, device):
        model.cpu().enable_group_offload(
            torch.device(device), offload_type=level, num_blocks_per_group=1
        )

    return enable


def _whole(model, device):
    accelerate.cpu_offload_with_hook(model, device)


def _sequential(model, device):
    accelerate.cpu_offload(model, torch.device(device))


@pytest.mark.parametrize(
    "enable",
    [_by_group("block_level"), _by_group("leaf_level"), _whole, _sequential],
    ids=["blocks", "leaves", "model", "sequential"],
)
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.usefixtures("stock_fp8_product")
def test_offload(device, enable, order):
    model, inputs = build("flux", device, BF16)
    unquantised = infer(model, inputs)
    quantize_weights(model)
    error = relative_error(infer(model, inputs), unquantised)
    if order == "after":
        ditfuse.accelerate(model)
    enable(model, device)
    if order == "before":
        ditfuse.accelerate(model)
    with torchao_forbidden():
        result = infer(model, inputs)
        assert_same_bits(infer(model, inputs), result)
    assert relative_error(result, unquantised) <= 1.15 * error


@each_diffusion_family
def test_a_hook_on_any_one_module_sees_plain_tensors(name):
    model, inputs, expected = accelerated(name, "cpu")
    error = relative_error(expected, infer(*build(name, "cpu", BF16)))
    for block in {type(block): block for block in reversed(blocks_of(model))}.values():
        for module in block.modules():
            seen = []
            with (
                module.register_forward_hook(
                    lambda _, *call, seen=seen: seen.append(call), with_kwargs=True
                ),
                torchao_forbidden(),
            ):
                assert relative_error(infer(model, inputs), expected) <= 1.5 * error
            leaves = torch.utils._pytree.tree_leaves(seen)
            assert not any("ditfuse" in type(leaf).__module__ for leaf in leaves), module
            assert all(
                leaf.dtype != torch.float8_e4m3fn for leaf in leaves if torch.is_tensor(leaf)
            )
            assert seen or module not in fp8_layers(block)


def fuse_projections(model):
    model.fuse_qkv_projections()


@pytest.mark.parametrize("name", ["flux", "flux2", "wan_image"])
@pytest.mark.parametrize(
    "steps",
    [
        (fuse_projections, quantize_weights, ditfuse.accelerate),
        (ditfuse.accelerate, fuse_projections, quantize_weights),
        (quantize_weights, ditfuse.accelerate, fuse_projections),
    ],
    ids=lambda steps: "-".join(step.__name__ for step in steps),
)
@pytest.mark.usefixtures("stock_fp8_product")
def test_fused_projections(device, name, steps):
    if steps[0] is quantize_weights and "flux" in name:
        pytest.skip("diffusers cannot fuse FLUX's projections once they are quantised")
    (model, inputs), (stock, _) = (build(name, device, BF16) for _ in range(2))
    unquantised = infer(stock, inputs)
    for step in steps:
        step(model)
        if step is not ditfuse.accelerate:
            step(stock)
    error = relative_error(infer(stock, inputs), unquantised)
    assert relative_error(infer(model, inputs), unquantised) <= 1.15 * error


def add_lora(model):
    torch.manual_seed(1)
    targets = ["to_q", "to_v", "proj_mlp", "proj_out", "net.2"]
    model.add_adapter(peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))


@pytest.mark.parametrize(
    "steps",
    [
        (add_lora, quantize_weights, ditfuse.accelerate),
        (ditfuse.accelerate, add_lora, quantize_weights),
        (quantize_weights, ditfuse.accelerate, add_lora),
    ],
    ids=lambda steps: "-".join(step.__name__ for step in steps),
)
def test_lora_reads_the_unquantised_input(device, steps):
    model, inputs = build("flux", device, BF16)
    for step in steps:
        step(model)
    layer, calls = model.transformer_blocks[0].attn.to_q, []
    layer.register_forward_hook(lambda _, args, out: calls.append((args[0], out)))
    down, up, base = layer.lora_A["default"], layer.lora_B["default"], layer.base_layer
    for _ in range(2):
        with torchao_forbidden(), torch.no_grad():
            infer(model, inputs)
            x, result = calls.pop()
            assert x.dtype == BF16
            product = ditfuse.fp8.linear(
                ditfuse.fp8.quantize(x), base.weight.qdata, base.weight.scale, base.bias
            )
            assert not torch.equal(result, product)
            assert_same_bits(result, product + up(down(x)) * layer.scaling["default"])
            # This is a hot swap to an update of 1%, which is under half an FP8 step of the weight.
            up.weight.mul_(0.01)


@pytest.mark.parametrize("name", ["flux", "wan", "qwen_image"])
def test_blocks_compile_whole_on_top(device, name, compiler):
    model, inputs, expected = accelerated(name, device)
    counter = CompileCounterWithBackend("aot_eager")
    for block in blocks_of(model):
        block.compile(fullgraph=True, backend=counter, dynamic=False)
    assert_same_bits(run_fp8(model, inputs), expected)
    assert counter.frame_count <= len({type(block) for block in blocks_of(model)}) + 1


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    model, inputs, expected = accelerated("flux", device)
    with torch.no_grad():
        program = torch.export.export(model, (), inputs | {"return_dict": False}, strict=strict)
    assert_same_bits(run_fp8(program.module(), inputs), expected)
