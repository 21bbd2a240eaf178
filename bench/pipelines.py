"""Times a diffusers pipeline from prompt embeddings to pixels, with random weights at full size."""

import argparse
import gc
import inspect
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

import ditfuse
from bench import timing
from bench.models import MODELS, quantize_blocks, run, shallow
from bench.table import print_columns
from bench.vaes import compile_decoder, make_channels_last

MODES = ("eager", "ditfuse", "compiled")
PRECISIONS = ("bfloat16", "fp8")
TIMED_SECONDS = 3.0


@dataclass(frozen=True)
class Pipeline:
    cls: Any
    denoiser: str  # this and the next are keys of MODELS
    vae: str
    steps: int
    prompts: dict[str, Any]  # the shape of each embedding, or a list of shapes
    options: dict[str, Any] = field(default_factory=dict)
    height: int = 1024
    width: int = 1024
    scheduler: Any = diffusers.FlowMatchEulerDiscreteScheduler


def _with_negatives(**shapes: Any) -> dict[str, Any]:
    return shapes | {f"negative_{name}": shape for name, shape in shapes.items()}


_FLUX = Pipeline(
    diffusers.FluxPipeline,
    "flux",
    "vae_flux",
    28,
    {"prompt_embeds": torch.Size((1, 512, 4096)), "pooled_prompt_embeds": torch.Size((1, 768))},
)

PIPELINES = {
    "flux": _FLUX,
    "flux_4": replace(_FLUX, steps=4),
    "qwen_image": Pipeline(
        diffusers.QwenImagePipeline,
        "qwen_image",
        "vae_qwen",
        20,
        _with_negatives(prompt_embeds=torch.Size((1, 128, 3584))),
    ),
    "z_image": Pipeline(
        diffusers.ZImagePipeline,
        "z_image",
        "vae_flux",
        8,
        {"prompt_embeds": [torch.Size((128, 2560))]},
        {"guidance_scale": 0.0},
    ),
    "sdxl": Pipeline(
        diffusers.StableDiffusionXLPipeline,
        "sdxl",
        "vae_sdxl",
        30,
        _with_negatives(
            prompt_embeds=torch.Size((1, 77, 2048)), pooled_prompt_embeds=torch.Size((1, 1280))
        ),
        scheduler=diffusers.EulerDiscreteScheduler,
    ),
    "wan": Pipeline(
        diffusers.WanPipeline,
        "wan",
        "vae_wan",
        10,
        _with_negatives(prompt_embeds=torch.Size((1, 512, 4096))),
        {"num_frames": 81},
        height=480,
        width=832,
    ),
}


def build(spec: Pipeline, depth: int | None, device: torch.device) -> tuple[Any, Any]:
    """The pipeline, without text encoders, and its denoiser. Every call gives the same weights."""
    torch.manual_seed(0)
    model = MODELS[spec.denoiser] if depth is None else shallow(MODELS[spec.denoiser], depth)
    with device:
        denoiser, vae = model.build(torch.bfloat16), MODELS[spec.vae].build(torch.bfloat16).vae
    parts = {"transformer": denoiser, "unet": denoiser, "vae": vae, "scheduler": spec.scheduler()}
    names = inspect.signature(spec.cls).parameters
    encoders = dict.fromkeys(name for name in names if name.startswith(("text_", "tokenizer")))
    pipe = spec.cls(**encoders, **{name: part for name, part in parts.items() if name in names})
    pipe.set_progress_bar_config(disable=True)
    return pipe, denoiser


def compile_denoiser(denoiser: Any, mode: str) -> None:
    make_channels_last(denoiser)
    compiled = torch.compile(denoiser.forward, mode=mode, dynamic=False)

    def forward(*args: Any, **kwargs: Any) -> Any:
        # With guidance, a pipeline still needs one result when the next replay would overwrite it.
        torch.compiler.cudagraph_mark_step_begin()
        return tree_map_only(Tensor, Tensor.clone, compiled(*args, **kwargs))

    denoiser.forward = forward


def prepare(pipe: Any, denoiser: Any, mode: str, precision: str, compile_mode: str) -> None:
    if mode == "compiled" and hasattr(denoiser, "fuse_qkv_projections"):
        denoiser.fuse_qkv_projections()
    if precision == "fp8":
        quantize_blocks(denoiser, torchao_settings=False)
    if mode == "ditfuse":
        ditfuse.accelerate(pipe, cuda_graphs=True)
    elif mode == "compiled":
        compile_denoiser(denoiser, compile_mode)
        compile_decoder(pipe.vae)


def picture_call(spec: Pipeline, pipe: Any, device: torch.device) -> Callable[[], Any]:
    torch.manual_seed(1)
    prompts = tree_map(
        lambda shape: torch.randn(shape).to(device, torch.bfloat16),
        spec.prompts,
        is_leaf=lambda value: isinstance(value, torch.Size),
    )
    options = spec.options | {"height": spec.height, "width": spec.width, "output_type": "pt"}
    return lambda: pipe(
        **prompts,
        **options,
        num_inference_steps=spec.steps,
        generator=torch.Generator().manual_seed(0),
        return_dict=False,
    )[0]


def steady_state(call: Callable[[], Any], device: torch.device) -> tuple[dict[str, Any], Tensor]:
    # Graphs allocate from pools of their own, which count as reserved memory but not as allocated.
    torch.cuda.empty_cache()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    samples: list[float] = []
    while len(samples) < 2 or sum(samples) < TIMED_SECONDS:
        seconds, pixels = run(call, device)
        samples.append(seconds)
    peak = torch.cuda.max_memory_reserved() / 1e9
    return {"steady_s": statistics.median(samples), "peak_gb": peak}, pixels


def measure(
    spec: Pipeline, mode: str, precision: str, options: argparse.Namespace
) -> tuple[dict[str, Any], Tensor]:
    device = torch.device(options.device)
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    pipe, denoiser = build(spec, options.depth, device)
    call, start = picture_call(spec, pipe, device), time.perf_counter()
    prepare(pipe, denoiser, mode, precision, options.compile_mode)
    run(call, device)
    figures: dict[str, Any] = {"first_s": time.perf_counter() - start}
    steady, pixels = steady_state(call, device)
    return figures | steady, pixels.float().cpu()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.pipelines", description=__doc__)
    parser.add_argument("pipeline", choices=PIPELINES)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument(
        "--compile-mode", choices=("reduce-overhead", "max-autotune"), default="reduce-overhead"
    )
    parser.add_argument("--steps", type=int, help="by default a usual number for the pipeline")
    parser.add_argument("--size", type=int, help="the picture's height and width")
    parser.add_argument("--depth", type=int, help="blocks of each kind; by default all")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="writes every figure to this file")
    options = parser.parse_args(arguments)
    spec = PIPELINES[options.pipeline]
    spec = replace(spec, steps=options.steps or spec.steps)
    spec = replace(spec, height=options.size or spec.height, width=options.size or spec.width)

    device = timing.device_name(torch.device(options.device))
    report: dict[str, Any] = {"device": device, "steps": spec.steps, "runs": {}}
    expected = None
    for precision in options.precisions:
        for mode in options.modes:
            print(f"{mode}, {precision}", file=sys.stderr, flush=True)
            figures, pixels = measure(spec, mode, precision, options)
            expected = pixels if expected is None else expected
            figures["difference"] = float(torch.dist(pixels, expected) / expected.norm())
            report["runs"][f"{mode}, {precision}"] = figures
            if options.json:
                options.json.write_text(json.dumps(report, indent=1) + "\n")
    print(f"{options.pipeline}, {spec.steps} steps, {device}; differences are from the first row")
    rows = [[name, *(f"{x:.3f}" for x in row.values())] for name, row in report["runs"].items()]
    print_columns([["mode", *figures], *rows])


if __name__ == "__main__":
    main()
