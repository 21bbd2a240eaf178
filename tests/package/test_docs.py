"""The docs' Python examples run, their signatures are the real ones, and their links work."""

import inspect
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import ditfuse
from ditfuse.integrations.fusion import FUSIONS
from ditfuse.integrations.sources import SOURCES
from support.call import launches
from support.signatures import parse_signature

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shown_outputs(page):
    """The text blocks that directly follow a Python block, which show what that block prints."""
    pattern = r"^```python\n(?:(?!```).*\n)*```\n\n```text\n((?:(?!```).*\n)*)```"
    return re.findall(pattern, page.read_text(), re.MULTILINE)


def name_of(page):
    return page.name


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_the_examples_run(page, capsys):
    """A page's examples run in order, as one script. `pipe` stands for the reader's pipeline."""
    script, scope = "\n".join(blocks(page, "python")), {"__name__": page.stem}
    if re.search(r"\(pipe[,)]", script):
        pytest.importorskip("diffusers")
        from support import small_models

        scope["pipe"] = small_models.pipeline()
    # The example of a new family must not stay registered.
    with launches() as ran, mock.patch.dict(FUSIONS), mock.patch.dict(SOURCES):
        exec(script, scope)
    printed, outputs = capsys.readouterr().out, shown_outputs(page)
    assert outputs or not printed, "the page does not show what its examples print"
    for output in outputs:
        assert output in printed
    if "pipe" in scope:
        # Whatever the examples did to the model, it must now be fused and give the stock result.
        stock, inputs = small_models.build("wan")
        fused = small_models.infer_fused(scope["pipe"].transformer, inputs)
        small_models.assert_matches(fused, small_models.infer(stock, inputs))
    else:
        assert ran, "the examples launched no kernel"


def test_the_readme_s_fp8_lines_run(device, fp8_card):
    """They stand in a `py` block, which is not run with the rest because torchao asks for a GPU."""
    from support import small_models

    model, inputs = small_models.build("flux", device, torch.bfloat16)
    (script,) = blocks(ROOT / "README.md", "py")
    pipe = torch.nn.ModuleDict({"transformer": model})
    exec(script, {"ditfuse": ditfuse, "pipe": pipe})
    assert small_models.infer_fused(model, inputs, ["fp8_norm"]).isfinite().all()


@pytest.mark.parametrize(("module", "page"), [(ditfuse, "ops.md"), (ditfuse.fp8, "fp8.md")])
def test_the_reference_shows_every_op_as_it_is(module, page):
    listed = re.findall(
        r"^(\w+)(\(.*?\))$", "".join(blocks(ROOT / "docs" / page, "text")), re.DOTALL | re.MULTILINE
    )
    for name, text in listed:
        real = inspect.signature(getattr(module, name)).parameters.values()
        shown = parse_signature(text).parameters.values()
        assert [p.replace(annotation=p.empty) for p in real] == list(shown), name
    others = {"Comparison", "accelerate", "compare", "explain", "restore"}
    others |= {"Quantized", "fp8", "nn", "reference"}
    assert {name for name, _ in listed} == set(module.__all__) - others


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
