"""Chooses the nvcc and the architectures that suit this machine's cards and driver.

It prints the choice as JSON, or exits with the reason against each nvcc and the cure. It compiles
nothing and needs only the standard library, so it can also be run by hand.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

Version = tuple[int, int]

OLDEST_NVCC = (12, 4)
DEFAULT_ARCHITECTURES = "80-real;90"
# Each major version of CUDA runs on this driver branch and on every later one.
FIRST_DRIVER = {13: 580, 12: 525, 11: 450}
WHEELS = "pip install 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.*'"


class UnfitError(Exception):
    """Says why one nvcc, or the whole build, cannot do what was asked."""


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def output_of(*command: str) -> str:
    """Ignores the exit status, because nvidia-smi fails for one lost card and lists the rest."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout


@dataclass(frozen=True, order=True)
class Code:
    """The SASS or the PTX for one compute capability."""

    capability: Version
    suffix: str = ""
    ptx: bool = False

    @property
    def name(self) -> str:
        return f"{self.capability[0]}{self.capability[1]}{self.suffix}"

    def runs_on(self, card: Version) -> bool:
        if self.suffix == "a":
            return card == self.capability
        crosses_majors = self.ptx and not self.suffix
        return card >= self.capability and (crosses_majors or card[0] == self.capability[0])


@dataclass(frozen=True)
class Machine:
    """The cards' compute capabilities, and the newest CUDA that the driver supports, if known."""

    cards: list[Version]
    driver: Version | None


@dataclass(frozen=True)
class Nvcc:
    command: list[str]
    version: Version
    capabilities: list[Version]


@dataclass
class Plan:
    """What one nvcc would build, and what that would do for each card."""

    nvcc: Nvcc
    codes: set[Code]
    native: list[Version] = field(default_factory=list)
    through_ptx: list[Version] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def merit(self) -> tuple[int, list[Version], int, bool]:
        """More kinds of card count first, then newer cards, then SASS in place of PTX."""
        served = sorted(self.native + self.through_ptx, reverse=True)
        return len(served), served, len(self.native), not self.problems


def inspect_machine() -> Machine:
    def query(name: str) -> str:
        return output_of("nvidia-smi", f"--query-gpu={name}", "--format=csv,noheader")

    listed = re.findall(r"^(\d+)\.(\d)\s*$", query("compute_cap"), re.MULTILINE)
    cards = sorted({(int(major), int(minor)) for major, minor in listed})
    # The banner comes first, because the branch says nothing of a forward-compatibility package.
    if found := re.search(r"CUDA (?:UMD )?Version *: *(\d+)\.(\d+)", output_of("nvidia-smi")):
        return Machine(cards, (int(found[1]), int(found[2])))
    if found := re.search(r"^(\d+)\.\d", query("driver_version"), re.MULTILINE):
        branch = int(found[1])
        majors = [major for major, first in FIRST_DRIVER.items() if branch >= first]
        return Machine(cards, (max(majors, default=10), 0))
    return Machine(cards, None)


def inspect_nvcc(command: list[str]) -> Nvcc:
    found = re.search(r"release (\d+)\.(\d+)", output_of(*command, "--version"))
    if not found:
        raise UnfitError("it does not run, or is not nvcc")
    version = int(found[1]), int(found[2])
    if version < OLDEST_NVCC:
        raise UnfitError(f"CUDA {dotted(version)} is older than {dotted(OLDEST_NVCC)}")
    listed = re.findall(r"compute_(\d+)(\d)\b", output_of(*command, "--list-gpu-arch"))
    if not listed:
        raise UnfitError("it lists no architectures")
    return Nvcc(command, version, sorted({(int(major), int(minor)) for major, minor in listed}))


def installed_compilers(toolkits: Path) -> list[list[str]]:
    """Every nvcc in sight, in the order that breaks ties."""
    versioned = sorted(
        toolkits.glob("cuda-*"),
        key=lambda folder: [int(number) for number in re.findall(r"\d+", folder.name)],
        reverse=True,
    )
    home = os.environ.get("CUDA_HOME")
    folders = [
        *([Path(home, "bin")] if home else []),
        *(Path(entry) for entry in os.get_exec_path() if entry),
        *(toolkit / "bin" for toolkit in [toolkits / "cuda", *versioned]),
        *(Path(entry, "nvidia/cu13/bin") for entry in sys.path if entry),
    ]
    # Only the folder is resolved, because ccache's link must keep the name nvcc.
    paths = (folder.resolve() / "nvcc" for folder in folders if os.path.isfile(folder / "nvcc"))
    return [[str(path)] for path in dict.fromkeys(paths)]


def named_compiler(from_cmake: str) -> list[str]:
    """The command that the user chose, with any arguments, or an empty list."""
    command = from_cmake.split(";") if from_cmake else shlex.split(os.environ.get("CUDACXX", ""))
    # CMake takes a path with spaces in CUDACXX without quotes.
    if os.path.isfile(" ".join(command)):
        command = [" ".join(command)]
    if command and (program := shutil.which(command[0])):
        command[0] = os.path.abspath(program)
    return command


def named_architectures(from_cmake: str) -> str:
    """The list that the user chose, in CMake's notation, or an empty string."""
    if named := from_cmake or os.environ.get("CUDAARCHS"):
        return "" if named == "native" else named
    entries = []
    for entry in re.findall(r"[^\s,;]+", os.environ.get("TORCH_CUDA_ARCH_LIST", "")):
        found = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if not found:
            raise UnfitError(f"TORCH_CUDA_ARCH_LIST takes entries like 9.0 or 9.0+PTX, got {entry}")
        entries.append(found[1] + found[2] + ("" if found[3] else "-real"))
    return ";".join(entries)


def parse_architectures(text: str, nvcc: Nvcc) -> set[Code]:
    if text in ("all", "all-major"):
        majors = [each for each in nvcc.capabilities if each[1] == 0]
        chosen = nvcc.capabilities if text == "all" else [nvcc.capabilities[0], *majors]
        return {*map(Code, chosen), Code(majors[-1], ptx=True)}
    codes = set()
    for entry in filter(None, text.split(";")):
        found = re.fullmatch(r"(\d+)(\d)([af]?)(-real|-virtual)?", entry)
        if not found:
            raise UnfitError(f"it takes architectures like 90, 90-real or 90-virtual, got {entry}")
        kinds = {"-real": [False], "-virtual": [True]}.get(found[4], [False, True])
        codes |= {Code((int(found[1]), int(found[2])), found[3], ptx) for ptx in kinds}
    return codes


def format_architectures(codes: set[Code]) -> str:
    entries: dict[str, str] = {}
    for code in sorted(codes):
        entries[code.name] = "" if code.name in entries else "-virtual" if code.ptx else "-real"
    return ";".join(name + kind for name, kind in entries.items())


def driver_problem(nvcc: Nvcc, driver: Version | None) -> str:
    """SASS needs only a driver of the compiler's major version."""
    major = nvcc.version[0]
    if driver is None or driver[0] >= major:
        return ""
    needed = f"driver {FIRST_DRIVER[major]} or later" if major in FIRST_DRIVER else "a newer driver"
    return f"CUDA {dotted(nvcc.version)} needs {needed}, and this one is for CUDA {dotted(driver)}"


def make_plan(nvcc: Nvcc, machine: Machine, architectures: str) -> Plan:
    """Raises if there is nothing worth building. A list may be meant for another machine."""
    cuda = f"CUDA {dotted(nvcc.version)}"
    listed = architectures or ("" if machine.cards else DEFAULT_ARCHITECTURES)
    plan = Plan(nvcc, parse_architectures(listed, nvcc))
    if missing := sorted({code.capability for code in plan.codes} - set(nvcc.capabilities)):
        raise UnfitError(f"{cuda} cannot compile for {', '.join(map(dotted, missing))}")
    if problem := driver_problem(nvcc, machine.driver):
        if not architectures:
            raise UnfitError(problem)
        plan.problems.append(problem)
        return plan

    possible = {Code(each, ptx=ptx) for each in nvcc.capabilities for ptx in (False, True)}
    for card in machine.cards:
        usable = [code for code in (plan.codes if listed else possible) if code.runs_on(card)]
        best = max(usable, key=lambda code: (not code.ptx, code.capability), default=None)
        if best is None:
            lack = "the list has no code" if listed else f"{cuda} cannot compile"
            plan.problems.append(f"{lack} for the {dotted(card)} card")
        elif best.ptx and machine.driver and machine.driver < nvcc.version:
            plan.problems.append(
                f"the {dotted(card)} card would need PTX from {cuda}, which a driver for "
                f"CUDA {dotted(machine.driver)} cannot compile"
            )
        else:
            plan.codes.add(best)
            (plan.through_ptx if best.ptx else plan.native).append(card)
    if not plan.codes:
        raise UnfitError(", and ".join(plan.problems))
    return plan


def toolkit_wanted(machine: Machine, architectures: str) -> str:
    """The cure that concerns the compiler or the driver."""
    if architectures:
        return f"Change the list, or install a CUDA toolkit that compiles for {architectures}."
    if machine.driver and machine.driver[0] < OLDEST_NVCC[0]:
        return f"Update the driver to {FIRST_DRIVER[13]} or later."
    oldest = dotted(OLDEST_NVCC)
    if machine.cards and machine.cards[0] < (7, 5):
        return f"Install a CUDA 12 toolkit, {oldest} or later: CUDA 13 dropped cards before 7.5."
    if machine.driver and machine.driver[0] == 12:
        # CUDA 12.8 is the first to compile for Blackwell.
        oldest = "12.8" if machine.cards and machine.cards[-1] >= (10, 0) else oldest
        return (
            f"Install a CUDA 12 toolkit, {oldest} or later, "
            f"or update the driver to {FIRST_DRIVER[13]} or later."
        )
    return f"Install a CUDA toolkit that knows your cards, or NVIDIA's wheels: {WHEELS}"


def choose(compiler: str, architectures: str, toolkits: Path) -> dict[str, str]:
    named, architectures = named_compiler(compiler), named_architectures(architectures)
    machine = inspect_machine()
    plans, verdicts = [], []
    for command in [named] if named else installed_compilers(toolkits):
        try:
            plan = make_plan(inspect_nvcc(command), machine, architectures)
        except UnfitError as reason:
            verdict = str(reason)
        else:
            plans.append(plan)
            slower = [f"the {dotted(card)} card would run PTX" for card in plan.through_ptx]
            verdict = ", and ".join(plan.problems + slower) or "it fits"
        verdicts.append(f"  {shlex.join(command)}: {verdict}")

    cure = toolkit_wanted(machine, architectures)
    if not plans:
        cures = [cure]
        if named:
            setting = "CMAKE_CUDA_COMPILER" if compiler else "CUDACXX"
            cures.insert(0, f"Unset {setting}, so that the build looks for another nvcc.")
        else:
            cures.append("If a toolkit is installed elsewhere, set CUDA_HOME to its folder.")
        if verdicts and not architectures and (machine.cards or machine.driver):
            cures.append("To build for another machine, set TORCH_CUDA_ARCH_LIST.")
        cures.append("To build without the CUDA kernels, set DITFUSE_CPU_ONLY=1.")
        heading = "ditfuse found no nvcc" + (" that fits:" if verdicts else ".")
        raise UnfitError("\n".join([heading, *verdicts, "Cures:", *(f"  {c}" for c in cures)]))

    best = max(plans, key=lambda plan: plan.merit)
    warning = ""
    if best.problems:
        warning = (
            "This build will leave cards of this machine to plain PyTorch: "
            f"{', and '.join(best.problems)}. "
            + ("Unset the list of architectures to build for them." if architectures else cure)
        )
    elif not architectures and not machine.cards and shutil.which("nvidia-smi"):
        warning = (
            "nvidia-smi listed no cards, so ditfuse builds for its default architectures. "
            "Set TORCH_CUDA_ARCH_LIST to choose others."
        )
    return {
        "compiler": ";".join(best.nvcc.command),
        "version": dotted(best.nvcc.version),
        "architectures": format_architectures(best.codes),
        "candidates": "\n".join(verdicts),
        "warning": warning,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", default="", help="the user's CMAKE_CUDA_COMPILER")
    parser.add_argument("--architectures", default="", help="the user's CMAKE_CUDA_ARCHITECTURES")
    parser.add_argument(
        "--toolkits", type=Path, default="/usr/local", help="the folder that holds cuda and cuda-*"
    )
    try:
        print(json.dumps(choose(**vars(parser.parse_args())), indent=2))
    except UnfitError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
