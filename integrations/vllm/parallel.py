"""Which of the indexer's ways of sharding a server's parallel settings call for."""

from typing import Any

import torch
from vllm.distributed import get_dcp_group, get_tp_group

from dsa_indexer.integrations.serving.settings import MIN_SAVED_PAIRS, whole_number
from dsa_indexer.sharding.ranks import Ranks


class VllmRanks(Ranks):
    """One of vLLM's groups, whose communicator it has prepared for CUDA graphs."""

    def __init__(self, group: Any) -> None:
        self._group, self.rank, self.size = group, group.rank_in_group, group.world_size

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._group.all_gather(tensor.contiguous(), dim=0)


def most_requests(vllm_config: Any) -> int:
    """Under ShardQ or prefill context parallelism, a rank has two pieces of each prefill."""
    parallel = vllm_config.parallel_config
    cuts_prefills = parallel.tensor_parallel_size > 1 or parallel.prefill_context_parallel_size > 1
    return vllm_config.scheduler_config.max_num_seqs * (1 + cuts_prefills)


def shard_options(vllm_config: Any) -> dict[str, Any]:
    """Arguments of `Indexer`. Prefill context parallelism needs none: vLLM hands each rank a step of its own."""
    parallel = vllm_config.parallel_config
    if parallel.decode_context_parallel_size > 1:
        interleave = parallel.cp_kv_cache_interleave_size
        return {"group": VllmRanks(get_dcp_group()), "shard": "keys", "interleave": interleave}
    return row_options(vllm_config)


def row_options(vllm_config: Any) -> dict[str, Any]:
    """For tensor parallelism; even with ShardQ on, which many attention back ends ignore."""
    if vllm_config.parallel_config.tensor_parallel_size == 1:
        return {}
    return {"group": VllmRanks(get_tp_group()), "shard": "rows", "min_saved_pairs": whole_number(MIN_SAVED_PAIRS)}
