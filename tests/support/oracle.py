"""Compares an op's results with its float64 oracle."""

import math

import torch

from support.call import assert_same_bits, launches, widened
from support.cases import OPS
from support.spec import MULTIPLE


def exact(call):
    return OPS[call.op].oracle(**call.arguments)


def excess(got, expected):
    """Each element's error beyond half an ulp, in units of 2^-23 times its terms."""
    value, terms, dtype = expected
    info, got = torch.finfo(dtype), widened(got)
    size = torch.maximum(value.abs(), got.double().abs()).clamp(info.tiny, info.max)
    half_ulp = torch.exp2(size.log2().floor()) * info.eps / 2
    # The smallest normal float32 covers results that the kernels flush to zero.
    error = (got.double() - value).abs() - half_ulp - 2.0**-126
    same = (got == widened(value.to(dtype))) | (got.isnan() & value.isnan())
    return torch.where(same | (error <= 0), 0.0, error / (terms * 2.0**-23)).nan_to_num(math.inf)


def assert_exact(results, expected, label=""):
    for got, want in zip(results, expected, strict=True):
        assert (got.shape, got.dtype) == (want.value.shape, want.dtype), label
        worst = float(excess(got.detach(), want).max()) if got.numel() else 0.0
        assert worst <= MULTIPLE, f"{worst:.3g} x 2^-23 of the terms beyond half an ulp: {label}"


def assert_float64(results, expected):
    """For a call with float64 operands, whose results are float64 unless the op is an FP8 one."""
    for got, want in zip(results, expected, strict=True):
        if want.dtype == torch.float64:
            torch.testing.assert_close(got, want.value, equal_nan=True)
        else:
            assert_exact([got], [want])


def verify(call, run=None):
    """Makes the call, checks that a native kernel ran, and compares the results with float64."""
    with torch.no_grad():
        expected = exact(call)
        same_bits_as = OPS[call.op].same_bits_as
        eager = same_bits_as(**call.arguments) if same_bits_as else None
    with launches() as ran:
        results = call.function() if run is None else run()
    only_a_product = call.op == "patch_embed" and call.first.dim() == 2
    # An FP8 row of no columns has a scale, which takes no kernel.
    computed = results[:1] if call.is_fp8 else results
    if any(result.numel() for result in computed) and not only_a_product:
        assert ran, f"no native kernel ran: {call}"
    assert all(name.startswith(call.first.device.type) for name in ran), ran
    assert_exact(results, expected, call)
    if eager is not None:
        assert_same_bits(results, eager)
    return results
