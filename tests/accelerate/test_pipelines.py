"""A whole small pipeline, text encoder and decoder included, over several steps."""

import pytest
import torch

import ditfuse
from support.call import launches
from support.small_models import assert_matches, kernel_counts, pipeline


def generate(pipe):
    return pipe(
        prompt=["a fox", "two herons"],
        height=32,
        width=48,
        num_frames=5,
        num_inference_steps=4,
        max_sequence_length=12,
        generator=torch.Generator().manual_seed(0),
        output_type="pt",
    ).frames


@pytest.mark.parametrize(
    "placement", ["to", "enable_model_cpu_offload", "enable_sequential_cpu_offload"]
)
@pytest.mark.parametrize("accelerated_first", [False, True])
def test_a_pipeline_makes_the_same_video(device, placement, accelerated_first):
    if "sequential" in placement and device == "cpu":
        pytest.skip("diffusers cannot offload a pipeline from the CPU to the CPU")
    expected, pipe = generate(pipeline().to(device)), pipeline()
    if accelerated_first:
        ditfuse.accelerate(pipe)
    getattr(pipe, placement)(device=device)
    assert ditfuse.accelerate(pipe) is pipe
    for _ in range(2):  # model offload takes its hooks off and on after every call
        with launches() as ran:
            assert_matches(generate(pipe), expected)
        assert kernel_counts(ran)["timestep_embedding"] == 8 and kernel_counts(ran)["rmsnorm"]
    # Sequential offload hooks every convolution of the VAE.
    models = {"text_encoder", "transformer", *(() if "sequential" in placement else ["vae"])}
    assert {entry.path.partition(".")[0] for entry in ditfuse.explain(pipe).fused} == models
    with launches() as ran:
        assert_matches(generate(ditfuse.restore(pipe)), expected)
    assert not ran
