"""An engine's settings, its requests, and the features that they must bring about."""

import random
from typing import NamedTuple

from tests.integrations.vllm.engine.checkpoint import VOCABULARY

# In the engine's own folder.
MODEL, STEPS, RESULT = "model", "steps.jsonl", "result.json"
OURS = "DSA_INDEXER"
STEP_TOKENS, MOST_REQUESTS, NEW_TOKENS, DRAFTS = 512, 8, 12, 3


class Setup(NamedTuple):
    model: str
    fp8_weights: bool = False
    fp8_cache: bool = False
    mtp: bool = False
    backend: str | None = None
    batch_invariant: bool = False
    as_a100: bool = False
    stock: bool = False

    @property
    def environ(self):
        environ = {"DSA_INDEXER": str(int(not self.stock)), "VLLM_BATCH_INVARIANT": str(int(self.batch_invariant))}
        if self.as_a100:
            environ["DSA_INDEXER_AS_GPU"] = "sm_80"
        if self.fp8_weights:  # DeepGEMM would run nvcc for every shape of every projection
            environ["VLLM_USE_DEEP_GEMM"] = "0"
        return environ

    @property
    def arguments(self):
        """Of `LLM`, and the flags of `vllm serve`."""
        decode_tokens = 1 + DRAFTS * self.mtp
        arguments = {
            "dtype": "bfloat16",
            "kv_cache_dtype": "fp8" if self.fp8_cache else "auto",
            "max_model_len": 4096,
            "max_num_seqs": MOST_REQUESTS,
            "max_num_batched_tokens": STEP_TOKENS,
            # Engines share the GPU, so none may size its cache by the memory that is free.
            "kv_cache_memory_bytes": 128 << 20,
            "gpu_memory_utilization": 0.05,
            "compilation_config": {"cudagraph_capture_sizes": [2 * decode_tokens, MOST_REQUESTS * decode_tokens, 128]},
            "kernel_config": {"enable_flashinfer_autotune": False, "enable_jit_warmup": False},
        }
        if not self.stock:
            arguments["worker_cls"] = "tests.integrations.vllm.engine.worker.ProbedWorker"
        if self.backend:
            arguments["attention_config"] = {"backend": self.backend}
        if self.mtp:
            arguments["speculative_config"] = {
                "method": "mtp",
                "num_speculative_tokens": DRAFTS,
                # A random model's drafts would never be accepted.
                "rejection_sample_method": "synthetic",
                "synthetic_acceptance_rates": [0.7, 0.5, 0.3],
            }
        return arguments

    @property
    def features(self):
        checked = {f"{check}, {route}" for check in ("selection", "attention") for route in ("eager", "full graph")}
        features = {
            *checked,
            *("selection, piecewise graph", "attention, piecewise graph", "padding", "experts"),
            *("chunked prefill", "mixed step", "prefix hit", "decodes that share a prefix"),
            "FP8 weights" if self.fp8_weights else "BF16 weights",
            "FP8 cache" if self.fp8_cache else "BF16 cache",
        }
        if self.mtp:
            features |= {"accepted draft", "rejected draft", *(f"draft's {name}" for name in checked)}
        if self.backend or self.as_a100:
            return features | {OURS}
        return features | {"FLASHMLA_SPARSE" if self.fp8_cache else "FLASH_ATTN_MLA_SPARSE"}


def tokens(count, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


PREFIX = tokens(1100, 0)
# Each batch ends before the next begins.
BATCHES = [
    # The first decodes while the others are cut at odd places. It also has fewer keys than the top k.
    [tokens(150, 1), PREFIX + tokens(233, 2), tokens(701, 3)],
    [PREFIX + tokens(count, count) for count in (5, 90, 301)],
    [PREFIX + tokens(9, 4)],  # what is left after its hit fits a piecewise graph
]
SCORED = tokens(900, 5)  # its prompt's log-probabilities are compared too
