"""The indexer's metadata builder. vLLM's own schedules DeepGEMM and cuts prefills, none of which a plan needs."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.mla.compressor_utils import get_compressed_slot_mapping
from vllm.v1.attention.backends.utils import split_decodes_and_prefills
from vllm.v1.attention.ops.shardq import build_shardq_split

from dsa_indexer.integrations.vllm.step import Step


@dataclass
class StepMetadata:
    """V4's layers read all but `step`."""

    step: Step
    slot_mapping: torch.Tensor  # of keys
    max_seq_len: int
    num_decode_tokens: int
    num_prefill_tokens: int


class StepBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        parallel, layers = vllm_config.parallel_config, vllm_config.compilation_config.static_forward_context
        self._key_ranks = parallel.decode_context_parallel_size
        self._cuts_prefills = parallel.prefill_context_parallel_size > 1
        self._ratio = getattr(kv_cache_spec, "tokens_per_state", 1)
        self.use_shardq = any(getattr(layers.get(name), "use_shardq", False) for name in layer_names)
        self.supports_draft_decode_metadata_update = self._key_ranks == 1
        if self._ratio > 1:  # graphs capture these
            tokens = vllm_config.scheduler_config.max_num_batched_tokens
            self._key_slots = torch.zeros(tokens, dtype=torch.int64, device=device)
            self._counting = torch.arange(tokens + 1, dtype=torch.int32, device=device)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int:
        return 1 + vllm_config.num_speculative_tokens

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> StepMetadata:
        common, config = common_attn_metadata, self.vllm_config
        step = Step.of(common, speculating=config.speculative_config is not None)
        decodes = prefills = decode_tokens = 0
        if step.num_tokens:
            decodes, prefills, decode_tokens, _ = split_decodes_and_prefills(
                common, 1 + config.num_speculative_tokens, treat_short_extends_as_decodes=not self._cuts_prefills
            )
        slots = common.slot_mapping
        if self._ratio > 1:
            slots = self._compress(step, slots, step.query_start_loc, step.num_tokens)
        if self._cuts_prefills:
            step = replace(step, slot_mapping=None)  # it lists every rank's tokens
            if self._key_ranks > 1 and prefills:
                step = step.cut_up(common, decodes, self._key_ranks)
        if self.use_shardq and prefills and (split := build_shardq_split(common, config)):
            step = step.shared_out(split.num_decode_tokens, split.local_token_ids)
        return StepMetadata(step, slots, common.max_seq_len, decode_tokens, step.num_tokens - decode_tokens)

    def update_draft_decode_metadata(self, metadata: StepMetadata) -> None:
        """Each request has one token. All else is a view of vLLM's own buffers, which a new plan reads."""
        if self._ratio > 1 and (tokens := metadata.num_decode_tokens):
            self._compress(metadata.step, self._counting[:tokens], self._counting[: tokens + 1], tokens)

    def _compress(self, step: Step, slots: torch.Tensor, starts: torch.Tensor, tokens: int) -> torch.Tensor:
        page_keys = self.kv_cache_spec.num_states
        return get_compressed_slot_mapping(
            tokens, slots, starts, step.seq_lens, step.block_table, page_keys, self._ratio, out=self._key_slots
        )
