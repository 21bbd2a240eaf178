"""DTensor sharding rules, with two real ranks over gloo."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import ditfuse.distributed  # noqa: F401
from specs import channels
from support.call import Maker, launches, widened
from support.cases import (
    CASES,
    GRADIENTS,
)
from support.gradients import autograd, cotangents_for, native_operands
from support.ranks import on_two_ranks
from support.spec import TOKENS, B

BY_SAMPLE_ONLY = {"patch_rows", "patch_embed", *(op.name for op in channels.OPS)}


def shard_every_case():
    mesh = init_device_mesh("cpu", (2,))
    for name, case in CASES.items():
        for size in (B, TOKENS):  # 39 tokens make shards of 20 and 19
            if size == TOKENS and case(Maker("cpu"), size).op in BY_SAMPLE_ONLY:
                continue
            torch.manual_seed(0)
            # A shard of tokens may end inside a frame, so per-frame modulation must communicate.
            check(
                case(Maker("cpu", torch.float32), TOKENS),
                mesh,
                size,
                name == "norm-frames" and size == TOKENS,
            )


def check(call, mesh, size, communicates):
    def spread(tensor):
        placement = Shard(tensor.shape.index(size)) if size in tensor.shape else Replicate()
        return distribute_tensor(tensor.contiguous(), mesh, [placement])

    sharded, expected = call.map(spread), call.function()
    with CommDebugMode() as messages, launches() as ran:
        results = sharded.function()
    assert ran and all(isinstance(result, DTensor) for result in results), call
    assert communicates or messages.get_total_counts() == 0, call
    assert communicates or all(r.placements == sharded.first.placements for r in results), call
    gathered = [widened(result).full_tensor() for result in results]  # Gloo has no FP8.
    torch.testing.assert_close(gathered, list(map(widened, expected)), msg=str(call))
    if call.op not in GRADIENTS:
        return

    names, cotangents = native_operands(call), cotangents_for(call)
    incoming = [spread(cotangent) for cotangent in cotangents]
    with CommDebugMode() as messages, launches() as ran:
        gradients = autograd(sharded, names, incoming)
    assert any("backward" in variant for variant in ran), call
    assert communicates or messages.get_total_counts() == 0, call
    whole = {name: gradient.full_tensor() for name, gradient in gradients.items()}
    torch.testing.assert_close(whole, autograd(call, names, cotangents), rtol=1e-4, atol=1e-4)


def test_batch_and_token_shards_need_no_communication(tmp_path):
    on_two_ranks(shard_every_case, tmp_path)
