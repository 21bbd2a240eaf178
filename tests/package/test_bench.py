"""The benchmark's tools, apart from any timing."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import ditfuse
from bench import compare, models, pipelines, sweep
from bench.__main__ import contenders, relative_error
from bench.ops import all_cases
from support.call import launches
from support.small_models import SMALL, kernel_counts, randomize


def report(device="H100", **times):
    results = {
        name: {"wrong": 0.5} if time is None else {"device_us": time}
        for name, time in times.items()
    }
    cases = [{"case": name, "results": {"ditfuse": result}} for name, result in results.items()]
    return {"device": device, "cases": cases}


@pytest.fixture
def compared(tmp_path):
    def run(*reports):
        paths = [tmp_path / "old.json", tmp_path / "new.json"]
        for path, contents in zip(paths, reports, strict=True):
            path.write_text(json.dumps(contents))
        return compare.main([str(path) for path in paths])

    return run


@pytest.mark.parametrize(
    ("old", "new", "status", "word"),
    [
        (100, 102, 0, "0 regressed"),
        (1.0, 1.08, 0, "0 regressed"),
        (100, 90, 0, "faster"),
        (100, 104, 1, "SLOWER"),
        (100, None, 1, "WRONG"),
        (None, 100, 0, "faster"),
    ],
)
def test_compare_flags_only_regressions(compared, capsys, old, new, status, word):
    assert compared(report(norm=old, gone=1), report(norm=new)) == status
    printed = capsys.readouterr().out
    assert word in printed and "1 in one result alone" in printed


@pytest.mark.parametrize(
    ("other", "reason"),
    [(report("H200", norm=1), "device differs"), (report(gelu=1), "no case in common")],
)
def test_compare_refuses_unlike_results(compared, capsys, other, reason):
    with pytest.raises(SystemExit):
        compared(report(norm=1), other)
    assert reason in capsys.readouterr().err


def test_the_sweep_runs_every_panel(tmp_path, compared):
    path = tmp_path / "sweep.json"
    with launches() as ran:
        sweep.main(["--rows", "32", "--widths", "65", "--device", "cpu", "--json", str(path)])
    programs = {name.removeprefix("cpu/").removesuffix("+tables") for name in ran}
    assert programs == {"rmsnorm", "norm", "residual_norm", "gated_residual"}
    written = json.loads(path.read_text())
    assert [cell["panel"] for cell in written["cells"]] == list(sweep.panels())
    assert compared(written, written) == 0


def test_every_eager_form_computes_its_case():
    for case in all_cases():
        inputs = case.inputs(2)
        expected = case.fused(ditfuse.reference, *inputs)
        for name, form in case.eager_forms.items():
            assert relative_error(form(*inputs), expected) <= case.peer_tolerance, (case.name, name)


def test_the_headline_norms_get_both_eager_forms_and_only_headlines_are_autotuned():
    cases = {case.name: case for case in all_cases()}

    def timed(name):
        return list(dict(contenders(cases[name], ["eager", "autotune"], torch.device("cpu"))))

    assert timed("norm 32760x1536 bf16") == ["ditfuse", "eager_fp32", "eager_bf16", "autotune"]
    assert timed("gate_add 32760x1536 bf16") == ["ditfuse", "eager"]


@pytest.mark.usefixtures("stock_fp8_product")
def test_the_fp8_task_measures_each_mode_against_bfloat16(device, fp8_card, monkeypatch):
    monkeypatch.setattr(models, "TIMED_SECONDS", 0)
    small = SMALL["flux"]
    spec = SimpleNamespace(
        build=lambda dtype: randomize(small.make(**small.config)).to(dtype),
        inputs=lambda model: small.make_inputs(model.config, 1),
    )
    with launches() as ran:
        modes = models.time_steps(spec, "fp8", ["eager", "ditfuse"], torch.device(device))
    assert list(modes) == ["bfloat16", "eager", "ditfuse"] and "fp8_norm" in kernel_counts(ran)
    assert modes["eager"]["difference"] > 0.01 and models.is_accurate(modes)
    modes["ditfuse"]["difference"] *= 2
    assert not models.is_accurate(modes)


def test_a_pipeline_s_runs_add_up_in_one_file(device, tmp_path, monkeypatch):
    monkeypatch.setattr(pipelines, "TIMED_SECONDS", 1e-9)
    narrow = {"flux": {"num_attention_heads": 1}, "vae_flux": {"block_out_channels": [32] * 4}}
    for name, changes in narrow.items():
        spec = models.MODELS[name]
        monkeypatch.setitem(models.MODELS, name, replace(spec, config=spec.config | changes))
    path = tmp_path / "pipelines.json"
    common = f"flux --size 32 --depth 1 --precisions bfloat16 --device {device} --json {path}"
    pipelines.main(f"{common} --modes eager --steps 1".split())
    with launches() as ran:
        pipelines.main(f"{common} --modes eager ditfuse --steps 2 3".split())
    assert {"norm", "group_norm"} <= set(kernel_counts(ran))
    once, twice, thrice = json.loads(path.read_text())["pipelines"].values()
    assert list(once) == ["eager, bfloat16"]
    assert "first_s" in twice["ditfuse, bfloat16"] and "first_s" not in thrice["ditfuse, bfloat16"]
    assert 0 < thrice["ditfuse, bfloat16"]["difference"] < models.TOLERANCE
