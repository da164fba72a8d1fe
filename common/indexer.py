"""The public API: checks arguments, then hands them to planning or the back end."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dsa_indexer import cache as caches
from dsa_indexer import checks, dispatch
from dsa_indexer.backend import Backend, Call
from dsa_indexer.budget import Budget
from dsa_indexer.cache import Cache
from dsa_indexer.checks import HostIntegers
from dsa_indexer.config import IndexerConfig
from dsa_indexer.families.model_outputs import Formatter
from dsa_indexer.layer_inputs import LayerArguments
from dsa_indexer.planning import device_checks
from dsa_indexer.planning.device import plan_from_block_list, plan_from_lengths, plan_from_slot_mapping
from dsa_indexer.planning.host import checked_step, plan_from_host
from dsa_indexer.planning.plan import Plan, refresh
from dsa_indexer.planning.rows import first_rows
from dsa_indexer.platforms import Platform, inference, without_autocast
from dsa_indexer.runtime import Runtime, assemble
from dsa_indexer.sharding.base import HostArguments
from dsa_indexer.sharding.options import ShardOptions
from dsa_indexer.sharding.prefill_layout import checked_flags
from dsa_indexer.sharding.ranks import GroupRanks, Ranks, brief, in_agreement


class Indexer:
    """Selects each query token's best keys. It serves one stream. docs/api.md gives the whole contract.

    Args:
        device: "auto" takes Gaudi, else CUDA, else the CPU.
        backend: "hpu", "cuda" or "reference"; "auto" takes "cuda" on a GPU and "hpu" elsewhere.
        validate: also check values on the device, which waits for it.
        compile: whether the hpu back end makes graphs of its programs; by default it does on Gaudi alone.
        emulate_fp8: make the cuda back end decode FP8 in its kernels, as it does on GPUs without FP8.
        share_scratch_with: an indexer on the same device and stream whose scratch this one uses too.
        group: a `torch.distributed` process group, all of whose ranks make the same calls. See docs/multi-card.md.
        shard: what they divide: "rows", "keys", "prefill" or "prefill+keys".
        interleave: with sharded keys, the tokens in a rank's turn; by default `compress_ratio`.
        min_saved_pairs: with "rows", a step stays replicated unless each rank is spared this many query-key pairs.
    """

    def __init__(
        self,
        config: IndexerConfig,
        device: str | torch.device | Platform = "auto",
        backend: str = "auto",
        *,
        validate: bool = False,
        compile: bool | None = None,
        emulate_fp8: bool = False,
        share_scratch_with: "Indexer | Budget | None" = None,
        group: Any = None,
        shard: str | None = None,
        interleave: int | None = None,
        min_saved_pairs: int | None = None,
    ) -> None:
        if not isinstance(config, IndexerConfig):
            raise TypeError(f"config must be an IndexerConfig, got {type(config).__name__}")
        self.config = config
        platform, why_device = dispatch.choose_platform(device)
        self.device: torch.device = platform.device
        ranks: Ranks | None = group if group is None or isinstance(group, Ranks) else GroupRanks(group)
        options = ShardOptions(shard, interleave, min_saved_pairs)
        budget = self._budget(share_scratch_with)
        with in_agreement(ranks, self.device, "Indexer()") as facts:
            facts.update(dataclasses.asdict(config), **options._asdict(), validate=validate)
            checks.choice("validate", validate, (True, False))
            choice = dispatch.choose_backend(backend, self.device, compile, emulate_fp8)
            assembled = assemble(config, choice, platform, budget, ranks, options)
            traits = assembled.backend.traits
            facts.update(backend=traits.name, fp8_max=traits.fp8_max)
        self._backend: Backend = assembled.backend
        self._sharded = assembled.sharded
        self.runtime: Runtime = assembled.runtime
        self.shard = shard
        self.validate = validate
        self.backend: str = traits.name
        self.reason: str = f"{why_device}; {choice.reason}: {traits.detail}"
        self.fp8_max: float = traits.fp8_max
        self._holds_own_tokens = shard in ("prefill", "prefill+keys")
        self._needs_inference_mode = traits.needs_inference_mode
        self._identity = f"{self!r} ({traits.detail})"
        self._arguments = LayerArguments(self._backend, self._identity, validate)
        self._formatter = Formatter(self._backend, self._arguments)

    def __repr__(self) -> str:
        shard = f", shard='{self.shard}' as {self._backend.key_shard}" if self._backend.key_shard.ranks > 1 else ""
        shard = shard or (f", shard='{self.shard}'" if self.shard else "")
        return f"Indexer({self.config}, device='{self.device}', backend='{self.backend}'{shard})"

    def reserve(self) -> None:
        """Takes the scratch now, so that a server sizes its caches around it."""
        self.runtime.budget.reserve()
        self.runtime.platform.flush()

    def new_cache(self, num_blocks: int) -> Cache:
        """One layer's zeroed cache, with a pad block beyond `num_blocks` where the back end wants one."""
        cache = caches.allocate(self.config, self.device, num_blocks, self._backend.traits.wants_pad_block)
        self._arguments.adopt(cache)
        return cache

    def wrap_cache(self, keys: torch.Tensor, scales: torch.Tensor | None = None, pad_block: int | None = None) -> Cache:
        """Uses a server's tensors in place. Below, P is `config.page_keys` and D is `config.head_dim`.

        Args:
            keys: FP8 or BF16 [blocks, P, D] or [blocks * P, D], or vLLM's uint8 pages [blocks, P, D + 4].
            scales: FP32 [blocks, P] or [blocks * P], for scaled FP8 keys that are not in vLLM's pages.
            pad_block: a block that padding may overwrite.
        """
        cache = caches.wrap(self.config, self.device, keys, scales, pad_block)
        self._arguments.adopt(cache)
        return cache

    def plan(
        self,
        query_lens: HostIntegers,
        seq_lens: HostIntegers,
        block_table: torch.Tensor,
        num_tokens: int | None = None,
        slot_mapping: HostIntegers | None = None,
        prefilling: Sequence[bool] | np.ndarray | None = None,
    ) -> Plan:
        """Plans a step from the host's lengths.

        Args:
            query_lens: integers [requests]: each request's tokens in this step.
            seq_lens: integers [requests]: each request's length, this step's tokens included.
            block_table: int32 [requests, blocks], on the host or the device.
            num_tokens: the server's own padded total.
            slot_mapping: integers [tokens]: where each key goes, or -1. By default it follows from the block table.
            prefilling: bools [requests], for `shard="prefill"`.
        """
        arguments = HostArguments(query_lens, seq_lens, block_table, num_tokens, slot_mapping)
        if not self.validate or self.runtime.ranks is None:
            return self._plan(arguments, prefilling)
        with in_agreement(self.runtime.ranks, self.device, "plan()") as facts:
            plan = self._plan(arguments, prefilling)
            step = checked_step(self.config, query_lens, seq_lens)
            facts.update(query_lens=brief(step.query_lens), seq_lens=brief(step.seq_lens), prefilling=brief(prefilling))
            facts.update(num_tokens=None if num_tokens is None else int(num_tokens))
        return plan

    def plan_from_device(
        self,
        query_start_loc: torch.Tensor,
        seq_lens: torch.Tensor,
        block_table: torch.Tensor,
        num_tokens: int,
        max_query_len: int,
        max_seq_len: int,
        slot_mapping: torch.Tensor | None = None,
        out: Plan | None = None,
    ) -> Plan:
        """Plans a step from device tensors, so that it can be captured or compiled.

        Args:
            query_start_loc: int32 or int64 [requests + 1]: each request's first token, then the total.
            seq_lens: int32 or int64 [requests]: each request's length, this step's tokens included.
            block_table: int32 [requests, blocks].
            num_tokens, max_query_len, max_seq_len: static bounds. A request that breaks one stores nothing.
            slot_mapping: int32 or int64 [num_tokens]: where each key goes, or -1.
            out: an earlier plan with the same bounds, which is refreshed in place and returned.
        """
        bounds = num_tokens, max_query_len, max_seq_len
        with inference():
            plan = plan_from_lengths(
                self._backend, self._identity, query_start_loc, seq_lens, block_table, *bounds, slot_mapping
            )
            if self.validate:
                device_checks.check_lengths(query_start_loc, seq_lens, *bounds)
                if slot_mapping is not None:
                    device_checks.check_slot_mapping(slot_mapping, num_tokens)
            if self._sharded is not None:
                plan = self._sharded.divide_device_plan(plan, query_start_loc)
            return plan if out is None else refresh(out, plan)

    def plan_from_blocks(
        self,
        block_list: torch.Tensor,
        block_groups: torch.Tensor,
        block_usage: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> Plan:
        """Plans a decode step from vllm-gaudi's flat block list.

        Args:
            block_list: int32 or int64 [listed]: the blocks of all requests.
            block_groups: int32 or int64 [listed]: each block's request, or -1 for padding.
            block_usage: integer or floating [listed]: the tokens in each block.
            slot_mapping: int32 or int64, with one element for each request: where its key goes, or -1.
        """
        with inference():
            plan = plan_from_block_list(
                self._backend, self._identity, block_list, block_groups, block_usage, slot_mapping
            )
        if self.validate:
            device_checks.check_block_list(self.config, plan.min_tokens, block_list, block_groups, block_usage)
            device_checks.check_slot_mapping(slot_mapping, plan.min_tokens)
        return plan

    def plan_from_slots(self, slots: torch.Tensor) -> Plan:
        """Plans `store` alone, from int32 or int64 `slots` on the device: a slot for each row of `k`, or -1."""
        with inference():
            plan = plan_from_slot_mapping(self._backend, self._identity, slots)
        if self.validate:
            device_checks.check_slot_mapping(slots, plan.min_tokens)
        return plan

    def store(self, plan: Plan, k: torch.Tensor, cache: Cache) -> None:
        """Quantises `k`, [tokens, head_dim] in BF16, FP16 or FP32, into the cache."""
        tokens, rows = self._arguments.keys(plan, k, cache)
        if rows < tokens:
            k = k[:rows]
        if self._holds_own_tokens or (rows and self._needs_inference_mode):  # ranks without tokens gather too
            with inference(), without_autocast(self.device):
                self._backend.store(plan, k, cache)
        elif rows:
            self._backend.store(plan, k, cache)

    def select(
        self,
        plan: Plan,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: Cache,
        out: torch.Tensor | None = None,
        scores_out: torch.Tensor | None = None,
        candidates: torch.Tensor | None = None,
        candidates_out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Selects each token's best keys.

        Args:
            q: [tokens, num_heads, head_dim], in BF16, FP16, FP32 or FP8.
            weights: [tokens, num_heads], in BF16, FP16 or FP32.
            out: int32, at least as large as the result, which is then a view of its corner.
            scores_out: FP32, at least as large as the result. Its corner receives each selected key's score, as
                `scores` has it, and -inf beside a -1. Rows within `topk` are then scored too.
            candidates: for a layer after the source of candidate blocks, the source's `candidates_out`. Only the keys
                of these blocks are ranked.
            candidates_out: for the source, int32 and at least [tokens, candidate_topk_blocks], with the result's group
                axis. Its corner receives each row's best blocks, ascending, then -1.

        Returns:
            int32 [tokens, topk], or [tokens, head_groups, topk]: positions within the request, ascending, then -1.
        """
        tokens, rows = self._arguments.queries(plan, q, weights, cache)
        groups, topk = self.config.head_groups, self.config.topk
        shape = (tokens, topk) if groups is None else (tokens, groups, topk)
        out = self._arguments.result(out, shape)
        if scores_out is not None:
            scores_out = self._arguments.result(scores_out, shape, "scores_out", torch.float32)
        if rows == tokens > 0 and not self._needs_inference_mode and candidates is None and candidates_out is None:
            self._backend.select(plan, q, weights, cache, out, scores_out)
            return out
        if candidates is not None:
            if candidates_out is not None:
                raise ValueError("candidates_out is for the source layer and candidates for later ones, got both")
            candidates = self._arguments.candidates(plan, candidates, tokens, rows)
        elif candidates_out is not None:
            candidates_out = self._arguments.candidates_out(candidates_out, tokens)
        call = Call(q, weights, out, scores_out, candidates, candidates_out)
        if rows == tokens > 0 and not self._needs_inference_mode:
            self._backend.run(plan, call, cache)
            return out
        with inference(), without_autocast(self.device):
            if rows:
                self._backend.run(plan, call if rows == tokens else call.part(slice(rows)), cache)
            if rows < tokens:
                call.part(slice(rows, None)).blank()
        return out

    def scores(
        self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, candidates: torch.Tensor | None = None
    ) -> torch.Tensor:
        """FP32 [tokens, at least the longest row]: what `select` ranks, and -inf for any other key.

        It is for inspection, and ignores the budget.
        """
        tokens, rows = self._arguments.queries(plan, q, weights, cache)
        if candidates is not None:
            candidates = self._arguments.candidates(plan, candidates, tokens, rows)
        groups = () if self.config.head_groups is None else (self.config.head_groups,)
        out = torch.full((tokens, *groups, plan.max_keys), -torch.inf, dtype=torch.float32, device=self.device)
        if rows and plan.max_keys:
            call = Call(q, weights, out, None, candidates)
            with inference(), without_autocast(self.device):
                self._backend.run(plan, call if rows == tokens else call.part(slice(rows)), cache)
        return out

    def to_slots(
        self, plan: Plan, indices: torch.Tensor, block_stride: int | None = None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Turns int32 positions, [tokens, columns], into int32 slots: `block * block_stride + offset`. -1 stays -1."""
        rows = self._arguments.indices(plan, indices, "topk", self.config.head_groups is not None)
        stride = self._arguments.block_stride(plan, block_stride)
        out = self._arguments.result(out, tuple(indices.shape))
        with inference(), without_autocast(self.device):
            if rows and indices.shape[-1]:
                self._backend.to_slots(plan, first_rows(rows, indices), stride, first_rows(rows, out))
            if rows < out.shape[0]:
                out[rows:].fill_(-1)
        return out

    def expand_pools(self, plan: Plan, indices: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """int32 [tokens, (topk + 1) * ratio - 1]: the selected pools' tokens, then the unfinished pool's, then -1."""
        return self._formatter.expand_pools(plan, indices, out)

    def format_regions(
        self,
        plan: Plan,
        indices: torch.Tensor,
        history_only: bool = False,
        num_regions: int | None = None,
        dtype: torch.dtype = torch.int64,
    ) -> torch.Tensor:
        """Step5's output, [..., topk + 1]: -1, then the selected regions, then the token's own.

        `history_only` gives [..., topk] instead: the selected regions, then -1. `num_regions`, the longest request's
        count, takes the place of a larger `topk` in the width.
        """
        return self._formatter.format_regions(plan, indices, history_only, num_regions, dtype)

    def list_pages(
        self, plan: Plan, indices: torch.Tensor | None = None, block_stride: int | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """int32 `starts` and `pages`: row i attends `pages[starts[i]:starts[i + 1]]`, its own region last.

        A page is a region's slot. `indices` are one group's, [tokens, topk]. A step with no more regions than `topk`
        needs none, and its list serves every group and layer.
        """
        return self._formatter.list_pages(plan, indices, block_stride)

    def _budget(self, sibling: "Indexer | Budget | None") -> Budget:
        if isinstance(sibling, Budget):  # an adapter's second indexer works within a part of the first one's
            return sibling
        budget = Budget.on(self.device, self.config.max_scratch_mb)
        if sibling is None:
            return budget
        if not isinstance(sibling, Indexer) or sibling.device != self.device:
            raise ValueError(f"share_scratch_with must be an Indexer on {self.device}, got {sibling!r}")
        return dataclasses.replace(budget, scratch=sibling.runtime.budget.scratch)

    def _plan(self, arguments: HostArguments, prefilling: Sequence[bool] | np.ndarray | None) -> Plan:
        flags = None
        if prefilling is not None:
            if not self._holds_own_tokens:
                raise ValueError(f"prefilling applies to shard='prefill' or 'prefill+keys', got shard={self.shard!r}")
            flags = checked_flags(prefilling, checked_step(self.config, arguments.query_lens, arguments.seq_lens))
        with inference():
            if self._sharded is None:
                plan = plan_from_host(self._backend, self._identity, *arguments)
            else:
                plan = self._sharded.plan_host(self._identity, arguments, flags)
        if self.validate and isinstance(arguments.slot_mapping, torch.Tensor):
            tokens = int(np.sum(np.asarray(arguments.query_lens)))  # the whole step's, of which a rank may hold fewer
            device_checks.check_slot_mapping(arguments.slot_mapping, tokens)
        return plan
