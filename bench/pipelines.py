"""Times a diffusers pipeline from prompt embeddings to pixels, with random weights at full size."""

import argparse
import gc
import inspect
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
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
TIMED_SECONDS = 2.0


@dataclass(frozen=True)
class Pipeline:
    label: str
    cls: Any
    denoiser: str  # this and the next are keys of MODELS
    vae: str
    steps: tuple[int, ...]  # each count is timed, and the first picture has the first
    prompts: dict[str, Any]  # the shape of each embedding, or a list of shapes
    options: dict[str, Any] = field(default_factory=dict)
    height: int = 1024
    width: int = 1024
    scheduler: Any = diffusers.FlowMatchEulerDiscreteScheduler


def _with_negatives(**shapes: Any) -> dict[str, Any]:
    return shapes | {f"negative_{name}": shape for name, shape in shapes.items()}


PIPELINES = {
    "flux": Pipeline(
        "FLUX.1",
        diffusers.FluxPipeline,
        "flux",
        "vae_flux",
        (4, 28),
        {
            "prompt_embeds": torch.Size((1, 512, 4096)),
            "pooled_prompt_embeds": torch.Size((1, 768)),
        },
    ),
    "qwen_image": Pipeline(
        "Qwen-Image",
        diffusers.QwenImagePipeline,
        "qwen_image",
        "vae_qwen",
        (10,),
        _with_negatives(prompt_embeds=torch.Size((1, 128, 3584))),
    ),
    "z_image": Pipeline(
        "Z-Image",
        diffusers.ZImagePipeline,
        "z_image",
        "vae_flux",
        (8,),
        {"prompt_embeds": [torch.Size((128, 2560))]},
        {"guidance_scale": 0.0},
    ),
    "sdxl": Pipeline(
        "SDXL",
        diffusers.StableDiffusionXLPipeline,
        "sdxl",
        "vae_sdxl",
        (30,),
        _with_negatives(
            prompt_embeds=torch.Size((1, 77, 2048)), pooled_prompt_embeds=torch.Size((1, 1280))
        ),
        scheduler=diffusers.EulerDiscreteScheduler,
    ),
    "wan": Pipeline(
        "Wan 2.1 1.3B",
        diffusers.WanPipeline,
        "wan",
        "vae_wan",
        (4,),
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
        compile_decoder(pipe.vae, autotune=compile_mode == "max-autotune")


def picture_call(spec: Pipeline, pipe: Any, steps: int, device: torch.device) -> Callable[[], Any]:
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
        num_inference_steps=steps,
        generator=torch.Generator().manual_seed(0),
        return_dict=False,
    )[0]


def steady_state(call: Callable[[], Any], device: torch.device) -> tuple[dict[str, Any], Tensor]:
    # Graphs allocate from pools of their own, which count as reserved memory but not as allocated.
    torch.cuda.empty_cache()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    samples: list[float] = []
    while sum(samples) < TIMED_SECONDS:
        seconds, pixels = run(call, device)
        samples.append(seconds)
    peak = torch.cuda.max_memory_reserved() / 1e9
    return {"steady_s": statistics.median(samples), "peak_gb": peak}, pixels


def measure(
    spec: Pipeline, mode: str, precision: str, options: argparse.Namespace
) -> Iterator[tuple[str, dict[str, Any], Tensor]]:
    """For each count of steps: the name of the work, its figures and its pixels."""
    device = torch.device(options.device)
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    pipe, denoiser = build(spec, options.depth, device)
    calls = {steps: picture_call(spec, pipe, steps, device) for steps in spec.steps}
    start = time.perf_counter()
    prepare(pipe, denoiser, mode, precision, options.compile_mode)
    run(calls[spec.steps[0]], device)
    first = {"first_s": time.perf_counter() - start}
    if mode == "compiled":
        # After its graph break, Wan's decoder compiles more graphs during the second picture.
        run(calls[spec.steps[0]], device)
    for steps, call in calls.items():
        steady, pixels = steady_state(call, device)
        yield f"{spec.label}, {steps} steps", first | steady, pixels.float().cpu()
        first = {}


def print_table(report: dict[str, Any]) -> None:
    columns = ("first_s", "steady_s", "peak_gb", "difference")
    rows = [
        [work, name, *(f"{figures[key]:.3f}" if key in figures else "" for key in columns)]
        for work, runs in report["pipelines"].items()
        for name, figures in runs.items()
    ]
    print(f"{report['device']}; differences are from the first mode that was run")
    print_columns([["pipeline", "mode", *columns], *rows])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.pipelines", description=__doc__)
    parser.add_argument("pipeline", choices=PIPELINES)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument(
        "--compile-mode", choices=("reduce-overhead", "max-autotune"), default="reduce-overhead"
    )
    parser.add_argument("--steps", type=int, nargs="+", help="one or more counts of steps")
    parser.add_argument("--size", type=int, help="the picture's height and width")
    parser.add_argument("--depth", type=int, help="blocks of each kind; by default all")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="adds every figure to this file")
    options = parser.parse_args(arguments)
    spec = PIPELINES[options.pipeline]
    spec = replace(spec, steps=tuple(options.steps or spec.steps))
    spec = replace(spec, height=options.size or spec.height, width=options.size or spec.width)

    device = timing.device_name(torch.device(options.device))
    report: dict[str, Any] = {"device": device, "pipelines": {}}
    if options.json and options.json.exists():
        report = json.loads(options.json.read_text())
    if report["device"] != device:
        parser.error(f"{options.json} has the figures of another device, {report['device']}")
    expected: dict[str, Tensor] = {}
    for precision, mode in itertools.product(options.precisions, options.modes):
        name = f"{options.compile_mode if mode == 'compiled' else mode}, {precision}"
        print(name, file=sys.stderr, flush=True)
        for work, figures, pixels in measure(spec, mode, precision, options):
            first = expected.setdefault(work, pixels)
            figures["difference"] = float(torch.dist(pixels, first) / first.norm())
            report["pipelines"].setdefault(work, {})[name] = figures
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")
    print_table(report)


if __name__ == "__main__":
    main()
