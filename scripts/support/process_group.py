"""Joins the other processes that torchrun started."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from dsa_indexer.dispatch import choose_device
from dsa_indexer.hpu import gaudi
from dsa_indexer.sharding.ranks import GroupRanks

COLLECTIVES = {"hpu": "hccl", "cuda": "nccl", "cpu": "gloo"}


@contextlib.contextmanager
def torchrun_ranks(device: str) -> Iterator[GroupRanks | None]:
    """Gives None outside torchrun. Enter it before anything else uses the device."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        yield None
        return
    gaudi.prepare_collectives()
    kind = choose_device(device)[0].type
    if kind == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    dist.init_process_group(COLLECTIVES[kind])
    try:
        yield GroupRanks(dist.group.WORLD)
    finally:
        dist.destroy_process_group()
