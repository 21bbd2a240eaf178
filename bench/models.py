"""Times one step of whole models: eager, with compiled blocks, and after `ditfuse.accelerate`."""

import argparse
import dataclasses
import gc
import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import torch
import transformers

import ditfuse
from bench import timing, zoo
from bench.table import print_columns
from bench.vaes import VAES, Decoding, compile_decoder
from bench.zoo import Inputs, Model, cast_inputs
from ditfuse.integrations.fusion import FUSIONS
from ditfuse.integrations.modules import repeated_blocks
from ditfuse.integrations.profiling import HEAVY, kernel_times

MODELS = zoo.MODELS | VAES
DEFAULT_MODES = ("eager", "ditfuse", "compiled")
# "rewritten" traces the blocks that have a hand-written forward too. Compiling the blocks cannot be
# undone, so it comes last.
MODES = ("eager", "ditfuse", "graphs", "rewritten", "reduce-overhead", "compiled")
GRAPH_MODES = ("graphs", "reduce-overhead")
TRAINING_TASKS, FP8_TASKS = ("lora", "train"), ("fp8", "fp8-tuned")
TIMED_SECONDS = 1.5
# Against eager bfloat16, relative to the result's norm, after every block's rounding.
TOLERANCE = 0.1
# With FP8, a mode's error against bfloat16 may be this many times that of torchao's eager code.
FP8_TOLERANCE = 1.15

Step = Callable[[], Any]


def compile_blocks(model: Any) -> None:
    # Static shapes, or the second model with the same class of block would get dynamic ones.
    if isinstance(model, Decoding):
        compile_decoder(model.vae)
    elif getattr(model, "_repeated_blocks", None):
        model.compile_repeated_blocks(dynamic=False)
    else:
        for block in getattr(model, "blocks", None) or model.transformer_blocks:
            block.compile(dynamic=False)


def first_result(model: Any, inputs: Inputs) -> torch.Tensor:
    result = model(**inputs)
    while not isinstance(result, torch.Tensor):
        result = result[0]
    return result


def infer(model: Any, inputs: Inputs) -> torch.Tensor:
    with torch.no_grad():
        return first_result(model, inputs)


def train(model: Any, inputs: Inputs) -> torch.Tensor:
    """Forward and backward, without an optimiser. The result is the largest gradient."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss = first_result(model, inputs).float().square().mean()
    gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
    return max(gradients, key=torch.Tensor.numel)


def single_layer_fusions() -> dict[str, Any]:
    return {name: FUSIONS[name] for name in FUSIONS if name.startswith(("layers.", "adaptive_"))}


def add_lora(model: Any) -> None:
    import peft

    targets = ["to_q", "to_k", "to_v", "to_out.0", "qkv", "to_qkv_mlp_proj"]
    config = peft.LoraConfig(r=16, target_modules=targets, init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)


def quantize_blocks(model: Any, torchao_settings: bool) -> None:
    """The layers outside the repeated blocks are small and sensitive, so they stay as they are."""
    from torchao import quantization

    def is_wanted(layer: torch.nn.Module, path: str) -> bool:
        if type(layer) is not torch.nn.Linear or layer.weight.dtype != torch.bfloat16:
            return False
        return layer in in_blocks and layer.in_features % 16 == layer.out_features % 16 == 0

    in_blocks = {layer for block in repeated_blocks(model) for layer in block.modules()}
    config = quantization.Float8DynamicActivationFloat8WeightConfig(
        granularity=quantization.PerRow(),
        activation_value_lb=1e-12,  # Without it, torchao turns a padding token's zeros into NaN.
        set_inductor_config=torchao_settings,
    )
    quantization.quantize_(model, config, is_wanted)


def each_mode(
    spec: Model, task: str, modes: list[str], device: torch.device
) -> Iterator[tuple[str, Step, float]]:
    """The mode, its step, and the seconds that switching to it took. All share one model."""
    gc.collect()
    torch.manual_seed(0)
    with device:
        model = spec.build(torch.bfloat16)
        if task == "lora":
            add_lora(model)
        inputs = cast_inputs(spec.inputs(model), torch.bfloat16)
    run_step = train if task in TRAINING_TASKS else infer
    if task in FP8_TASKS:
        yield "bfloat16", partial(run_step, model, inputs), 0.0
        quantize_blocks(model, torchao_settings=task == "fp8-tuned")
    for mode in modes:
        ditfuse.restore(model)
        start = time.perf_counter()
        step = partial(run_step, model, inputs)
        if mode in ("ditfuse", "graphs"):
            ditfuse.accelerate(model, cuda_graphs=mode == "graphs")
        elif mode == "reduce-overhead":
            step = partial(run_step, torch.compile(model, mode=mode, dynamic=False), inputs)
        elif mode == "rewritten":
            with mock.patch.dict(FUSIONS, single_layer_fusions(), clear=True):
                ditfuse.accelerate(model)
        elif mode == "compiled":
            compile_blocks(model)
        yield mode, step, time.perf_counter() - start


def run(step: Step, device: torch.device) -> tuple[float, torch.Tensor]:
    start = time.perf_counter()
    result = step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def steady_state(step: Step, device: torch.device) -> dict[str, Any]:
    samples: list[float] = []
    peak = timing.peak_megabytes(lambda: samples.append(run(step, device)[0]), device)
    while len(samples) < 3 or sum(samples) < TIMED_SECONDS:
        samples.append(run(step, device)[0])
    return {"step_ms": 1e3 * statistics.median(samples), "peak_mb": peak}


def time_steps(spec: Model, task: str, modes: list[str], device: torch.device) -> dict[str, Any]:
    results, expected = {}, None
    for mode, step, switching in each_mode(spec, task, modes, device):
        first, result = run(step, device)
        if mode in GRAPH_MODES:  # They capture at the second call, and replay from the third.
            first += run(step, device)[0]
            result = run(step, device)[1].clone()
        expected = result.float() if expected is None else expected
        results[mode] = steady_state(step, device) | {
            "first_call_s": switching + first,
            "difference": float(torch.dist(result.float(), expected) / expected.norm()),
        }
    return results


def profile_rest(step: Step, device: torch.device) -> dict[str, Any]:
    """Kernel time outside products, attention and convolutions. Kernels that overlap count once."""
    for _ in range(2):  # The first call may trace or compile, and the second may capture.
        step()
    times = kernel_times(step, device)
    rest = {name: time for name, time in times.items() if not HEAVY.match(name)}
    products = sum(time for name, time in times.items() if HEAVY.match(name))
    largest = {
        name[:160]: round(rest[name], 2) for name in sorted(rest, key=rest.__getitem__)[:-9:-1]
    }
    return {"rest_ms": sum(rest.values()), "products_ms": products, "largest_rest_ms": largest}


def with_profiles(
    results: dict[str, Any], spec: Model, task: str, device: torch.device
) -> dict[str, Any]:
    steps = each_mode(spec, task, [mode for mode in results if mode in MODES], device)
    return {mode: results[mode] | profile_rest(step, device) for mode, step, _ in steps}


def is_accurate(modes: dict[str, Any]) -> bool:
    is_fp8 = "bfloat16" in modes and "eager" in modes
    bound = FP8_TOLERANCE * modes["eager"]["difference"] if is_fp8 else TOLERANCE
    return all(mode["difference"] <= bound for mode in modes.values())


def print_table(report: dict[str, Any]) -> None:
    columns = {
        "step_ms": 1,
        "rest_ms": 1,
        "products_ms": 1,
        "first_call_s": 2,
        "peak_mb": 0,
        "difference": 4,
    }
    table = [["model", "mode", *columns]]
    for label, modes in report["models"].items():
        for mode, figures in modes.items():
            cells = [
                "" if figures.get(key) is None else f"{figures[key]:.{digits}f}"
                for key, digits in columns.items()
            ]
            table.append([label, mode, *cells])
    print(f"{report['device']}, {report['versions']}")
    print_columns(table)


def shallow(spec: Model, depth: int) -> Model:
    with torch.device("meta"):
        config = spec.make(**spec.config).config
    depths = {
        key: depth
        for key in ("num_layers", "num_single_layers", "n_layers", "depth")
        if hasattr(config, key)
    }
    return dataclasses.replace(
        spec, config=spec.config | depths, label=f"{spec.label}, depth {depth}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument(
        "filter", nargs="?", default="", help=f"a regular expression for {', '.join(MODELS)}"
    )
    parser.add_argument("--modes", nargs="+", choices=MODES, default=DEFAULT_MODES)
    parser.add_argument(
        "--task",
        choices=("infer", *TRAINING_TASKS, *FP8_TASKS),
        default="infer",
        help="lora and train time forward and backward, of a LoRA and of all weights; fp8 "
        "quantises the blocks with torchao, and fp8-tuned also takes torchao's Inductor settings",
    )
    parser.add_argument("--depth", type=int, help="blocks of each kind; by default all")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="writes every figure to this file")
    options = parser.parse_args()
    device, modes = torch.device(options.device), [mode for mode in MODES if mode in options.modes]
    specs = [spec for name, spec in MODELS.items() if re.search(options.filter, name)]
    if not specs:
        parser.error(f"no model matches {options.filter!r}")
    if options.depth:
        specs = [shallow(spec, options.depth) for spec in specs]

    if options.task in TRAINING_TASKS and torch.__version__ < "2.14":
        # It would read a stock FLUX's gradients with the wrong strides; see docs/training.md.
        torch.backends.cuda.enable_cudnn_sdp(False)

    libraries = (torch, diffusers, transformers)
    report: dict[str, Any] = {
        "device": timing.device_name(device),
        "versions": ", ".join(f"{library.__name__} {library.__version__}" for library in libraries),
        "task": options.task,
        "models": {},
    }
    # Launches stay slower once the profiler has run, so every model is timed first.
    work = [("timing", spec) for spec in specs]
    work += [("profiling", spec) for spec in specs if device.type == "cuda"]
    for number, (stage, spec) in enumerate(work, 1):
        print(f"[{number}/{len(work)}] {stage} {spec.label}", file=sys.stderr, flush=True)
        if stage == "timing":
            report["models"][spec.label] = time_steps(spec, options.task, modes, device)
        else:
            report["models"][spec.label] = with_profiles(
                report["models"][spec.label], spec, options.task, device
            )
        if options.json:
            options.json.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n")
    print_table(report)
    return int(not all(map(is_accurate, report["models"].values())))


if __name__ == "__main__":
    sys.exit(main())
