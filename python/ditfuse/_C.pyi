version: str
cuda_version: str
cuda_architectures: str
cpu_instructions: str

class RowPlan:
    lanes: int
    packs: int

class MapPlan:
    segments: int
    lanes: int

def plan_row(width: int, element_size: int, packable: bool = True) -> RowPlan: ...
def plan_map(width: int, elements_per_thread: int) -> MapPlan: ...
def launch_counts() -> dict[str, int]: ...
def cuda_problem(device: int) -> str: ...
