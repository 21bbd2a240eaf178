"""Runs a function on two CPU ranks that talk over gloo on loopback."""

import os
from unittest import mock

import torch
import torch.distributed as dist


def _rank_main(rank, function, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    function()
    dist.barrier()
    dist.destroy_process_group()


def on_two_ranks(function, folder):
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo"):
        torch.multiprocessing.spawn(_rank_main, (function, folder / "store"), nprocs=2)
