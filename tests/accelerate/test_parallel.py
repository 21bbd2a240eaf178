"""diffusers' context parallelism, with two real ranks over gloo."""

import os

import diffusers
import torch
import torch.distributed as dist

import ditfuse
from support.small_models import assert_matches, build, infer, infer_fused


def rank_main(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # diffusers asks for an accelerator to give each rank; here both share the CPU.
    torch._C._get_accelerator = lambda: torch.device("cpu")
    torch.accelerator.device_count = lambda: 1
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for name in ("wan", "wan_per_token", "flux", "flux2", "qwen_image", "qwen_edit"):
        for accelerated_first in (False, True):
            model, inputs = build(name)
            expected, tokens = infer(model, inputs), []
            if accelerated_first:
                ditfuse.accelerate(model)
            model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2))
            model.proj_out.register_forward_pre_hook(
                lambda _, args, seen=tokens: seen.append(args[0].shape[1])
            )
            assert_matches(infer_fused(ditfuse.accelerate(model), inputs), expected)
            assert tokens == [12]  # of 24
    dist.destroy_process_group()


def test_two_ranks_give_the_single_rank_answer(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(rank_main, (tmp_path / "store",), nprocs=2)
