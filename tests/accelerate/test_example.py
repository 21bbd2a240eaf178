"""The fine-tuning example."""

import runpy
from pathlib import Path

import torch

from support.call import launches
from support.small_models import kernel_counts


def test_the_lora_s_loss_falls_and_follows_the_stock_model_s(capsys):
    with launches() as ran:
        runpy.run_path(
            str(Path(__file__).parents[2] / "examples/finetune_lora.py"), run_name="__main__"
        )
    lines = capsys.readouterr().out.splitlines()[1:]
    _, stock, accelerated = torch.tensor([list(map(float, line.split())) for line in lines]).T
    assert accelerated[-5:].mean() < 0.7 * accelerated[:5].mean()
    torch.testing.assert_close(accelerated, stock, rtol=2e-3, atol=0)
    counts = kernel_counts(ran)
    assert counts["qk_norm_rope_backward"] and not counts["reduce_partials"]  # the norms are frozen
