"""The quantising of an FP8 product's input moves into its producer, and changes no bit."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from ditfuse import fp8
from ditfuse.integrations.rewriter import rewrite
from support.call import assert_same_bits, launches
from support.rewriting import rewritten
from support.small_models import kernel_counts

B, S, D = 2, 11, 48


def project(x, **options):
    """A product that returns its dequantised input, so that any change to that input shows."""
    weight = torch.eye(x.shape[-1], device=x.device)
    ones = torch.ones_like(weight[:, :1])
    return fp8.linear(fp8.quantize(x, **options), weight.to(torch.float8_e4m3fn), ones)


def modulated(x, m):
    return F.layer_norm(x, x.shape[-1:]) * (1 + m) + m


def norm_for_three(x, y, m):
    normed = modulated(x, m).contiguous()
    return project(normed), project(normed), project(normed)


def norm_of_a_sum(x, y, m):
    total = x + m * y
    return project(modulated(total, m)), total


def norm_that_is_returned_too(x, y, m):
    normed = modulated(x, m)
    return project(normed), normed


def norm_for_two_bounds(x, y, m):
    normed = modulated(x, m)
    return project(normed), project(normed, min_scale=0.5)


def norm_that_is_written_between_two_products(x, y, m):
    normed = modulated(x, m)
    first = project(normed)
    normed[:, :2].mul_(3)
    return first, project(normed)


def input_that_is_written_between_two_products(x, y, m):
    first = project(x)
    x.add_(1)
    return first, project(x)


def join_whose_part_is_written_later(x, y, m):
    joined = torch.cat([x, F.gelu(y)], -1)
    x.zero_()
    return project(joined)


BLOCKS = [
    (norm_for_three, {"fp8_norm": 1}),
    (norm_of_a_sum, {"fp8_residual_norm": 1}),
    (lambda x, y, m: project(F.rms_norm(x, [D], m[0, 0])), {"fp8_rmsnorm": 1}),
    (lambda x, y, m: project(F.silu(x) * y), {"fp8_gated_activation": 1}),
    (lambda x, y, m: project(F.gelu(x, approximate="tanh")), {"fp8_quantize": 1}),
    (lambda x, y, m: project(torch.cat([x, F.gelu(y)], -1)), {"fp8_quantize": 1}),
    (lambda x, y, m: project(torch.cat([x, F.silu(x) * y], -1)), {"fp8_gated_activation": 1}),
    (lambda x, y, m: project(torch.cat([x, y.float()], -1)), {"fp8_quantize": 1}),
    (lambda x, y, m: project(torch.cat([x, y], 1)), {"fp8_quantize": 1}),
    (norm_that_is_returned_too, {"norm": 1, "fp8_quantize": 1}),
    (norm_for_two_bounds, {"norm": 1, "fp8_quantize": 2}),
    (norm_that_is_written_between_two_products, {"norm": 1, "fp8_quantize": 2}),
    (input_that_is_written_between_two_products, {"fp8_quantize": 2}),
    (join_whose_part_is_written_later, None),
]


@pytest.mark.parametrize(("block", "kernels"), BLOCKS)
@torch.no_grad()
def test_the_producer_quantises_where_nothing_else_reads_it(make, block, kernels):
    inputs = make(B, S, D), make(B, S, D), make(B, 1, D)
    with launches() as ran:
        got = rewritten(block)(*map(torch.clone, inputs))
    assert kernels is None or kernel_counts(ran) == kernels
    with mock.patch.object(rewrite, "quantize_in_producers", lambda graph: None):
        assert_same_bits(got, rewritten(block)(*map(torch.clone, inputs)))
    # The stock code rounds to bfloat16 more often, which moves some values by one step of FP8.
    torch.testing.assert_close(got, block(*map(torch.clone, inputs)), rtol=0.15, atol=0.05)
