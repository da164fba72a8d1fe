"""One rank under prefill and decode context parallelism, on vLLM's own split: python -m THIS RENDEZVOUS RANK RANKS"""

import functools
import os
import sys
from unittest import mock

import torch

from dsa_indexer import Indexer
from dsa_indexer.scripts.support import verify
from tests.integrations.vllm import split_prefill
from tests.integrations.vllm.recorded import SCENARIOS, TOPK, Layer
from tests.integrations.vllm.sharded_keys import locate

# (tokens, length, whether it is a prefill) for each request. A prefill of 2 or 3 tokens is too short to cut.
MIXED = [(1, 200, False), (1, 20, False), (13, 133, True), (2, 70, True)]
# The second rank's pieces end before the last block, or within top-k. The first request needs no other rank's keys.
PREFILLS = [(8, 8, True), (8, 258, True), (12, TOPK + 2, True), (3, 512, True)]
# The decode is within top-k, while the longest piece is beyond it on one rank alone.
SHORT_DECODE = [(1, 9, False), (12, TOPK + 2, True)]
UNEVEN_DRAFTS = [(2, 90, False), (1, 300, False), (7, 150, True)]
DECODES = [(1, 65, False), (1, 400, False)]


class Rank(split_prefill.Rank):
    def __init__(self, scenario, tensor_ranks, key_ranks, interleave):
        from vllm.distributed import get_dcp_group

        super().__init__(scenario, tensor_ranks, key_ranks, interleave)
        self.key_rank, self.place = get_dcp_group().rank_in_group, (key_ranks, interleave)
        self.shards = [Layer(self.adapter.indexer, seed) for seed in range(key_ranks)]  # it knows what others hold
        self.op.k_cache.kv_cache = self.shards[self.key_rank].pages

    def slots_of(self, requests, positions):
        holders, slots = locate(requests, positions, *self.place)
        return torch.where(holders == self.key_rank, slots, -1)

    def check_results(self, whole, owners, tokens, real_rows, q, k, weights):
        indexer, buffer = self.adapter.indexer, self.layer.buffer
        holders, slots = locate(owners, whole.positions, *self.place)
        for rank, shard in enumerate(self.shards):
            for stored, new in zip(shard.keys, verify.quantized_keys(indexer, k), strict=True):
                stored.flatten(0, 1)[slots[holders == rank]] = new[holders == rank]
        assert torch.equal(self.shards[self.key_rank].memory, self.shards[self.key_rank].expected_memory())
        keys = [torch.stack([shard.keys[part].flatten(0, 1) for shard in self.shards]) for part in range(2)]
        for row, token in enumerate(tokens[:real_rows]):
            place = locate(owners[token], torch.arange(int(whole.positions[token]) + 1), *self.place)
            seen = verify.Keys(*(part[place] for part in keys))
            verify.check_random_row(indexer, q[token], weights[token], seen, buffer[row])
        assert (buffer[real_rows : len(tokens)] == -1).all()
        assert (buffer[len(tokens) :] == 0).all()
        buffer.zero_()


def run(rendezvous, rank, ranks):
    from vllm import distributed

    from dsa_indexer.integrations.vllm import seams

    seams.Indexer = functools.partial(Indexer, backend="cuda")
    os.environ["DSA_INDEXER_MIN_SAVED_PAIRS"] = "1"
    distributed.init_distributed_environment(ranks, rank, f"file://{rendezvous}", rank, "gloo")
    # Without drafts the host plans, and with them the device. Keys go round the prefill ranks, then round all ranks.
    for name, key_ranks, interleave in (("mixed", 2, 1), ("mixed-uneven-drafts", ranks, 16)):
        seams._adapters.clear()
        own = Rank(SCENARIOS[name], ranks // split_prefill.RANKS, key_ranks, interleave)
        own.adapter._prepared = True  # warming is slow here, and test_cut_prefills.py covers it
        tensor_group = distributed.get_tp_group()
        tensor_group.all_gather = mock.Mock(side_effect=tensor_group.all_gather)
        rows = [own.step(MIXED), own.step(PREFILLS), own.step(SHORT_DECODE, "PIECEWISE", 16), own.draft(DECODES)]
        rows += [own.step(UNEVEN_DRAFTS)] if SCENARIOS[name].drafts else []
        rows += [own.step(DECODES, "FULL", split_prefill.GRAPH_TOKENS, own.capture())]
        print(f"rows checked: {rows}, rows divided: {tensor_group.all_gather.called}")
        distributed.destroy_model_parallel()


if __name__ == "__main__":
    run(sys.argv[1], *map(int, sys.argv[2:]))
