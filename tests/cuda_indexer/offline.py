"""Compiles the cuda back end for a named GPU on a machine without one. Kernels are built, never launched.

Run as a program, without TRITON_INTERPRET: `python offline.py CAPABILITY compile|serve FAMILY` prints what was built,
as JSON.
"""

import functools
import itertools
import json
import os
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.cuda import choice, target
from dsa_indexer.cuda.triton import jit
from dsa_indexer.warmup import warm_up

FAMILIES = {
    "plain": {},
    "forced": {"first_keys": 16, "recent_keys": 1024},
    "candidates": {"candidate_block_size": 8, "candidate_topk_blocks": 2048},
}


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def pretend(capability):
    os.environ[choice.VARIABLE] = "triton"
    triton.runtime.driver.set_active(AbsentGpu(capability))
    target.describe = lambda device, *_: target.for_capability(divmod(capability, 10), 132)
    triton.JITFunction.__getitem__ = lambda self, grid: functools.partial(self.run, grid=grid, warmup=True)
    jit.Kernel._launch = lambda self, variants, *others: self._launch_through_triton(*others)


def built():
    return [
        variant
        for kernel in jit._kernels
        for variants, *_ in kernel.device_caches.values()
        for variant in variants.values()
    ]


def run_step(indexer, cache, query_lens, seq_lens, dtype=torch.bfloat16, offset=0):
    config = indexer.config
    table = torch.zeros((len(seq_lens), -(-max(seq_lens) // config.block_size)), dtype=torch.int32)
    rows = sum(query_lens)

    def tensor(dtype, *shape):
        return torch.empty(offset + rows * torch.Size(shape).numel(), dtype=dtype)[offset:].view(rows, *shape)

    plan = indexer.plan(query_lens, seq_lens, table)
    indexer.store(plan, tensor(torch.bfloat16, config.head_dim), cache)
    q, weights = tensor(dtype, config.num_heads, config.head_dim), tensor(torch.float32, config.num_heads)
    indexer.to_slots(plan, indexer.select(plan, q, weights, cache, out=tensor(torch.int32, config.topk + offset)))
    if config.candidate_topk_blocks:
        blocks = tensor(torch.int32, config.candidate_topk_blocks + offset)
        indexer.select(plan, q, weights, cache, candidates_out=blocks)
        indexer.select(plan, q, weights, cache, candidates=blocks)


def compile_geometries(family):
    for fields in ({"block_size": 64}, {"num_heads": 128, "head_dim": 256, "block_size": 16, "cache_dtype": "bf16"}):
        indexer = Indexer(IndexerConfig(max_model_len=1 << 18, **fields, **family), "cpu", "cuda")
        run_step(indexer, indexer.new_cache(1), [1, 2], [1 << 18, 5000])
    return [{"name": each.name, "shared": each.metadata.shared, "fp8": "e4m3" in each.asm["ptx"]} for each in built()]


def serve_after_warmup(family):
    indexer = Indexer(IndexerConfig(num_heads=1, topk=4096, max_model_len=1 << 20, **family), "cpu", "cuda")
    cache = indexer.new_cache(1)
    warm_up(indexer, cache)
    warmed = jit.compilations()
    sizes = (1, 16, 17, 5965)
    for rows, context, offset in itertools.product(sizes, (0, *sizes, 40000, 1000000), (0, 1)):
        for dtype in (torch.bfloat16, torch.float8_e4m3fn):
            run_step(indexer, cache, [rows, 1], [context + rows, 16], dtype, offset)
    run_step(indexer, cache, [2], [0])  # rows that see no key
    for requests, dtype, offset in itertools.product((1, 16, 17), (torch.int32, torch.int64), (0, 1)):
        starts = torch.zeros(offset + requests + 1, dtype=dtype)[offset:]
        table = torch.zeros((requests, 17), dtype=torch.int32)[:, offset:]
        for slots in (None, starts[1:]):
            indexer.plan_from_device(starts, starts[1:], table, requests, 1, 16 * requests, slots)
    return {"announced": indexer.runtime.warmup([]).graphs, "warmed": warmed, "served": jit.compilations()}


if __name__ == "__main__":
    pretend(int(sys.argv[1]))
    task = {"compile": compile_geometries, "serve": serve_after_warmup}[sys.argv[2]]
    print(json.dumps(task(FAMILIES[sys.argv[3]])))
