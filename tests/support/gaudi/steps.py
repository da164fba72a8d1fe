"""Small steps of all three kinds, and the checks of their results."""

import itertools
import random

import torch

from dsa_indexer import IndexerConfig, reference
from dsa_indexer.checks import FLOATS, FP8
from dsa_indexer.config import max_blocks
from dsa_indexer.intmath import ceil_div
from dsa_indexer.scripts.support import verify

KINDS = ("host", "device", "blocks")


def small_config(**overrides):
    fields = {
        "num_heads": 2,
        "head_dim": 16,
        "topk": 12,
        "block_size": 16,
        "max_model_len": 4096,
        "max_num_batched_tokens": 32,
        "max_num_seqs": 4,
        "max_scratch_mb": 8,
    }
    return IndexerConfig(**{**fields, **overrides})


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def shuffled_table(config):
    """Each request's own blocks, enough for the longest."""
    blocks = config.max_num_seqs * max_blocks(config)
    return torch.randperm(blocks, generator=torch.Generator().manual_seed(0)).int().view(config.max_num_seqs, -1)


def filled_cache(indexer, seed=0):
    """A cache for `shuffled_table`, in which every key is random."""
    cache = indexer.new_cache(indexer.config.max_num_seqs * max_blocks(indexer.config))
    keys = torch.randn(cache.keys.shape, generator=torch.Generator().manual_seed(seed))
    for tensor, values in zip(cache.tensors, verify.quantized_keys(indexer, keys), strict=False):
        tensor.copy_(values)
    return cache


def activations(config, tokens, q_dtype=torch.bfloat16, dtype=torch.bfloat16, seed=0):
    """k, q and weights."""
    generator = torch.Generator().manual_seed(seed)
    k = torch.randn(tokens, config.head_dim, generator=generator)
    q = torch.randn(tokens, config.num_heads, config.head_dim, generator=generator)
    return k.to(dtype), q.to(q_dtype), torch.randn(tokens, config.num_heads, generator=generator).to(dtype)


def strided(tensor):
    return tensor.new_empty((*tensor.shape, 2))[..., 0].copy_(tensor)


def varied_steps(config, count):
    """Query lengths, sequence lengths and dtypes: prefill, decode and mixed batches of all lengths."""
    rng = random.Random(0)
    for dtypes in itertools.islice(itertools.cycle(itertools.product((*FLOATS, FP8), FLOATS)), count):
        requests = rng.randint(1, config.max_num_seqs)
        most = rng.choice((1, 1 + config.num_speculative_tokens, config.max_num_batched_tokens // requests))
        query_lens = [rng.choice((most, most, rng.randint(0, most))) for _ in range(requests)]
        longest = config.max_model_len >> rng.choice((0, 0, 1, 2, 7))
        yield query_lens, [max(rng.randint(0, longest), tokens) for tokens in query_lens], dtypes


def device_lengths(query_lens, seq_lens):
    return ints([0, *itertools.accumulate(query_lens)]), ints(seq_lens)


def block_list(config, seq_lens, table, listed=None):
    """The arguments of `plan_from_blocks`, in vllm-gaudi's dtypes and with its padding."""
    size, rows = config.block_size, table.tolist()
    entries = [
        (rows[request][column], request, min(size, length - column * size))
        for request, length in enumerate(seq_lens)
        for column in range(ceil_div(length, size))
    ]
    entries += [(table.numel(), -1, 1)] * (1 if listed is None else listed - len(entries))
    blocks, groups, usage = zip(*entries, strict=True)
    slots = [
        rows[request][(length - 1) // size] * size + (length - 1) % size if length else -1
        for request, length in enumerate(seq_lens)
    ]
    usage_dtype = torch.bfloat16 if size <= 256 else torch.float32
    return torch.tensor(blocks), ints(groups), torch.tensor(usage, dtype=usage_dtype), torch.tensor(slots)[:, None]


def make_plan(indexer, kind, query_lens, seq_lens, table):
    """A plan within the tightest bounds. One from blocks has one token a request, whatever `query_lens` says."""
    if kind == "host":
        return indexer.plan(query_lens, seq_lens, table)
    if kind == "device":
        bounds = (max(bound, 1) for bound in (sum(query_lens), max(query_lens), max(seq_lens)))
        return indexer.plan_from_device(*device_lengths(query_lens, seq_lens), table, *bounds)
    return indexer.plan_from_blocks(*block_list(indexer.config, seq_lens, table))


def run_layer(indexer, plan, cache, k, q, weights):
    indexer.store(plan, k, cache)
    indices = indexer.select(plan, q, weights, cache)
    return indices, indexer.to_slots(plan, indices)


def check_layer(indexer, query_lens, seq_lens, table, cache, inputs, results):
    """Holds a layer's stored keys, indices and slots against the reference, using nothing of its plan."""
    config, (k, q, weights), (indices, slots) = indexer.config, inputs, results
    row = 0
    for request, (tokens, length) in enumerate(zip(query_lens, seq_lens, strict=True)):
        keys = verify.stored_keys(cache, table[request], length // config.compress_ratio)
        for seen in range(length - tokens + 1, length + 1):
            visible = max(seen, 0) // config.compress_ratio
            if visible and seen % config.compress_ratio == 0:
                values, scale = verify.quantized_keys(indexer, k[row])
                assert torch.equal(keys.values[visible - 1].float(), values.float())
                assert keys.scales[visible - 1] == scale
            verify.check_random_row(indexer, q[row], weights[row], keys.first(visible), indices[row])
            expected = table[request][indices[row] // config.page_keys] * config.page_keys
            assert torch.equal(
                slots[row], torch.where(indices[row] < 0, -1, expected + indices[row] % config.page_keys)
            )
            row += 1
    assert (indices[row:] == -1).all()
    assert (slots[row:] == -1).all()


def check_exact(indexer, plan, q, weights, cache, indices):
    scores = indexer.scores(plan, q, weights, cache)
    for row, visible in enumerate(plan.visible.tolist()):
        best = reference.top_positions(scores[row, :visible], indexer.config.topk).tolist()
        assert indices[row].tolist() == best + [-1] * (indexer.config.topk - len(best))
