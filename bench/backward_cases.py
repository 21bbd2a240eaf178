"""The backward of cases that are timed forward elsewhere."""

import dataclasses
import re
from collections.abc import Iterator

from bench import norm_cases, other_cases, peers, rope_cases
from bench.case import Case, Peer, Training

_SIZES = "(32760x1536|115200x3072|75600x5120|4608x3072)"

# A pattern for the forward case's name, and which of its inputs are activations.
_ACTIVATIONS = {
    r"rmsnorm (32760x1536|8192x4096|786432x128)": (0,),
    rf"norm ({_SIZES} bf16|32760x1536 fp32|.* table|8192.* index)": (0,),
    rf"residual_norm ({_SIZES} bf16|.* table)": (0, 1),
    rf"gate_add {_SIZES} bf16": (1,),
    r"qk_norm_rope (.* FLUX|32760.* Wan|75600.* Wan|.* d=80 tower)": (0, 1),
    r"gelu 32760x8960 .*": (0,),
    r"silu_mul (4608x18432 halves|4096x3420)": (0, 1),
}
_LIGER: dict[tuple[str, str], Peer] = {
    ("rmsnorm", ""): peers.liger_rmsnorm,
    ("norm", "bf16"): peers.liger_modulate,
}


def _trainings(case: Case, activations: tuple[int, ...]) -> Iterator[Training]:
    # The gated residual needs the update only for its gate's gradient, and never the residual.
    is_add, is_rope = case.op == "gate_add", case.op == "qk_norm_rope"
    unread: tuple[int, ...] = (0,) if is_add else (0, 1) if "tower" in case.form else ()
    if case.op not in ("gelu", "silu_mul") and "tower" not in case.form:
        yield Training("backward", tuple(range(activations[0], 4 if is_rope else 9)), unread)
    if case.rows in (32760, 4608) or case.op == "silu_mul" or "tower" in case.form:
        yield Training("backward, frozen", activations, (0, 1) if is_add else unread)
    if case.name == "norm 32760x1536 bf16":
        yield Training("forward and backward", (0, 1, 2), with_forward=True)


def cases() -> Iterator[Case]:
    for case in (*norm_cases.cases(), *rope_cases.cases(), *other_cases.cases()):
        for pattern, activations in _ACTIVATIONS.items():
            if not re.fullmatch(pattern, case.name):
                continue
            liger = _LIGER.get((case.op, case.form))
            others = {"liger": liger} if liger else {}
            for training in _trainings(case, activations):
                yield dataclasses.replace(case, training=training, peers=others)
