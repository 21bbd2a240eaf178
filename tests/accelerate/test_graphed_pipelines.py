"""diffusers' pipelines, with guidance, make the same latents with CUDA graphs as without."""

import diffusers
import peft
import pytest
import torch

import ditfuse
from support import catalogue
from support.call import assert_same_bits
from support.catalogue.entry import POOLED, WIDTH
from support.small_models import build, pipeline


def _embeddings(prompt, device, width, pooled_width):
    """They stand in for a text encoder's, with a token for each letter."""
    generator = torch.Generator().manual_seed(len(prompt))
    shapes = {"prompt_embeds": (1, len(prompt), width), "pooled_prompt_embeds": (1, pooled_width)}
    return {
        prefix + name: torch.randn(shape, generator=generator).to(device)
        for name, shape in shapes.items()
        for prefix in ("", "negative_")
    }


def _without_encoders(cls, **parts):
    absent = dict.fromkeys(("vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))
    return cls(**absent, **parts)


def wan(device):
    def inputs(prompt, lora):
        options = {"num_frames": 5, "max_sequence_length": 12, "attention_kwargs": lora}
        return {"prompt": prompt} | options

    return pipeline().to(device), "transformer", inputs


def flux(device):
    model, _ = build("flux", device)
    widths = model.config.joint_attention_dim, model.config.pooled_projection_dim

    def inputs(prompt, lora):
        options = {"true_cfg_scale": 3.0, "joint_attention_kwargs": lora}
        return _embeddings(prompt, device, *widths) | options

    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = _without_encoders(diffusers.FluxPipeline, transformer=model, scheduler=scheduler)
    return pipe, "transformer", inputs


def sdxl(device):
    def inputs(prompt, lora):
        return _embeddings(prompt, device, WIDTH, POOLED) | {"cross_attention_kwargs": lora}

    model, _ = catalogue.build("UNet2DConditionModel/sdxl", device)
    scheduler = diffusers.EulerDiscreteScheduler()
    pipe = _without_encoders(diffusers.StableDiffusionXLPipeline, unet=model, scheduler=scheduler)
    return pipe, "unet", inputs


@pytest.mark.parametrize("make_pipeline", [wan, flux, sdxl])
def test_through_changes_of_prompt_size_and_lora(device, graphs, make_pipeline):
    config = peft.LoraConfig(r=4, target_modules=["to_q"], init_lora_weights=False)
    runs = []
    for cuda_graphs in (False, True):
        pipe, denoiser, inputs = make_pipeline(device)
        pipe.set_progress_bar_config(disable=True)
        ditfuse.accelerate(pipe, trace=False, cuda_graphs=cuda_graphs)

        def generate(prompt="a fox", width=48, lora=None, pipe=pipe, inputs=inputs):
            (latents,) = pipe(
                **inputs(prompt, lora),
                height=32,
                width=width,
                num_inference_steps=4,
                generator=torch.Generator().manual_seed(0),
                output_type="latent",
                return_dict=False,
            )
            assert all(entry.reason is None for entry in ditfuse.explain(pipe).cuda_graphs)
            return latents

        latents = [generate(), generate("two herons"), generate(width=32)]
        torch.manual_seed(1)
        getattr(pipe, denoiser).add_adapter(config)
        latents += [generate(), generate(lora={"scale": 0.5})]
        assert not any(torch.equal(latents[3], other) for other in (latents[0], latents[4]))
        getattr(pipe, denoiser).unload_lora()
        runs.append([*latents, generate()])
    assert_same_bits(*runs)
    assert [entry.path for entry in ditfuse.explain(pipe).cuda_graphs] == [denoiser]
