"""torch.compile and CUDA graphs on top of an accelerated model."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import ditfuse
from support.small_models import (
    TOWERS,
    assert_matches,
    blocks_of,
    build,
    each_diffusion_family,
    each_model,
    infer,
    infer_fused,
    relative_error,
)


@each_model
def test_blocks_compile_whole_and_once_for_each_kind(device, name, compiler):
    model, inputs = build(name, device)
    if name in TOWERS:  # transformers' SDPA wrapper cannot trace packed images, with us or without
        model.config._attn_implementation = "eager"
    expected, counter = infer(model, inputs), CompileCounterWithBackend("aot_eager")
    for block in blocks_of(ditfuse.accelerate(model)):
        block.compile(fullgraph=True, backend=counter, dynamic=False)
    assert_matches(infer_fused(model, inputs), expected)
    # The first single block gets other strides than the rest, and windows are another shape.
    graphs = counter.frame_count
    assert graphs <= len({type(block) for block in blocks_of(model)}) + 1
    infer(model, inputs)
    assert counter.frame_count == graphs


@pytest.mark.parametrize("name", ["flux", "wan_per_token", "qwen_edit"])
def test_a_whole_model_compiles_with_inductor(device, name, compiler):
    model, inputs = build(name, device)
    expected = infer(model, inputs)
    assert_matches(infer_fused(compiler(ditfuse.accelerate(model)), inputs), expected)


def test_an_mlp_that_was_compiled_by_itself_is_still_called(device, compiler):
    model, inputs = build("wan", device)
    expected, counter = infer(model, inputs), CompileCounterWithBackend("eager")
    blocks_of(ditfuse.accelerate(model))[0].ffn.compile(backend=counter)
    assert_matches(infer_fused(model, inputs), expected)
    assert counter.frame_count > 0


def test_a_model_that_was_compiled_first_follows_accelerate_and_restore(device, compiler):
    model, inputs = build("wan", device)
    compiled = compiler(model, backend="eager")
    expected = infer(compiled, inputs)
    assert_matches(infer_fused(ditfuse.accelerate(compiled), inputs), expected)
    assert torch.equal(infer(ditfuse.restore(compiled), inputs), expected)


@each_diffusion_family
def test_blocks_replay_in_a_cuda_graph(cuda, name):
    """Blocks alone, because some models' own code waits for the GPU."""
    model, inputs = build(name, cuda, torch.bfloat16)
    calls = {}
    for block in blocks_of(ditfuse.accelerate(model)):
        block.register_forward_pre_hook(
            lambda *call: calls.update({call[0]: call[1:]}), with_kwargs=True
        )
    infer_fused(model, inputs)
    for block, (args, named) in list(calls.items()):
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad():
            with torch.cuda.graph(graph):
                replayed = block(*args, **named)
            stale = block(*args, **named)[-1]
            (args[0] if args else named["hidden_states"]).neg_()
            graph.replay()
            assert relative_error(replayed[-1], stale) > 0.1
            torch.testing.assert_close(replayed, block(*args, **named), rtol=0, atol=0)
