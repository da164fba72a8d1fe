"""The plugin on a CPU: the Gaudi programs, rehearsed in a real server."""

import functools

import torch

from dsa_indexer import IndexerConfig, reference
from dsa_indexer.integrations.vllm import releases, signatures
from dsa_indexer.key_format import E4M3_MAX


@functools.cache
def install() -> None:
    if releases.is_later():
        with releases.on_trial():
            signatures.check(signatures.INDEXER)
    from vllm.model_executor.layers import utils
    from vllm.model_executor.models import deepseek_v2

    from dsa_indexer.integrations.vllm import seams
    from dsa_indexer.integrations.vllm.cpu import experts, fp8_weights, sampling

    seams.install()
    experts.install()
    fp8_weights.install()
    sampling.install()
    deepseek_v2.per_token_group_quant_fp8 = _quantize_queries
    # Only vLLM's CPU builds have the kernels that multiply with AMX, and the one that binds memory to a NUMA node.
    if not hasattr(torch.ops._C, "init_cpu_memory_env"):
        utils.check_cpu_sgl_kernel = lambda *matrix: False
        torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
        torch.library.impl("_C::init_cpu_memory_env", "default", lambda nodes: None)


def _quantize_queries(q: torch.Tensor, group_size: int, **layout: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """In place of vLLM's kernel, which Triton's interpreter runs a head at a time and rounds wrongly."""
    return reference.quantize(IndexerConfig(), q, E4M3_MAX)
