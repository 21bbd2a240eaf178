"""A block that each released format pickled, and a program that it exported."""

import pydoc
import weakref
from pathlib import Path

import pytest
import torch

import ditfuse
from ditfuse.integrations.fusion import FUSIONS
from support.call import launches
from support.small_models import assert_matches, kernel_counts

RELEASED = Path(__file__).parents[1] / "released"
each_format = pytest.mark.parametrize(
    "folder", sorted(RELEASED.glob("format_*")), ids=lambda folder: folder.name
)


def assert_runs_fused(module, folder, device, residuals):
    example = torch.load(folder / "example.pt", map_location=device)
    with torch.no_grad(), launches() as ran:
        results = module(*example["inputs"])
    for result, expected in zip(results, example["stock_results"], strict=True):
        assert_matches(result, expected)
    once = dict.fromkeys(("norm", "activation", "qk_norm_rope"), 1)
    assert kernel_counts(ran) == once | {"gated_residual": residuals}


@each_format
def test_a_pickled_block_opens_fused(folder, device):
    block = torch.load(folder / "block.pt", map_location=device, weights_only=False)
    assert_runs_fused(block, folder, device, residuals=2)  # one for each stream
    assert len(ditfuse.explain(block).fused) == 5 and not ditfuse.explain(block).stock
    weight = weakref.ref(block.proj_out.weight)
    del block
    assert weight() is None


@each_format
def test_a_pickled_block_opens_stock_where_its_fusions_are_gone(folder, monkeypatch):
    for name in list(FUSIONS):
        monkeypatch.delitem(FUSIONS, name)
    block = torch.load(folder / "block.pt", weights_only=False)
    example = torch.load(folder / "example.pt")
    with launches() as ran:
        assert_matches(block(*example["inputs"])[1], example["stock_results"][1])
    assert not ran and not ditfuse.explain(ditfuse.restore(block)).fused


@each_format
def test_an_exported_program_opens_fused(folder):
    assert_runs_fused(torch.export.load(folder / "block.pt2").module(), folder, "cpu", residuals=1)


def test_the_names_that_pickles_hold_are_kept():
    assert sorted(FUSIONS) == (RELEASED / "fusions.txt").read_text().split()
    for name in (
        "fusion.reopen",
        "fusion.find",
        "slots.install",
        "slots.rebuild",
        "watch.flag",
        "graphs.forward.graphed_fusion",
    ):
        assert callable(pydoc.locate(f"ditfuse.integrations.{name}")), name
    assert callable(ditfuse.nn._accept_bare_convolution)
