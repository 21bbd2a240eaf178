"""What the launch layer makes of CUDA errors, and how much stack the CPU kernels need."""

import os
import subprocess
import sys

import pytest
import torch

from ditfuse import _C
from specs import fp8
from specs.channels import group_norm
from specs.norm import gated_norm, indexed_calls, row_calls
from specs.rope import rope_calls
from support.call import Maker, assert_same_bits
from support.cases import CASES, GRADIENTS
from support.gradients import backward_call, cotangents_for
from support.spec import TOKENS
from support.variants import elementwise_calls

REBUILD = "reinstall ditfuse with TORCH_CUDA_ARCH_LIST=7.5"
OTHER_TOOLKIT = "update the driver, or reinstall ditfuse with a CUDA toolkit that it supports"


def probe_verdict(code):
    """The message for a cudaError_t that came up while checking whether a card is supported."""
    return _C.permanent_problem(code, "CUDA's text", "Tesla T4", "7.5", 13)


@pytest.mark.parametrize(
    ("codes", "problem", "cure"),
    [
        ((98, 209, 221, 223), "this build has no kernels for the Tesla T4", REBUILD),
        (
            (222,),
            "the driver is too old to compile this build's PTX for the Tesla T4",
            f"update the driver, or {REBUILD}",
        ),
        ((35, 36), "the driver cannot run this CUDA 13 build", OTHER_TOOLKIT),
    ],
    ids=["no code", "new PTX", "old driver"],
)
def test_a_permanent_problem_comes_with_its_cure(codes, problem, cure):
    for code in codes:
        assert probe_verdict(code) == f"{problem} (CUDA's text); {cure}"


def test_a_probe_that_runs_out_of_memory_gives_no_verdict():
    with pytest.raises(RuntimeError, match=r"^ditfuse: out of memory for loading the kernels$"):
        probe_verdict(2)


@pytest.mark.parametrize("code", [46, 700, 710, 999], ids=["busy", "address", "assert", "unknown"])
def test_any_other_error_of_the_probe_is_raised_as_itself(code):
    with pytest.raises(RuntimeError, match=r"CUDA error while loading the kernels: CUDA's text$"):
        probe_verdict(code)


IN_A_SMALL_THREAD = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import ditfuse, torch

def run(calls):
    torch.set_num_threads(64)  # PyTorch's own kernels may take stack for each thread
    return [getattr(torch.ops.ditfuse, name)(*arguments) for name, arguments in calls]

calls = torch.load(sys.argv[1])
threading.stack_size(128 * 1024)
with ThreadPoolExecutor(1) as pool:
    results = pool.submit(run, calls).result()
torch.save((results, ditfuse._C.launch_counts()), sys.argv[2])
"""


@pytest.mark.parametrize(
    "instructions", [{}, {"ATEN_CPU_CAPABILITY": "default"}], ids=["best", "baseline"]
)
def test_every_op_runs_in_a_thread_with_a_small_stack(tmp_path, instructions):
    make = Maker("cpu")
    calls = [case(make, TOKENS) for name, case in CASES.items() if name != "patch_embed"]
    calls.append(gated_norm(make(1, 1, 8), make(1, 1, 8), make(8), make(8), make(8)))
    for width in (8, 513, 6144, 12289):
        calls += [
            *row_calls(make, width),
            *elementwise_calls(make, width),
            *fp8.norm_calls(make, width),
        ]
    calls += [*rope_calls(make, 1026), *indexed_calls(make, 2, choices=40, tokens=20_000)]
    calls += [group_norm(make(2, 16, 5, 5), 4, silu=silu) for silu in (False, True)]
    ops = [call.schema_call() for call in calls]
    ops += [backward_call(call, cotangents_for(call)) for call in calls if call.op in GRADIENTS]
    files = tmp_path / "calls", tmp_path / "results"
    torch.save([(op.name().partition("::")[2], arguments) for op, arguments in ops], files[0])

    command = [sys.executable, "-c", IN_A_SMALL_THREAD, *files]
    environment = os.environ | instructions | {"OMP_WAIT_POLICY": "passive"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    results, counts = torch.load(files[1])
    assert [name for name, count in counts.items() if name.startswith("cpu") and not count] == []
    for result, (op, arguments) in zip(results, ops, strict=True):
        assert_same_bits(result, op(*arguments))
