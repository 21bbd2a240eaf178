"""`ditfuse.compare` reports what a call gains, and leaves the model as it was."""

import random

import numpy as np
import pytest
import torch
from PIL import Image

import ditfuse
from ditfuse.integrations import slots
from support.call import launches
from support.small_models import build, infer, pipeline, relative_error


@pytest.mark.parametrize("accelerated", [False, True])
def test_the_figures_are_those_of_the_two_calls(device, accelerated):
    model, inputs = build("wan", device, torch.bfloat16)
    expected = infer(model, inputs)
    difference = relative_error(infer(ditfuse.accelerate(model), inputs), expected)
    if not accelerated:
        ditfuse.restore(model)
    before, counts = ditfuse.explain(model), []

    def call():
        with launches() as ran:
            result = infer(model, inputs)
        counts.append(ran.total())
        return {"sample": [result]}

    found = ditfuse.compare(model, call)
    assert found.difference == pytest.approx(difference, rel=1e-4) and difference > 0
    assert counts == sorted(counts) and counts[:2] == [0, 0] and counts[-2] > 0
    assert found.stock_ms > 0 and sum(found.remaining_ms.values()) == pytest.approx(found.fused_ms)
    assert found.remaining_ms["ditfuse's kernels"] > 0
    assert (found.fused_peak_mb is not None) == (device == "cuda")
    assert "What to try next" in repr(found)
    assert ditfuse.explain(model) == before


def test_a_pipeline_draws_the_same_noise_and_may_return_images():
    pipe = pipeline()

    def call():
        size = {"height": 16, "width": 16, "num_frames": 1, "max_sequence_length": 8}
        frame = pipe("a cat", num_inference_steps=1, **size).frames[0][0]
        image = Image.fromarray((255 * frame).astype(np.uint8))
        return frame, image, np.random.rand(3) + random.random()

    state = torch.get_rng_state()
    found = ditfuse.compare(pipe, call)
    assert found.difference < 1e-3
    assert not any("Seed" in hint for hint in found.advice)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_generator_that_runs_on_is_noticed():
    model, generator = torch.nn.RMSNorm(8), torch.Generator()
    found = ditfuse.compare(model, lambda: model(torch.randn(8, generator=generator)))
    assert "Seed any generator" in found.advice[0]


def test_an_error_leaves_the_model_as_it_was():
    model = ditfuse.accelerate(torch.nn.RMSNorm(8))
    with pytest.raises(ValueError, match="must return tensors, arrays or images"):
        ditfuse.compare(model, lambda: None)
    with pytest.raises(TypeError, match="call must be a function, got Tensor"):
        ditfuse.compare(model, torch.ones(8))
    assert slots.mark_of(model)
