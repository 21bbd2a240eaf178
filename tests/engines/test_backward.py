"""Calls that are short of something: memory on the card, stack, or time."""

import os
import subprocess
import sys

import pytest
import torch

from ditfuse import _C
from support.call import DTYPES, Maker, assert_same_bits, launches
from support.cases import CASES, TOKENS, gate_add, gated_norm, plain_norm
from support.gradients import (
    RESULTS,
    backward,
    backward_call,
    cotangents_for,
    native_operands,
    verify_gradients,
)
from support.variants import choosing_calls, map_calls, rope_calls, row_calls

REBUILD = "reinstall ditfuse with TORCH_CUDA_ARCH_LIST=7.5"
OTHER_TOOLKIT = "update the driver, or reinstall ditfuse with a CUDA toolkit that it supports"


def probe_verdict(code):
    """What the probe makes of a cudaError_t."""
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
        calls += [*row_calls(make, width), *map_calls(make, width)]
    calls += [*rope_calls(make, 1026), *choosing_calls(make, 2, choices=40, tokens=20_000)]
    ops = [call.schema_call() for call in calls]
    ops += [backward_call(call, cotangents_for(call)) for call in calls if call.op in RESULTS]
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


def sorts(ran):
    return sum(count for variant, count in ran.items() if "/sort_keys" in variant)


@pytest.mark.parametrize(
    ("choices", "tokens", "is_sorted"),
    [(2, 500, False), (32, 500, False), (33, 500, True), (500, 10, False), (500, 33, True)],
)
def test_only_many_choices_among_many_tokens_are_sorted(make, choices, tokens, is_sorted):
    for call in choosing_calls(make, 64, choices, tokens):
        with launches() as ran:
            verify_gradients(call)
        assert bool(sorts(ran)) == is_sorted, (ran, call)
        with launches() as ran:
            verify_gradients(call, names=native_operands(call)[:1])
        assert not sorts(ran), (ran, call)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [8, 65, 768, 1536])
def test_sorted_rows_at_every_kind_of_width(device, dtype, width):
    for call in choosing_calls(Maker(device, dtype), width, choices=35, tokens=80):
        with launches() as ran:
            verify_gradients(call)
        assert sorts(ran), (ran, call)


# The last has more choices than the scratch has rows.
@pytest.mark.parametrize("choices", [33, 3200, 40_000])
@pytest.mark.parametrize("spread", ["random", "one each", "first", "last"])
def test_each_choice_gets_its_own_tokens_once(make, choices, spread):
    """The gradients are small integers, whose sums are exact in any order."""
    tokens = max(choices, 5000)
    index = {
        "random": make.integers(choices, tokens),
        "one each": torch.randperm(tokens).to(make.device) % choices,
        "first": make.integers(1, tokens),
        "last": make.integers(1, tokens) + choices - 1,
    }[spread]
    x, rows = torch.ones_like(make(1, tokens, 64)), make.fp32(choices, 64)
    grad = make.integers(8, 1, tokens, 64).to(x.dtype)
    expected = torch.zeros_like(rows, dtype=torch.float64).index_add(0, index, grad[0].double())
    for call, name in (
        (plain_norm(x, None, rows, index=index), "shift"),
        (gate_add(x, x, rows, index=index), "gate"),
    ):
        with launches() as ran:
            got = backward(call, [name], [grad])[name]
        assert sorts(ran) == 1, ran
        assert torch.equal(got.double(), expected)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64], ids=str)
def test_sorted_rows_keep_an_index_out_of_range_to_its_own_token(make, dtype):
    index = make.integers(50, 2, 200, dtype=dtype)[:, ::2]
    x, rows = make(2, 100, 64), make(2, 50, 64)
    call = plain_norm(x, rows, index=index)
    cotangents = cotangents_for(call)
    index[0, 7] = index[1, 99] = 0
    expected = verify_gradients(call, cotangents, through=backward)
    index[0, 7], index[1, 99] = -1, 50
    with launches() as ran:
        got = backward(call, ["x", "scale"], cotangents)
    assert sorts(ran) == 1, ran
    expected["x"][0, 7] = expected["x"][1, 99] = torch.nan
    assert_same_bits(got["x"], expected["x"])
    assert_same_bits(got["scale"][:, 1:], expected["scale"][:, 1:])


# PyTorch sorts few keys within a block, and many with several launches.
@pytest.mark.parametrize("tokens", [300, 20_000])
def test_a_sorted_backward_follows_its_index_in_a_graph(cuda, tokens):
    make = Maker(cuda)
    for call in choosing_calls(make, 64, choices=100, tokens=tokens):
        op, arguments = backward_call(call, cotangents_for(call))
        op(*arguments)
        graph = torch.cuda.CUDAGraph()
        with launches() as ran, torch.cuda.graph(graph):
            results = op(*arguments)
        assert sorts(ran), (ran, call)
        for _ in range(3):
            call.tensors["index"].random_(100)
            graph.replay()
            assert_same_bits(results, op(*arguments))
