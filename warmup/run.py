"""Runs each of a back end's shapes once, on rows that are all padding."""

import itertools
import sys

import torch
from tqdm import tqdm

from dsa_indexer import Cache, Indexer
from dsa_indexer.backend import WarmupStep
from dsa_indexer.checks import FLOATS, FP8
from dsa_indexer.sharding.ranks import brief, in_agreement
from dsa_indexer.warmup.totals import ServerBuckets, totals_to_warm


def warm_up(indexer: Indexer, cache: Cache, buckets: ServerBuckets = None, *, progress: bool = True) -> None:
    """After this, no step within the config's limits compiles anything. No stored key changes.

    With a process group, every rank must call it.

    Args:
        cache: any one layer's; the others must be laid out alike and, on Gaudi, hold as many blocks.
        buckets: the server's own, whose totals it passes as `num_tokens`: token totals, (batch, query, blocks) tuples,
            a bucket file's path, or "installed" for those of the installed vllm_gaudi or vllm_hpu_extension.
        progress: print the number of graphs first and, on a terminal, a progress bar.
    """
    if not isinstance(indexer, Indexer):
        raise TypeError(f"indexer must be an Indexer, got {type(indexer).__name__}")
    with in_agreement(indexer.runtime.ranks, indexer.device, "warm_up()") as facts:
        totals = totals_to_warm(indexer.config, buckets)
        steps, graphs = indexer.runtime.warmup(totals)
        facts.update({"buckets": brief(totals), "the number of warmup steps": len(steps)})
    if progress and graphs:
        print(f"dsa-indexer: warming {graphs} graphs on {indexer.device}", file=sys.stderr, flush=True)
    for step in tqdm(steps, desc="Warming up", unit="step", leave=False, disable=None if progress else True):
        _run(indexer, cache, step)
    if indexer.runtime.traits.expand_lengths is not None:  # the steps' plans are made on the host
        zeros = torch.zeros(2, dtype=torch.int32, device=indexer.device)
        indexer.plan_from_device(zeros, zeros[:1], zeros[None], num_tokens=1, max_query_len=1, max_seq_len=1)
    indexer.runtime.platform.synchronize()


def _run(indexer: Indexer, cache: Cache, step: WarmupStep) -> None:
    config = indexer.config
    no_blocks = torch.zeros((0, 0), dtype=torch.int32)
    indexer.plan([], [], no_blocks, step.tokens, slot_mapping=[])  # given slots take other operators
    with torch.inference_mode():
        plan = step.prepare(indexer.plan([], [], no_blocks, step.tokens))

    def zeros(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.zeros((step.tokens, *shape), dtype=dtype, device=indexer.device)

    roles: list[dict[str, torch.Tensor]] = [{}]
    if config.candidate_topk_blocks is not None:
        groups = () if config.head_groups is None else (config.head_groups,)
        blocks = zeros(torch.int32, *groups, config.candidate_topk_blocks)
        roles += [{"candidates_out": blocks}, {"candidates": blocks}]
    dtypes = FLOATS if step.every_dtype else FLOATS[:1]
    for dtype in dtypes:
        indexer.store(plan, zeros(dtype, config.head_dim), cache)
    for q_dtype, weight_dtype in itertools.product((*dtypes, FP8) if step.every_dtype else dtypes, dtypes):
        shape = config.num_heads, config.head_dim
        q = zeros(q_dtype, *shape, 2)[..., 1] if step.strided else zeros(q_dtype, *shape)
        weights = zeros(weight_dtype, config.num_heads)
        for role in roles:
            indices = indexer.select(plan, q, weights, cache, **role)
            indexer.select(plan, q, weights, cache, scores_out=torch.empty_like(indices, dtype=torch.float32), **role)
    indexer.to_slots(plan, indices)
    if config.selects == "pools":
        for pools in (indices,) if config.head_groups is None else indices.unbind(1):
            indexer.expand_pools(plan, pools)
    if config.selects == "regions":
        indexer.format_regions(plan, indices)
        indexer.format_regions(plan, indices, history_only=True)
        for regions in (indices,) if config.head_groups is None else indices.unbind(1):
            indexer.list_pages(plan, regions)
        if plan.max_keys <= config.topk:
            indexer.list_pages(plan)
