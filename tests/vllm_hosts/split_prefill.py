"""One of two ranks under prefill context parallelism, on vLLM's own split: python -m THIS RENDEZVOUS RANK"""

import dataclasses
import functools
import sys

import numpy as np
import torch

from dsa_indexer import Indexer
from vllm_hosts import real_vllm
from vllm_hosts.recorded import BLOCK_TABLE, MAX_TOKENS, PAGE_KEYS, REQUESTS, SCENARIOS, SIZE, TOPK, Layer

RANKS, GRAPH_TOKENS = 2, 2
CPU = torch.device("cpu")
# (tokens, length, whether it is a prefill) for each request
MIXED = [(1, 200, False), (1, 64, False), (13, 69, True), (2, 40, True)]
PREFILLS = [(6, 35, True), (5, 256, True), (4, 130, True), (6, 6, True)]  # more pieces than max_num_seqs
PIECEWISE = [(1, 90, False), (19, 140, True)]
ONE_DECODE = [(1, 77, False)]  # the second rank has no token
DECODES = [(1, 65, False), (1, 256, False), (1, 33, False)]


class Rank:
    def __init__(self, rank, scenario):
        from vllm import distributed
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
        from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
        from vllm.v1.worker.gpu.pcp_manager import PCPManager

        self.rank, self.config = rank, real_vllm.config_of(scenario)
        self.config.parallel_config.prefill_context_parallel_size = RANKS
        with set_current_vllm_config(self.config):
            distributed.ensure_model_parallel_initialized(1, 1, RANKS)
            cache = DeepseekV32IndexerCache(SIZE + 4, torch.uint8, "layer", self.config.cache_config)
            self.op = SparseAttnIndexer(cache, SIZE, "ue8m0", TOPK, SIZE, 256, 256, None)
        self.adapter, self.builder = cache.dsa_adapter, real_vllm.builder_of(scenario, self.config)
        self.layer = Layer(self.adapter.indexer, 0)  # the ranks' caches and inputs are the same
        cache.kv_cache, self.op.topk_indices_buffer = self.layer.pages, self.layer.buffer
        self.manager = PCPManager(RANKS, rank, CPU, self.op.pcp_shard_decode_requests, REQUESTS, MAX_TOKENS)
        # In place of the two buffers that come with vLLM's block tables.
        self.manager._gathered_kv_slot_mappings = torch.empty((1, RANKS * MAX_TOKENS), dtype=torch.int64)
        self.table = BLOCK_TABLE.new_zeros((2 * REQUESTS, BLOCK_TABLE.shape[1]))

    def step(self, requests, mode="NONE", padded=0, captured=None):
        """Checks the cache against the whole step, and returns how many rows were this rank's."""
        from vllm.config import CUDAGraphMode
        from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

        whole, owners, slots = whole_batch(requests)
        shape = BatchExecutionDescriptor(CUDAGraphMode[mode], padded, padded)
        own = self.manager.partition_batch(whole, shape)
        self.table[: own.num_reqs] = BLOCK_TABLE[own.idx_mapping_np]
        gathered_slots = self.manager._convert_to_gathered_slot_mappings(slots[None])[0]
        tokens = own.input_ids.long()
        return self.check(captured or self.build(own, gathered_slots), whole, owners, slots, tokens, own.num_tokens)

    def draft(self, requests):
        """Every rank drafts for every request, with slots that are not gathered."""
        whole, owners, slots = whole_batch(requests)
        self.table[: len(requests)] = BLOCK_TABLE[: len(requests)]
        return self.check(self.build(whole, slots), whole, owners, slots, whole.input_ids.long(), len(slots))

    def capture(self):
        """On a CPU, a replay is a call that believes it is captured, on the metadata of its dummy batch."""
        self.adapter._capturing = lambda: True
        dummy = self.manager.prepare_inputs_for_capture_or_profile(dummy_batch(GRAPH_TOKENS, GRAPH_TOKENS))
        return self.build(dummy, self.manager.get_dummy_slot_mappings(GRAPH_TOKENS)[0])

    def build(self, batch, slots):
        count = batch.num_reqs
        common = real_vllm.CommonAttentionMetadata(
            query_start_loc=batch.query_start_loc[: count + 1],
            query_start_loc_cpu=torch.from_numpy(batch.query_start_loc_np[: count + 1]),
            seq_lens=batch.seq_lens[:count],
            seq_lens_cpu_upper_bound=batch.seq_lens_cpu_upper_bound[:count],
            num_reqs=count,
            num_actual_tokens=batch.num_tokens,
            max_query_len=int(batch.num_scheduled_tokens.max()),
            max_seq_len=int(batch.seq_lens_cpu_upper_bound.max()),
            block_table_tensor=self.table[:count],
            slot_mapping=slots,
            is_prefilling=torch.from_numpy(batch.is_prefilling_np),
        )
        return self.builder.build(0, common)

    def check(self, metadata, whole, owners, slots, tokens, real_rows):
        from vllm.forward_context import set_forward_context

        q, k, weights = self.layer.inputs(whole.num_tokens)
        with set_forward_context({"layer": metadata}, self.config):
            self.op(q[tokens], q[tokens], k[tokens], weights[tokens])
        rows = [
            [row, int(whole.positions[token]) + 1, int(BLOCK_TABLE[owners[token], 0])]
            for row, token in enumerate(tokens[:real_rows])
        ]
        self.layer.check({"key_slots": slots.tolist(), "rows": rows}, q[tokens], k, weights[tokens])
        return real_rows


def dummy_batch(requests, tokens):
    from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

    return InputBatch.make_dummy(requests, tokens, InputBuffers(REQUESTS, MAX_TOKENS, CPU))


def whole_batch(requests):
    """The scheduler's batch, whose token ids count its tokens; and each token's request and slot."""
    counts, lengths, prefilling = (np.array(column, dtype=np.int32) for column in zip(*requests, strict=True))
    starts = np.append(0, counts.cumsum()).astype(np.int32)
    owners = torch.from_numpy(np.repeat(np.arange(len(counts)), counts))
    positions = torch.cat([torch.arange(length - count, length) for count, length, _ in requests])
    batch = dataclasses.replace(
        dummy_batch(len(counts), len(owners)),
        num_scheduled_tokens=counts,
        num_computed_tokens_np=lengths - counts,
        prefill_len_np=lengths - 1 + prefilling,
        is_prefilling_np=prefilling > 0,
        has_prefill=bool(prefilling.any()),
        query_start_loc=torch.from_numpy(starts),
        query_start_loc_np=starts,
        seq_lens=torch.from_numpy(lengths),
        seq_lens_cpu_upper_bound=torch.from_numpy(lengths),
        input_ids=torch.arange(len(owners), dtype=torch.int32),
        positions=positions,
    )
    return batch, owners, BLOCK_TABLE[owners, positions // PAGE_KEYS] * PAGE_KEYS + positions % PAGE_KEYS


def run(rendezvous, rank):
    from vllm import distributed

    from dsa_indexer.integrations.vllm import seams

    seams.Indexer = functools.partial(Indexer, backend="cuda")
    distributed.init_distributed_environment(RANKS, rank, f"file://{rendezvous}", rank, "gloo")
    rows = []
    for name in ("mixed", "mixed-uneven-drafts"):  # without drafts the host plans, and with them the device
        own = Rank(rank, SCENARIOS[name])
        rows += [own.step(MIXED), own.step(PREFILLS), own.step(PIECEWISE, "PIECEWISE", 16), own.step(ONE_DECODE)]
        rows += [own.draft(DECODES)]
        captured = own.capture()
        rows += [own.step(requests, "FULL", GRAPH_TOKENS, captured) for requests in (DECODES, ONE_DECODE)]
    print(f"rows checked: {rows}")


if __name__ == "__main__":
    run(sys.argv[1], int(sys.argv[2]))
