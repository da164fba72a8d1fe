"""Which of the indexer's ways of sharding a server's parallel settings call for."""

from typing import Any

import torch
from vllm.distributed import get_dcp_group, get_tp_group

from dsa_indexer.sharding.ranks import Ranks


class VllmRanks(Ranks):
    """One of vLLM's groups, whose communicator it has prepared for CUDA graphs."""

    def __init__(self, group: Any) -> None:
        self._group, self.rank, self.size = group, group.rank_in_group, group.world_size

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._group.all_gather(tensor.contiguous(), dim=0)


def uses_shardq(vllm_config: Any, compress_ratio: int) -> bool:
    """Whether vLLM may itself divide a prefill's rows among the ranks. It does not for DeepSeek V4."""
    parallel = vllm_config.parallel_config
    whole_keys = compress_ratio == 1 and parallel.decode_context_parallel_size == 1
    return parallel.tensor_parallel_size > 1 and whole_keys and vllm_config.attention_config.sparse_mla_shard_q


def shard_options(vllm_config: Any, compress_ratio: int) -> dict[str, Any]:
    """Arguments of `Indexer`."""
    parallel = vllm_config.parallel_config
    if parallel.decode_context_parallel_size > 1:
        interleave = parallel.cp_kv_cache_interleave_size
        return {"group": VllmRanks(get_dcp_group()), "shard": "keys", "interleave": interleave}
    if parallel.tensor_parallel_size > 1 and not uses_shardq(vllm_config, compress_ratio):
        return {"group": VllmRanks(get_tp_group()), "shard": "rows"}
    return {}
