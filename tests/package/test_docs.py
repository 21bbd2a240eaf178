"""The docs' Python examples run, their signatures are the real ones, and their links work."""

import inspect
import re
from pathlib import Path
from unittest import mock

import pytest

import ditfuse
from ditfuse.integrations.fusion import FUSIONS
from ditfuse.integrations.sources import SOURCES
from support.call import launches
from support.signatures import parse_signature

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def name_of(page):
    return page.name


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_the_examples_run(page, capsys):
    """A page's examples run in order, as one script. `pipe` stands for the reader's pipeline."""
    script, scope = "\n".join(blocks(page, "python")), {"__name__": page.stem}
    if "(pipe)" in script:
        pytest.importorskip("diffusers")
        from support.small_models import pipeline

        scope["pipe"] = pipeline()
    # The example of a new family must not stay registered.
    with launches() as ran, mock.patch.dict(FUSIONS), mock.patch.dict(SOURCES):
        exec(script, scope)
    printed = capsys.readouterr().out
    assert all(text in printed for text in blocks(page, "text") if text.startswith("Fused:"))
    if "pipe" in scope:
        assert ditfuse.explain(scope["pipe"]).fused
    assert ran or page.name == "accelerate.md"  # which calls no model


def test_the_reference_shows_every_op_as_it_is():
    listed = re.findall(
        r"^(\w+)(\(.*?\))$", "".join(blocks(ROOT / "docs/ops.md", "text")), re.DOTALL | re.MULTILINE
    )
    for name, text in listed:
        real = inspect.signature(getattr(ditfuse, name)).parameters.values()
        shown = parse_signature(text).parameters.values()
        assert [p.replace(annotation=p.empty) for p in real] == list(shown), name
    others = {"accelerate", "explain", "restore", "nn", "reference"}
    assert {name for name, _ in listed} == set(ditfuse.__all__) - others


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
