"""Other dtypes, devices, PyTorch versions and machines, and the command line."""

import os
import re
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

import ditfuse
from ditfuse._core import extension
from support.call import assert_same_bits, launches
from support.cases import (
    CASES,
    build,
    each_case,
)
from support.oracle import assert_float64, exact


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=os.environ | environment
    )


@pytest.mark.parametrize("name", [n for n in CASES if n != "patch_rows"])
def test_float64_runs_the_reference(device, name):
    call = build(name, device).map_floats(torch.Tensor.double)
    if call.op == "timestep_embedding":
        call = call.replace(out_dtype=torch.float64)
    with launches() as ran, warnings.catch_warnings():
        warnings.simplefilter("error")
        results = call.function()
        if call.has_out:
            assert_same_bits(call.function([torch.zeros_like(r) for r in results]), results)
    assert not ran
    assert_float64(results, exact(call))


@pytest.fixture
def uncovered_card(monkeypatch):
    problem = "this build has no kernels for it; reinstall ditfuse with TORCH_CUDA_ARCH_LIST=7.5"
    monkeypatch.setattr(extension.native, "cuda_problem", lambda index: problem)
    monkeypatch.setattr(extension, "_reported_problems", set())
    extension.kernel_devices.clear()


def test_an_uncovered_card_warns_once_with_the_cure(uncovered_card):
    with pytest.warns(RuntimeWarning, match="no kernels.*TORCH_CUDA_ARCH_LIST=7.5") as caught:
        assert all(extension.device_problem(torch.device("cuda", 0)) for _ in range(3))
    assert len(caught) == 1


@each_case
def test_an_uncovered_card_gets_the_reference(cuda, uncovered_card, name):
    if name == "patch_rows":
        name = "patch_embed"  # patch_rows has no Python function of its own.
    call = build(name, cuda)
    with launches() as ran, pytest.warns(RuntimeWarning, match="plain PyTorch"):
        results = call.function()
    assert not ran
    assert_same_bits(results, call.reference())


def test_other_kinds_of_device_are_not_served():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for kind in ("mps", "xpu"):
            assert f"no kernels for {kind}" in extension.device_problem(torch.device(kind))


def test_a_probe_that_runs_out_of_memory_is_tried_again(uncovered_card, monkeypatch):
    card = torch.device("cuda", 0)
    answers = [RuntimeError("ditfuse: out of memory for loading the kernels"), ""]
    monkeypatch.setattr(extension.native, "cuda_problem", mock.Mock(side_effect=answers))
    monkeypatch.setattr(extension, "kernel_devices", set())
    with pytest.raises(torch.OutOfMemoryError):
        extension.device_problem(card)
    assert extension.device_problem(card) is None


def test_a_machine_with_no_gpu_gets_a_reason():
    script = "import ditfuse; print(ditfuse._C.cuda_problem(0))"
    if torch.version.cuda is not None and ditfuse._C.cuda_version:
        pytest.skip("needs a CPU-only build of PyTorch or of ditfuse")
    assert "install" in python("-c", script).stdout


def test_a_pytorch_too_old_is_named():
    done = python("-c", "import torch; torch.__version__ = '2.9.1'; import ditfuse")
    assert "ImportError: ditfuse needs PyTorch 2.10 or later, and found 2.9.1" in done.stderr


def test_the_command_runs_every_op_natively_with_no_toolchain(device):
    done = python(
        "-m",
        "ditfuse",
        "--device",
        device,
        "--tokens",
        "64",
        PATH="",
        HOME="/nonexistent",
        CUDA_HOME="/nonexistent",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" ok\n") == 5
    assert f"PyTorch {torch.__version__}" in done.stdout
    assert "plain PyTorch" not in done.stderr


def test_dependent_launch_can_be_switched_off(cuda):
    done = python("-m", "ditfuse", "--tokens", "64", DITFUSE_DEPENDENT_LAUNCH="0")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "dependent launch off" in done.stdout


def test_the_extension_imports_only_stable_pytorch_symbols():
    listing = ["nm", "--dynamic", "--undefined-only", "--demangle", extension.native.__file__]
    symbols = subprocess.run(listing, capture_output=True, text=True, check=True).stdout
    assert "aoti_torch_empty_strided" in symbols
    # The stable ABI is C; everything unstable is C++, in these namespaces.
    assert not re.findall(r".*\b(?:at|c10|caffe2|torch)::.*", symbols)


def test_processors_without_avx2_give_the_same_bits(tmp_path):
    calls = [
        build(name, "cpu", dtype)
        for name in CASES
        if name != "patch_embed"
        for dtype in (torch.bfloat16, torch.float16)
    ]
    torch.save([(call.op, call.schema_call()[1]) for call in calls], tmp_path / "calls")
    script = f"""
import ditfuse, torch
assert ditfuse._C.cpu_instructions == "baseline"
calls = torch.load({str(tmp_path / "calls")!r})
torch.save([getattr(torch.ops.ditfuse, op)(*a) for op, a in calls], {str(tmp_path / "results")!r})
"""
    done = python("-c", script, ATEN_CPU_CAPABILITY="default")
    assert done.returncode == 0, done.stderr
    for call, results in zip(calls, torch.load(tmp_path / "results"), strict=True):
        op, arguments = call.schema_call()
        assert_same_bits(results, op(*arguments))
