"""Runs several ranks through steps, and holds each against one card."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.sharding.ranks import LayerRanks

SHARDS = ("rows", "keys", "prefill", "prefill+keys")
# Chunked prefills, a short one, decodes, a request without tokens, one of padding, one token alone, and nothing.
STEPS = [
    ([3, 0, 1], [3, 0, 1]),
    ([45, 17, 2], [48, 17, 3]),
    ([1, 38, 9], [49, 55, 12]),
    ([2, 1, 2], [51, 56, 0]),
    ([0, 1, 0], [51, 57, 12]),
    ([0, 0, 0], [51, 57, 12]),
]


def small_config(**fields):
    sizes = {"block_size": 8, "max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 3}
    return IndexerConfig(**{"num_heads": 2, "head_dim": 16, "topk": 6, "num_speculative_tokens": 1, **sizes, **fields})


def sharded(config, where, group, shard, **options):
    if shard == "rows":
        options.setdefault("min_saved_pairs", 0)
    return Indexer(config, **where, group=group, shard=shard, **options)


class ThreadRank(LayerRanks):
    """Only one thread runs at a time, since Triton's interpreter is not thread-safe."""

    def __init__(self, rank, size, board, barrier, turn):
        self.rank, self.size = rank, size
        self._board, self._barrier, self._turn = board, barrier, turn

    def gather(self, tensor):
        self._board[self.rank] = tensor
        self._wait()
        assert {(each.shape, each.dtype) for each in self._board} == {(tensor.shape, tensor.dtype)}
        gathered = torch.cat(self._board)
        self._wait()
        return gathered

    def add_up(self, tensor):
        tensor.copy_(self.gather(tensor[None]).sum(0))

    def exchange(self, tensor):
        return self.gather(tensor[None])[:, self.rank].contiguous()

    def _wait(self):
        self._turn.release()
        try:
            self._barrier.wait(120)
        finally:
            self._turn.acquire()


def on_threads(size, function):
    """Each rank's result of `function(group)`."""
    board, barrier, turn = [None] * size, threading.Barrier(size), threading.Lock()

    def run(rank):
        with turn:
            try:
                return function(ThreadRank(rank, size, board, barrier, turn))
            except BaseException:
                barrier.abort()
                raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
    return [future.result() for future in futures]


def activations(config, tokens, seed, exact):
    """With `exact`, small integers: no kernel rounds them, and many scores tie."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (tokens, config.head_dim), (tokens, config.num_heads, config.head_dim), (tokens, config.num_heads)
    if not exact:
        return [torch.randn(shape, generator=generator) for shape in shapes]
    return [torch.randint(-1, 2, shape, generator=generator).float() for shape in shapes]


def serve(indexer, steps=STEPS, kind="host", exact=True, spoil=None, cache=None, spare=0):
    """For each step, the rows of the step that this rank holds, with their indices, scores and slots."""
    config, device = indexer.config, indexer.device
    blocks = config.max_num_seqs * -(-config.max_model_len // config.block_size)
    table = torch.randperm(blocks, generator=torch.Generator().manual_seed(0)).int().view(config.max_num_seqs, -1)
    cache = cache(indexer, blocks) if cache else indexer.new_cache(blocks)
    results = []
    for seed, (query_lens, seq_lens) in enumerate(steps):
        tokens = sum(query_lens)
        if kind == "host":
            plan = indexer.plan(query_lens, seq_lens, table, tokens + spare if spare else None)
        else:
            lengths = (torch.tensor(each, device=device) for each in ([0, *itertools.accumulate(query_lens)], seq_lens))
            bounds = max(tokens + spare, 1), max(*query_lens, 1), max(*seq_lens, 1)
            plan = indexer.plan_from_device(*lengths, table.to(device), *bounds)
        held = torch.arange(plan.padded_tokens) if plan.token_indices is None else plan.token_indices.cpu().long()
        held = torch.where(held < tokens, held, -1)
        if seed % 2:  # every other step goes unpadded
            held = held[: plan.min_tokens]
        inputs = activations(config, tokens + 1, seed, exact)
        if spoil:
            spoil(*inputs)
        k, q, weights = (tensor[held].to(device) for tensor in inputs)
        indexer.store(plan, k, cache)
        indices = indexer.select(plan, q, weights, cache)
        assert (indices.cpu()[held < 0] == -1).all()
        outputs = [indices, indexer.scores(plan, q, weights, cache), indexer.to_slots(plan, indices)]
        results.append((held[held >= 0], *(tensor.cpu()[held >= 0] for tensor in outputs)))
    return results


def assert_equal_one_card(by_rank, expected, shard):
    for step, (tokens, indices, scores, slots) in enumerate(expected):
        for own in by_rank:
            held, own_indices, own_scores, own_slots = own[step]
            torch.testing.assert_close(own_indices, indices[held], rtol=0, atol=0)
            torch.testing.assert_close(own_scores, scores[held], rtol=0, atol=0, equal_nan=True)
            assert "keys" in shard or torch.equal(own_slots, slots[held])
        assert {token for own in by_rank for token in own[step][0].tolist()} == set(tokens.tolist())
        if shard == "keys":  # each selected key is in exactly one rank's cache
            assert torch.equal(sum((own[step][3] >= 0).int() for own in by_rank), (indices >= 0).int())
