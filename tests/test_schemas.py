"""Saved programs name these schemas, so one may change only by gaining defaulted last arguments."""

from pathlib import Path

import torch

from support.call import overload, public_ops

RELEASED = Path(__file__).with_name("released_schemas.txt").read_text().splitlines()


def test_released_schemas_still_hold():
    for line in RELEASED:
        released = torch._C.parse_schema(line)
        current = overload(released.name.removeprefix("ditfuse::"))._schema
        assert current.is_backward_compatible_with(released), f"{current} breaks {released}"


def test_every_public_op_is_recorded():
    assert (
        sorted(line.partition("(")[0].removeprefix("ditfuse::") for line in RELEASED)
        == public_ops()
    )
