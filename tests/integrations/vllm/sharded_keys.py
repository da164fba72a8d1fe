"""One of two ranks under decode context parallelism, in vLLM's own groups: python -m THIS RENDEZVOUS RANK 2"""

import functools
import itertools
import sys

import torch

from dsa_indexer import Indexer
from dsa_indexer.scripts.support import verify
from tests.integrations.vllm import real_vllm
from tests.integrations.vllm.recorded import BLOCK_TABLE, PAGE_KEYS, SCENARIOS, SIZE, TOPK, WIDTH, Layer, common_fields

RANKS = 2
QUERY_LENS, SEQ_LENS = [1, 1, 7], [500, 20, 131]


def run(rendezvous, rank):
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
    from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
    from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

    from dsa_indexer.integrations.vllm import seams

    seams.Indexer = functools.partial(Indexer, backend="cuda")
    distributed.init_distributed_environment(RANKS, rank, f"file://{rendezvous}", rank, "gloo")
    # Without drafts the host plans, and with them the device.
    for name, interleave in (("mixed", 1), ("mixed-uneven-drafts", 16)):
        config = real_vllm.config_of(SCENARIOS[name])
        parallel = config.parallel_config
        parallel.tensor_parallel_size = parallel.decode_context_parallel_size = RANKS
        parallel.cp_kv_cache_interleave_size = interleave
        config.model_config.max_model_len = RANKS * WIDTH * PAGE_KEYS
        with set_current_vllm_config(config):
            distributed.ensure_model_parallel_initialized(RANKS, 1, decode_context_model_parallel_size=RANKS)
            cache = DeepseekV32IndexerCache(SIZE + 4, torch.uint8, "layer", config.cache_config)
            op = SparseAttnIndexer(cache, SIZE, "ue8m0", TOPK, SIZE, 512, 512, None)
        indexer = cache.dsa_adapter.indexer
        layers = [Layer(indexer, seed) for seed in range(RANKS)]  # each rank knows what the other holds
        cache.kv_cache, op.topk_indices_buffer = layers[rank].pages, layers[rank].buffer
        q, k, weights = layers[0].inputs(sum(QUERY_LENS))

        tokens = [
            (request, position)
            for request, (rows, length) in enumerate(zip(QUERY_LENS, SEQ_LENS, strict=True))
            for position in range(length - rows, length)
        ]
        owners, slots = locate(*torch.tensor(tokens).T, RANKS, interleave)
        record = {
            "query_start_loc": [0, *itertools.accumulate(QUERY_LENS)],
            "seq_lens": SEQ_LENS,
            "seq_lens_upper_bound": SEQ_LENS,
            "slot_mapping": torch.where(owners == rank, slots, -1).tolist(),
        }
        common = real_vllm.CommonAttentionMetadata(**common_fields(record))
        common.dcp_local_seq_lens = get_dcp_local_seq_lens(common.seq_lens, RANKS, rank, interleave)
        metadata = real_vllm.builder_of(SCENARIOS[name], config).build(0, common)
        with set_forward_context({"layer": metadata}, config):
            op(q, q, k, weights)

        keys = [torch.stack([layer.keys[part].flatten(0, 1) for layer in layers]) for part in range(2)]
        for whole, new in zip(keys, verify.quantized_keys(indexer, k), strict=True):
            whole[owners, slots] = new
        stock = real_vllm.builder_of(SCENARIOS[name], config, stock=True).build(0, common)
        for row, ((request, position), local) in enumerate(zip(tokens, real_vllm.rows_of(stock), strict=True)):
            place = locate(request, torch.arange(position + 1), RANKS, interleave)
            assert (place[0] == rank).sum() == local[1]  # vLLM's own count of this rank's keys
            seen = verify.Keys(*(whole[place] for whole in keys))
            verify.check_random_row(indexer, q[row], weights[row], seen, op.topk_indices_buffer[row])
        print(f"checked {len(tokens)} rows, sharded by {indexer.shard}")


def locate(request, position, ranks, interleave):
    """A key's rank, and its slot there."""
    local = position // (ranks * interleave) * interleave + position % interleave
    return position // interleave % ranks, BLOCK_TABLE[request, local // PAGE_KEYS] * PAGE_KEYS + local % PAGE_KEYS


if __name__ == "__main__":
    run(sys.argv[1], int(sys.argv[2]))
