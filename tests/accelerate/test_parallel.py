"""diffusers' context parallelism and FSDP2, each with two real ranks."""

import diffusers
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ditfuse
from support.call import launches
from support.ranks import on_two_ranks
from support.small_models import (
    assert_matches,
    blocks_of,
    build,
    infer,
    infer_fused,
    kernel_counts,
    output,
)


def split_the_tokens():
    # diffusers asks for an accelerator to give each rank; here both share the CPU.
    torch._C._get_accelerator = lambda: torch.device("cpu")
    torch.accelerator.device_count = lambda: 1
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


def test_context_parallelism_gives_the_single_rank_answer(tmp_path):
    on_two_ranks(split_the_tokens, tmp_path)


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(2):
        optimizer.zero_grad()
        (sum(output(model, batch).square().mean() for batch in batches) / len(batches)).backward()
        optimizer.step()


def shard_the_weights():
    mesh = init_device_mesh("cpu", (2,))
    for name in ("wan", "flux"):
        stock, inputs = build(name)
        batches = [inputs | {"hidden_states": inputs["hidden_states"] * k} for k in (1, -0.5)]
        train(stock, batches)
        for accelerated_first in (False, True):
            model, _ = build(name)
            if accelerated_first:
                ditfuse.accelerate(model)
            for module in (*blocks_of(model), model):
                fully_shard(module, mesh=mesh)
            with launches() as ran:
                train(ditfuse.accelerate(model), [batches[dist.get_rank()]])
            assert {"residual_norm_backward", "qk_norm_rope_backward"} <= set(kernel_counts(ran))
            for trained, expected in zip(model.parameters(), stock.parameters(), strict=True):
                assert_matches(trained.full_tensor(), expected)


def test_fsdp2_trains_as_one_rank_with_both_batches_does(tmp_path):
    on_two_ranks(shard_the_weights, tmp_path)
