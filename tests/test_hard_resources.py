"""Calls that are short of something: memory on the card, stack, or time."""

import pytest

from ditfuse import _C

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
