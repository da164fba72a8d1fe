"""One of two ranks under prefill context parallelism, on vLLM's own split: python -m THIS RENDEZVOUS RANK 2"""

import dataclasses
import functools
import sys

import numpy as np
import torch

from dsa_indexer import Indexer
from tests.integrations.vllm import real_vllm
from tests.integrations.vllm.recorded import BLOCK_TABLE, MAX_TOKENS, PAGE_KEYS, REQUESTS, SCENARIOS, SIZE, TOPK, Layer

RANKS, GRAPH_TOKENS = 2, 2
CPU = torch.device("cpu")
# (tokens, length, whether it is a prefill) for each request
MIXED = [(1, 200, False), (1, 64, False), (13, 69, True), (2, 40, True)]
PREFILLS = [(6, 35, True), (5, 256, True), (4, 130, True), (6, 6, True)]  # more pieces than max_num_seqs
PIECEWISE = [(1, 90, False), (19, 140, True)]
ONE_DECODE = [(1, 77, False)]  # the second rank has no token
DECODES = [(1, 65, False), (1, 256, False), (1, 33, False)]


class Rank:
    def __init__(self, scenario, tensor_ranks=1, key_ranks=1, interleave=1):
        from vllm import distributed
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
        from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
        from vllm.v1.worker.gpu.pcp_manager import PCPManager

        self.config = real_vllm.config_of(scenario)
        parallel = self.config.parallel_config
        parallel.tensor_parallel_size, parallel.prefill_context_parallel_size = tensor_ranks, RANKS
        parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size = key_ranks, interleave
        self.config.model_config.max_model_len *= key_ranks
        with set_current_vllm_config(self.config):
            distributed.ensure_model_parallel_initialized(tensor_ranks, 1, RANKS, key_ranks)
            cache = DeepseekV32IndexerCache(SIZE + 4, torch.uint8, "layer", self.config.cache_config)
            self.op = SparseAttnIndexer(cache, SIZE, "ue8m0", TOPK, SIZE, 256, 256, None)
        self.adapter, self.builder = cache.dsa_adapter, real_vllm.builder_of(scenario, self.config)
        self.layer = Layer(self.adapter.indexer, 0)  # the ranks' caches and inputs are the same
        cache.kv_cache, self.op.topk_indices_buffer = self.layer.pages, self.layer.buffer
        rank, key_rank = distributed.get_pcp_group().rank_in_group, distributed.get_dcp_group().rank_in_group
        limits, self.key_shard = (REQUESTS, MAX_TOKENS), (key_ranks, key_rank, interleave)
        self.manager = PCPManager(RANKS, rank, CPU, self.op.pcp_shard_decode_requests, *limits, None, *self.key_shard)
        # In place of the two buffers that come with vLLM's block tables.
        self.manager._gathered_kv_slot_mappings = torch.empty((1, RANKS * MAX_TOKENS), dtype=torch.int64)
        self.table = BLOCK_TABLE.new_zeros((2 * REQUESTS, BLOCK_TABLE.shape[1]))

    def step(self, requests, mode="NONE", padded=0, captured=None):
        """Checks the cache against the whole step, and returns how many rows were this rank's."""
        from vllm.config import CUDAGraphMode
        from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

        whole, owners = whole_batch(requests)
        shape = BatchExecutionDescriptor(CUDAGraphMode[mode], padded, padded)
        own = self.manager.partition_batch(whole, shape)
        self.table[: own.num_reqs] = BLOCK_TABLE[own.idx_mapping_np]
        slots = self.slots_of(owners, whole.positions)
        gathered_slots = self.manager._convert_to_gathered_slot_mappings(slots[None])[0]
        tokens = own.input_ids.long()
        return self.check(captured or self.build(own, gathered_slots), whole, owners, tokens, own.num_tokens)

    def draft(self, requests):
        """Every rank drafts for every request, with slots that are not gathered."""
        whole, owners = whole_batch(requests)
        slots = self.slots_of(owners, whole.positions)
        self.table[: len(requests)] = BLOCK_TABLE[: len(requests)]
        return self.check(self.build(whole, slots), whole, owners, whole.input_ids.long(), len(slots))

    def capture(self):
        """On a CPU, a replay is a call that believes it is captured, on the metadata of its dummy batch."""
        self.adapter._capturing = lambda: True
        dummy = self.manager.prepare_inputs_for_capture_or_profile(dummy_batch(GRAPH_TOKENS, GRAPH_TOKENS))
        return self.build(dummy, self.manager.get_dummy_slot_mappings(GRAPH_TOKENS)[0])

    def slots_of(self, requests, positions):
        return BLOCK_TABLE[requests, positions // PAGE_KEYS] * PAGE_KEYS + positions % PAGE_KEYS

    def build(self, batch, slots):
        from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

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
            req_idx=batch.idx_mapping_np,
            dcp_local_seq_lens_cpu_upper_bound=batch.pcp and batch.pcp.dcp_local_seq_lens_cpu_upper_bound,
        )
        if self.key_shard[0] > 1:
            common.dcp_local_seq_lens = get_dcp_local_seq_lens(common.seq_lens, *self.key_shard)
        return self.builder.build(0, common)

    def check(self, metadata, whole, owners, tokens, real_rows):
        from vllm.forward_context import set_forward_context

        q, k, weights = self.layer.inputs(whole.num_tokens)
        with set_forward_context({"layer": metadata}, self.config):
            self.op(q[tokens], q[tokens], k[tokens], weights[tokens])
        self.check_results(whole, owners, tokens, real_rows, q, k, weights)
        return real_rows

    def check_results(self, whole, owners, tokens, real_rows, q, k, weights):
        slots = self.slots_of(owners, whole.positions)
        rows = [
            [row, int(whole.positions[token]) + 1, int(BLOCK_TABLE[owners[token], 0])]
            for row, token in enumerate(tokens[:real_rows])
        ]
        self.layer.check({"key_slots": slots.tolist(), "rows": rows}, q[tokens], k, weights[tokens])


def dummy_batch(requests, tokens):
    from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

    return InputBatch.make_dummy(requests, tokens, InputBuffers(REQUESTS, MAX_TOKENS, CPU))


def whole_batch(requests):
    """The scheduler's batch, whose token ids count its tokens; and each token's request."""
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
    return batch, owners


def run(rendezvous, rank):
    from vllm import distributed

    from dsa_indexer.integrations.vllm import seams

    seams.Indexer = functools.partial(Indexer, backend="cuda")
    distributed.init_distributed_environment(RANKS, rank, f"file://{rendezvous}", rank, "gloo")
    rows = []
    for name in ("mixed", "mixed-uneven-drafts"):  # without drafts the host plans, and with them the device
        own = Rank(SCENARIOS[name])
        rows += [own.step(MIXED), own.step(PREFILLS), own.step(PIECEWISE, "PIECEWISE", 16), own.step(ONE_DECODE)]
        rows += [own.draft(DECODES)]
        captured = own.capture()
        rows += [own.step(requests, "FULL", GRAPH_TOKENS, captured) for requests in (DECODES, ONE_DECODE)]
    print(f"rows checked: {rows}")


if __name__ == "__main__":
    run(sys.argv[1], int(sys.argv[2]))
