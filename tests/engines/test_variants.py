"""Every compiled kernel is launched by some op's `variant_calls`, and is correct."""

from ditfuse import _C
from support.call import launches
from support.cases import GRADIENTS
from support.gradients import native_operands, verify_gradients
from support.oracle import verify
from support.variants import every_variant, prefetching_calls


def test_every_compiled_variant_runs_and_is_right(device):
    with launches() as ran:
        for call in every_variant(device):
            verify(call)
            if call.op in GRADIENTS:
                verify_gradients(call)
                verify_gradients(call, names=native_operands(call)[:1])
    assert set(ran) == {name for name in _C.launch_counts() if name.startswith(device)}


def test_prefetching_changes_no_result(cuda):
    for call in prefetching_calls(cuda):
        verify(call)
        if call.op != "qk_norm_rope" and not call.is_fp8:
            verify_gradients(call, names=native_operands(call)[:1])
