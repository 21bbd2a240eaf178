"""The choice of nvcc and architectures on made-up machines, and the PyTorch requirement."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
HOPPER = [50, 60, 70, 75, 80, 86, 89, 90]
# nvcc does not list them in order.
ARCHITECTURES = {
    "11.8": HOPPER,
    "12.0": HOPPER,
    "12.4": HOPPER,
    "12.6": HOPPER,
    "12.8": [*HOPPER, 100, 120],
    "12.10": [*HOPPER, 100, 120],
    "13.0": [75, 80, 86, 89, 90, 100, 110, 103, 120, 121],
}
FOLDERS = {"home": "home/bin", "path": "path", "wheels": "site/nvidia/cu13/bin"}


class Machine:
    """Stand-in programs, and an environment in which no real one can be found."""

    def __init__(self, root):
        self.root = root.resolve()
        self.environment = {
            "PATH": str(self.root / "path"),
            "CUDA_HOME": str(self.root / "home"),
            "PYTHONPATH": str(self.root / "site"),
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
        }

    def program(self, name, script):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return str(path)

    def nvcc(self, place, version):
        listed = " ".join(map(str, ARCHITECTURES[version]))
        return self.program(
            FOLDERS.get(place, f"local/{place}/bin") + "/nvcc",
            f"""case "$*" in
            *--version) echo "Cuda compilation tools, release {version}, V{version}.88";;
            *--list-gpu-arch) printf 'compute_%s\\n' {listed};;
            esac""",
        )

    def gpus(self, cards, cuda="13.0", driver="580.65.06", status=0):
        self.program(
            "path/nvidia-smi",
            f"""case "$1" in
            --query-gpu=compute_cap) printf '%s\\n' {cards};;
            --query-gpu=driver_version) echo {driver};;
            "") echo "| NVIDIA-SMI {driver}   Driver Version: {driver}   CUDA Version: {cuda} |";;
            esac
            exit {status}""",
        )

    def run(self, *command, **settings):
        environment = self.environment | settings
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def ask(self, *arguments, **settings):
        # Without -S the script would find the compiler wheels of this Python.
        script = [sys.executable, "-S", ROOT / "csrc/cmake/choose_nvcc.py"]
        return self.run(*script, "--toolkits", self.root / "local", *arguments, **settings)

    def choice(self, *arguments, **settings):
        done = self.ask(*arguments, **settings)
        assert done.returncode == 0, done.stderr
        choice = json.loads(done.stdout)
        return choice["compiler"], choice["architectures"], choice["warning"]

    def refusal(self, *arguments, **settings):
        done = self.ask(*arguments, **settings)
        assert done.returncode == 1
        assert "Traceback" not in done.stderr
        return done.stderr


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_equal_compilers_are_taken_in_the_documented_order(machine):
    machine.gpus("9.0")
    places = {"home": "12.4", "path": "12.6", "cuda": "12.4", "cuda-12.10": "12.10"}
    places |= {"cuda-12.8": "12.8", "wheels": "13.0"}
    for nvcc in [machine.nvcc(*each) for each in places.items()]:
        assert machine.choice() == (nvcc, "90-real", "")
        os.remove(nvcc)


@pytest.mark.parametrize("version", ["11.8", "12.0"])
def test_an_old_nvcc_on_the_path_yields_to_the_wheels(machine, version):
    machine.gpus("9.0 9.0")
    machine.nvcc("path", version)
    wheels = machine.nvcc("wheels", "13.0")
    assert machine.choice() == (wheels, "90-real", "")


def test_a_broken_nvcc_hides_none_later_on_the_path(machine):
    machine.program("path/nvcc", "exit 127")
    later = machine.nvcc("other", "12.8")
    path = f"{machine.environment['PATH']}:{Path(later).parent}"
    assert machine.choice(PATH=path)[0] == later


def test_the_nvcc_that_serves_every_card_wins(machine):
    machine.gpus("9.0 7.0")
    machine.nvcc("path", "13.0")
    older = machine.nvcc("cuda-12.6", "12.6")
    assert machine.choice() == (older, "70-real;90-real", "")


def test_a_card_that_nothing_serves_is_left_out_with_a_warning(machine):
    machine.gpus("7.0 9.0")
    wheels = machine.nvcc("wheels", "13.0")
    nvcc, architectures, warning = machine.choice()
    assert (nvcc, architectures) == (wheels, "90-real")
    assert "cannot compile for the 7.0 card" in warning
    assert "Install a CUDA 12 toolkit" in warning


def test_a_machine_whose_only_card_is_too_old_is_refused(machine):
    machine.gpus("7.0")
    wheels = machine.nvcc("wheels", "13.0")
    refusal = machine.refusal()
    assert f"{wheels}: CUDA 13.0 cannot compile for the 7.0 card" in refusal
    assert "Install a CUDA 12 toolkit" in refusal


@pytest.mark.parametrize("cuda", ["12.2", "N/A"])
def test_a_driver_needs_only_the_major_version_for_sass(machine, cuda):
    machine.gpus("9.0", cuda, "535.104.05")
    machine.nvcc("path", "13.0")
    older = machine.nvcc("cuda-12.8", "12.8")
    assert machine.choice() == (older, "90-real", "")


def test_a_forward_compatibility_package_counts(machine):
    machine.gpus("9.0", "13.0", "535.104.05")
    wheels = machine.nvcc("wheels", "13.0")
    assert machine.choice() == (wheels, "90-real", "")


def test_a_refusal_gives_each_reason_once_and_the_cures(machine):
    machine.gpus("9.0", "12.4", "550.54.15")
    broken = machine.program("home/bin/nvcc", "exit 1")
    old, wheels = machine.nvcc("cuda-11.8", "11.8"), machine.nvcc("wheels", "13.0")
    (machine.root / "local/cuda").symlink_to("cuda-11.8")
    reasons, cures = machine.refusal().split("Cures:")
    assert reasons.splitlines()[1:] == [
        f"  {broken}: it does not run, or is not nvcc",
        f"  {old}: CUDA 11.8 is older than 12.4",
        f"  {wheels}: CUDA 13.0 needs driver 580 or later, and this one is for CUDA 12.4",
    ]
    for cure in ["CUDA 12 toolkit", "driver to 580", "TORCH_CUDA_ARCH_LIST", "DITFUSE_CPU_ONLY=1"]:
        assert cure in cures


def test_a_driver_too_old_to_name_its_cards_is_refused(machine):
    machine.gpus("'Field \"compute_cap\" is not a valid field to query.'", "11.4", "470.82.01")
    machine.nvcc("path", "12.4")
    assert "Update the driver" in machine.refusal()


def test_no_nvcc_at_all_is_refused_with_the_command(machine):
    assert "pip install 'cuda-toolkit[" in machine.refusal()


@pytest.mark.parametrize(
    ("version", "cards", "expected"),
    [
        ("12.6", "10.0", "90-virtual"),
        ("12.6", "9.0 12.0", "90"),
        ("12.8", "10.3 12.1", "100-real;120-real"),
        ("13.0", "13.0", "121-virtual"),
    ],
)
def test_a_card_newer_than_the_nvcc_gets_the_nearest_code(machine, version, cards, expected):
    machine.gpus(cards)
    nvcc = machine.nvcc("path", version)
    assert machine.choice() == (nvcc, expected, "")


def test_sass_beats_ptx(machine):
    machine.gpus("12.0")
    machine.nvcc("path", "12.6")
    wheels = machine.nvcc("wheels", "13.0")
    assert machine.choice() == (wheels, "120-real", "")


def test_ptx_needs_a_driver_as_new_as_the_nvcc(machine):
    machine.gpus("13.0", "12.8")
    machine.nvcc("path", "12.10")
    assert "PTX from CUDA 12.10, which a driver for CUDA 12.8 cannot" in machine.refusal()
    older = machine.nvcc("cuda", "12.8")
    assert machine.choice() == (older, "120-virtual", "")


def test_with_no_nvidia_smi_the_default_list_is_built(machine):
    nvcc = machine.nvcc("path", "13.0")
    assert machine.choice() == (nvcc, "80-real;90", "")


def test_a_failing_nvidia_smi_gets_the_default_list_and_a_warning(machine):
    machine.program("path/nvidia-smi", "echo 'NVML library version: 580.65'; exit 18")
    machine.nvcc("path", "13.0")
    _, architectures, warning = machine.choice()
    assert architectures == "80-real;90"
    assert "nvidia-smi listed no cards" in warning


def test_one_lost_card_does_not_hide_the_others(machine):
    machine.gpus("'[N/A]' 8.9", status=15)
    nvcc = machine.nvcc("path", "13.0")
    assert machine.choice() == (nvcc, "89-real", "")


def test_a_named_nvcc_is_used_or_refused_but_never_replaced(machine):
    machine.gpus("7.0 9.0", "12.8")
    machine.nvcc("path", "12.8")
    fit, unfit = machine.nvcc("with space", "12.4"), machine.nvcc("wheels", "13.0")
    assert machine.choice(CUDACXX=fit)[0] == fit
    assert machine.choice("--compiler", fit, CUDACXX=unfit)[0] == fit
    assert "Unset CUDACXX" in machine.refusal(CUDACXX=unfit)
    assert "Unset CMAKE_CUDA_COMPILER" in machine.refusal("--compiler", unfit)
    assert "/missing/nvcc: it does not run" in machine.refusal(CUDACXX="/missing/nvcc")


def test_cudacxx_may_be_a_name_with_arguments(machine):
    nvcc = machine.nvcc("path", "13.0")
    assert machine.choice(CUDACXX="nvcc -ccbin g++-12")[0] == f"{nvcc};-ccbin;g++-12"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"TORCH_CUDA_ARCH_LIST": "8.0 9.0+PTX 12.0"}, "80-real;90;120-real"),
        ({"TORCH_CUDA_ARCH_LIST": "9.0a;10.0f,9.0a"}, "90a-real;100f-real"),
        ({"TORCH_CUDA_ARCH_LIST": "8.0+PTX"}, "80"),
        ({"TORCH_CUDA_ARCH_LIST": ""}, "90-real"),
        ({"TORCH_CUDA_ARCH_LIST": "8.0", "CUDAARCHS": "86-real;90-virtual"}, "86-real;90-virtual"),
        ({"CUDAARCHS": "native"}, "90-real"),
        ({"CUDAARCHS": "all-major"}, "75-real;80-real;90-real;100-real;110-real;120"),
    ],
)
def test_a_list_is_honoured(machine, settings, expected):
    machine.gpus("9.0")
    nvcc = machine.nvcc("path", "13.0")
    assert machine.choice(**settings) == (nvcc, expected, "")


def test_a_list_takes_the_nvcc_that_compiles_all_of_it(machine):
    older, newer = machine.nvcc("path", "12.4"), machine.nvcc("wheels", "13.0")
    assert machine.choice(TORCH_CUDA_ARCH_LIST="9.0 12.0")[0] == newer
    refusal = machine.refusal(TORCH_CUDA_ARCH_LIST="7.0 12.0")
    assert f"{older}: CUDA 12.4 cannot compile for 12.0" in refusal
    assert f"{newer}: CUDA 13.0 cannot compile for 7.0" in refusal


def test_a_list_prefers_the_driver_s_cuda_but_builds_for_other_machines(machine):
    machine.gpus("8.0", "12.4")
    newer = machine.nvcc("path", "13.0")
    nvcc, architectures, warning = machine.choice(TORCH_CUDA_ARCH_LIST="8.0")
    assert (nvcc, architectures) == (newer, "80-real")
    assert "needs driver 580" in warning
    older = machine.nvcc("cuda", "12.4")
    assert machine.choice(TORCH_CUDA_ARCH_LIST="8.0") == (older, "80-real", "")
    assert "no code for the 8.0 card" in machine.choice(CUDAARCHS="90", CUDACXX=older)[2]


def test_a_malformed_list_is_named(machine):
    machine.nvcc("path", "13.0")
    assert "like 9.0 or 9.0+PTX, got Hopper" in machine.refusal(TORCH_CUDA_ARCH_LIST="8.0 Hopper")
    assert "90-virtual, got 9.0" in machine.refusal(CUDAARCHS="9.0")


# The stand-ins cannot compile, so this enable_language only remembers what CMake's does.
PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(choice NONE)
macro(enable_language)
  set(record "${CMAKE_PLATFORM_INFO_DIR}/CMakeCUDACompiler.cmake")
  if(NOT EXISTS "${record}")
    file(WRITE "${record}" "set(CMAKE_CUDA_COMPILER [[${CMAKE_CUDA_COMPILER}]])")
    if(DEFINED ENV{CUDAARCHS})
      set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}" CACHE STRING "")
    endif()
  endif()
  include("${record}")
endmacro()
include("${ROOT}/csrc/cmake/cuda.cmake")
message(STATUS "enabled ${CMAKE_CUDA_COMPILER} ${CMAKE_CUDA_ARCHITECTURES}.")
"""


@pytest.fixture
def configure(machine):
    """Runs CMake, always in the same build folder."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    cmake = shutil.which("cmake", path=path)
    if not cmake:
        pytest.skip("needs CMake, which the test extra installs")
    (machine.root / "CMakeLists.txt").write_text(PROJECT)
    command = [cmake, "-S", machine.root, "-B", machine.root / "build", f"-DROOT={ROOT}"]
    command += [f"-DPython_EXECUTABLE={sys.executable}"]
    command += [f"-DCMAKE_MAKE_PROGRAM={machine.program('make', 'exit 0')}"]
    return lambda *options, **settings: machine.run(*command, *options, **settings)


def test_a_reused_build_folder_follows_the_machine_and_the_settings(machine, configure):
    first, second = machine.nvcc("path", "12.8"), machine.nvcc("wheels", "13.0")
    assert f"enabled {first} 80-real;86." in configure(CUDACXX=first, CUDAARCHS="80-real;86").stdout
    machine.gpus("9.0")
    assert f"enabled {second} 90-real." in configure(CUDACXX=second).stdout
    done = configure(f"-DCMAKE_CUDA_COMPILER={first}", "-DCMAKE_CUDA_ARCHITECTURES=89;90")
    assert f"enabled {first} 89;90." in done.stdout


def test_cmake_shows_the_warning_and_stops_at_a_refusal(machine, configure):
    nvcc = machine.nvcc("path", "13.0")
    machine.gpus("7.0 9.0")
    done = configure(CUDACXX=nvcc)
    assert done.returncode == 0, done.stderr
    assert "cannot compile for the 7.0 card" in " ".join(done.stderr.split())
    machine.gpus("9.0", "12.4")
    done = configure(CUDACXX=nvcc)
    assert done.returncode != 0
    assert f"{nvcc}: CUDA 13.0 needs driver 580" in done.stderr


@pytest.mark.parametrize("key", ["requires", "dependencies"])
def test_pytorch_2_10_prereleases_are_kept_but_not_sought(key):
    line = re.search(rf"^{key} = (.*)", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    requirements = map(Requirement, json.loads(line[1]))
    (specifier,) = (each.specifier for each in requirements if each.name == "torch")
    kept = ["2.10.0a0+b558c986e8.nv25.11", "2.10.0", "2.13.0+cpu", "3.0.0"]
    replaced = ["2.8.0", "2.9.0a0+145a3a7bda.nv25.10", "2.9.0", "2.9.1+cu128"]
    # pip judges an installed version with pre-releases allowed, and an index's without.
    assert list(specifier.filter(kept + replaced, prereleases=True)) == kept
    assert list(specifier.filter(["2.10.0", "2.11.0rc1"])) == ["2.10.0"]
