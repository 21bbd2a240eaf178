from collections.abc import Sequence

version: str
cuda_version: str
cuda_architectures: str
cpu_instructions: str

class RowPlan:
    threads_per_row: int
    vectors_per_thread: int
    group_size: int
    elements_per_thread: int

class ElementwisePlan:
    segments: int
    threads_per_row: int
    rows_per_block: int

class Layout:
    def __init__(
        self, address: int, element_size: int, sizes: Sequence[int], strides: Sequence[int]
    ) -> None: ...

def may_overlap(a: Layout, b: Layout) -> bool: ...
def may_overlap_itself(layout: Layout) -> bool: ...
def plan_row(
    width: int, element_size: int, packable: bool = True, dense: bool = True
) -> RowPlan: ...
def plan_backward(width: int, element_size: int, packable: bool = True) -> RowPlan: ...
def plan_elementwise(width: int, elements_per_thread: int) -> ElementwisePlan: ...
def launch_counts() -> dict[str, int]: ...
def cuda_problem(device: int) -> str: ...
def permanent_problem(
    code: int, text: str, card: str, architecture: str, toolkit_major: int, /
) -> str: ...
def overlaps_launches(device: int) -> bool: ...
