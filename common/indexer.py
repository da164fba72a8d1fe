"""The public API: checks arguments, then hands them to planning or the back end."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

from dsa_indexer import assembly, checks, dispatch, outputs, validation
from dsa_indexer import cache as caches
from dsa_indexer.arguments import LayerArguments
from dsa_indexer.backend import Backend, Scratch, WarmupStep
from dsa_indexer.cache import Cache
from dsa_indexer.checks import HostIntegers
from dsa_indexer.config import IndexerConfig
from dsa_indexer.device_planning import plan_from_block_list, plan_from_lengths
from dsa_indexer.host_planning import checked_step, plan_from_host
from dsa_indexer.plan import Plan, refresh
from dsa_indexer.sharding.base import HostArguments
from dsa_indexer.sharding.options import ShardOptions
from dsa_indexer.sharding.ranks import GroupRanks, Ranks, brief, require_agreement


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
        device: str | torch.device = "auto",
        backend: str = "auto",
        *,
        validate: bool = False,
        compile: bool | None = None,
        emulate_fp8: bool = False,
        share_scratch_with: "Indexer | None" = None,
        group: Any = None,
        shard: str | None = None,
        interleave: int | None = None,
        min_saved_pairs: int | None = None,
    ) -> None:
        if not isinstance(config, IndexerConfig):
            raise TypeError(f"config must be an IndexerConfig, got {type(config).__name__}")
        checks.choice("validate", validate, (True, False))
        self.config = config
        chosen, why_device = dispatch.choose_device(device)
        self.device: torch.device = chosen
        scratch = Scratch(self.device)
        if share_scratch_with is not None:
            if not isinstance(share_scratch_with, Indexer) or share_scratch_with.device != self.device:
                raise ValueError(f"share_scratch_with must be an Indexer on {self.device}, got {share_scratch_with!r}")
            scratch = share_scratch_with._backend.scratch
        reasons = []

        def make(own: IndexerConfig) -> Backend:
            created, reason = dispatch.create_backend(backend, own, self.device, scratch, compile, emulate_fp8)
            reasons.append(reason)
            return created

        self._portable = dispatch.portable_for(self.device)
        self._ranks: Ranks | None = group if group is None or isinstance(group, Ranks) else GroupRanks(group)
        options = ShardOptions(shard, interleave, min_saved_pairs)
        if self._ranks is None:
            assembled = assembly.assemble(config, make, self._portable, None, options)
        else:
            assembled = assembly.assemble_on_every_rank(
                config, make, self._portable, self._ranks, options, validate, self.device
            )
        self._backend: Backend = assembled.backend
        self._sharded = assembled.sharded
        self.shard = shard
        self._holds_own_tokens = shard in ("prefill", "prefill+keys")
        self.backend: str = self._backend.name
        self.reason: str = f"{why_device}; {reasons[0]}: {self._backend.detail}"
        self.fp8_max: float = self._backend.fp8_max
        self._validate = validate
        self._identity = f"{self!r} ({self._backend.detail})"
        self._arguments = LayerArguments(self._backend, self._identity, validate)

    def __repr__(self) -> str:
        shard = f", shard='{self.shard}' as {self._backend.key_shard}" if self._backend.key_shard.ranks > 1 else ""
        shard = shard or (f", shard='{self.shard}'" if self.shard else "")
        return f"Indexer({self.config}, device='{self.device}', backend='{self.backend}'{shard})"

    def reserve(self) -> None:
        """Takes the scratch now, so that a server sizes its caches around it."""
        self._backend.reserve()

    def new_cache(self, num_blocks: int) -> Cache:
        """One layer's zeroed cache, with a pad block beyond `num_blocks` where the back end wants one."""
        cache = caches.allocate(self.config, self.device, num_blocks, self._backend.wants_pad_block)
        self._backend.adopt(cache)
        return cache

    def wrap_cache(self, keys: torch.Tensor, scales: torch.Tensor | None = None, pad_block: int | None = None) -> Cache:
        """Uses a server's tensors in place: keys with their scales, BF16 keys, or vLLM's uint8 pages."""
        cache = caches.wrap(self.config, self.device, keys, scales, pad_block)
        self._backend.adopt(cache)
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
        """Plans a step from the host's lengths, one per request. `seq_lens` includes this step's tokens."""
        arguments = HostArguments(query_lens, seq_lens, block_table, num_tokens, slot_mapping)
        flags = None if prefilling is None else self._checked_flags(prefilling, query_lens, seq_lens)
        if self._validate and self._ranks is not None:
            step = checked_step(self.config, query_lens, seq_lens)
            lengths = {"query_lens": step.query_lens, "seq_lens": step.seq_lens, "prefilling": flags}
            self._require_agreement({**{name: brief(each) for name, each in lengths.items()}, "num_tokens": num_tokens})
        with _inference():
            if self._sharded is None:
                plan = plan_from_host(self._backend, self._identity, *arguments)
            else:
                plan = self._sharded.plan_host(self._identity, arguments, flags)
        if self._validate and isinstance(slot_mapping, torch.Tensor):
            validation.check_slot_mapping(slot_mapping, plan.min_tokens)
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
        """Plans a step from device tensors, within static bounds. `out` is refreshed in place and returned."""
        bounds = num_tokens, max_query_len, max_seq_len
        with _inference():
            plan = plan_from_lengths(
                self._backend, self._identity, query_start_loc, seq_lens, block_table, *bounds, slot_mapping
            )
            if self._validate:
                validation.check_lengths(query_start_loc, seq_lens, *bounds)
                if slot_mapping is not None:
                    validation.check_slot_mapping(slot_mapping, num_tokens)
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
        """Plans a decode step from vllm-gaudi's flat block list: one token for each slot of `slot_mapping`."""
        with _inference():
            plan = plan_from_block_list(
                self._backend, self._identity, block_list, block_groups, block_usage, slot_mapping
            )
        if self._validate:
            validation.check_block_list(self.config, plan.min_tokens, block_list, block_groups, block_usage)
            validation.check_slot_mapping(slot_mapping, plan.min_tokens)
        return plan

    def store(self, plan: Plan, k: torch.Tensor, cache: Cache) -> None:
        """Quantises `k`, [tokens, head_dim], into the cache."""
        tokens, rows = self._arguments.keys(plan, k, cache)
        if rows < tokens:
            k = k[:rows]
        if self._holds_own_tokens or (rows and self._backend.needs_inference_mode):  # ranks without tokens gather too
            with _inference():
                self._backend.store(plan, k, cache)
        elif rows:
            self._backend.store(plan, k, cache)

    def select(
        self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """int32 [tokens, topk]: each token's best key positions within its request, ascending, then -1.

        With head groups, [tokens, groups, topk].
        """
        tokens, rows = self._arguments.queries(plan, q, weights, cache)
        config = self.config
        if config.head_groups is None:
            out = self._arguments.result(out, tokens, config.topk)
        else:
            out = self._arguments.grouped_result(out, tokens, config.head_groups, config.topk)
        if rows == tokens > 0 and not self._backend.needs_inference_mode:
            self._backend.select(plan, q, weights, cache, out)
            return out
        with _inference():
            if rows:
                self._backend.select(plan, _first(rows, q), _first(rows, weights), cache, _first(rows, out))
            if rows < tokens:
                out[rows:].fill_(-1)
        return out

    def scores(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache) -> torch.Tensor:
        """FP32 [tokens, at least the longest row], -inf past a row's end. For inspection: it ignores the budget."""
        tokens, rows = self._arguments.queries(plan, q, weights, cache)
        groups = () if self.config.head_groups is None else (self.config.head_groups,)
        out = torch.full((tokens, *groups, plan.max_keys), -torch.inf, dtype=torch.float32, device=self.device)
        if rows and plan.max_keys:
            with _inference():
                self._backend.scores(plan, _first(rows, q), _first(rows, weights), cache, _first(rows, out))
        return out

    def to_slots(
        self, plan: Plan, indices: torch.Tensor, block_stride: int | None = None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Turns positions into slots, `block * block_stride + offset`. -1 stays -1."""
        rows = self._checked_indices(plan, indices, "topk", self.config.head_groups is not None)
        stride = self._checked_stride(plan, block_stride)
        if indices.ndim == 2:
            out = self._arguments.result(out, *indices.shape)
        else:
            out = self._arguments.grouped_result(out, *indices.shape)
        with _inference():
            if rows and indices.shape[-1]:
                self._backend.to_slots(plan, _first(rows, indices), stride, _first(rows, out))
            if rows < out.shape[0]:
                out[rows:].fill_(-1)
        return out

    def expand_pools(self, plan: Plan, indices: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """int32 [tokens, (topk + 1) * ratio - 1]: the selected pools' tokens, then the unfinished pool's, then -1."""
        config = self._selecting("pools", "expand_pools")
        self._checked_indices(plan, indices, config.topk, False)
        width = config.topk * config.compress_ratio + (config.compress_ratio - 1) * config.select_tail
        out = self._arguments.result(out, indices.shape[0], width)
        with self._formatting(plan):
            seen = _seen_tokens(plan, indices.shape[0])
            pools = torch.where(seen[:, None] > 0, indices, -1)
            out.copy_(outputs.expand_pools(pools, seen, config.compress_ratio, width))
        return out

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
        config = self._selecting("regions", "format_regions")
        self._checked_indices(plan, indices, config.topk, config.head_groups is not None)
        checks.choice("history_only", history_only, (True, False))
        checks.choice("dtype", dtype, checks.INTEGERS)
        width = config.topk
        if num_regions is not None:
            width = min(width, checks.integer("num_regions", num_regions, max(min(plan.max_keys, width), 1)))
        with self._formatting(plan):
            current = outputs.current_regions(_seen_tokens(plan, indices.shape[0]), config.compress_ratio)
            current = current.view(-1, *(1,) * (indices.ndim - 1)).expand(*indices.shape[:-1], 1)
            regions = torch.where(current >= 0, indices[..., :width], -1)
            if not history_only:
                padded = outputs.left_padded(regions.flatten(0, -2), current.flatten())
                regions = padded.view(*indices.shape[:-1], width + 1)
            return regions.to(dtype)

    def list_pages(
        self, plan: Plan, indices: torch.Tensor | None = None, block_stride: int | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """int32 `starts` and `pages`: row i attends `pages[starts[i]:starts[i + 1]]`, its own region last.

        A page is a region's slot. `indices` are one group's, [tokens, topk]. A step with no more regions than `topk`
        needs none, and its list serves every group and layer.
        """
        config = self._selecting("regions", "list_pages")
        if indices is None:
            self._arguments.planned_rows(plan, "indices", checks.INT32_MAX)
            if plan.max_keys > config.topk:
                raise ValueError(
                    f"indices must be given for a step with more than topk ({config.topk}) regions, "
                    f"got None for one with up to {plan.max_keys}"
                )
        rows = plan.padded_tokens if indices is None else self._checked_indices(plan, indices, config.topk, False)
        stride = self._checked_stride(plan, block_stride)
        pages = torch.empty((rows, config.topk + 1), dtype=torch.int32, device=self.device)
        if not rows:
            return pages.new_zeros(1), pages.view(0)
        with self._formatting(plan):
            current = outputs.current_regions(_seen_tokens(plan, rows), config.compress_ratio)
            if indices is None:
                regions = outputs.all_regions(current, config.topk + 1)
            else:
                regions = outputs.right_padded(torch.where(current[:, None] >= 0, _first(rows, indices), -1), current)
            self._backend.to_slots(plan, regions, stride, pages)
            return outputs.compact(regions, pages)

    def _selecting(self, unit: str, method: str) -> IndexerConfig:
        if self.config.selects != unit:
            raise ValueError(f"{method} needs a config with selects={unit!r}, got selects={self.config.selects!r}")
        return self.config

    @contextmanager
    def _formatting(self, plan: Plan) -> Iterator[None]:
        with _inference():
            self._portable.end_graph(plan)
            yield
            self._portable.end_graph(plan)

    def _checked_indices(self, plan: Plan, indices: torch.Tensor, width: int | str, may_have_groups: bool) -> int:
        """How many of their rows the plan describes."""
        grouped = may_have_groups and isinstance(indices, torch.Tensor) and indices.ndim == 3
        shape = ("tokens", self.config.head_groups or 0, width) if grouped else ("tokens", width)
        checks.tensor("indices", indices, shape, (torch.int32,), self.device)
        rows = self._arguments.planned_rows(plan, "indices", indices.shape[0])
        if self._validate:
            validation.check_indices(self.config, plan, _first(rows, indices))
        return rows

    def _checked_stride(self, plan: Plan, block_stride: int | None) -> int:
        page_keys = self.config.page_keys
        widest = (checks.INT32_MAX - page_keys + 1) // max(self._arguments.highest(plan).block, 1)  # slots are int32
        return page_keys if block_stride is None else checks.integer("block_stride", block_stride, page_keys, widest)

    def _checked_flags(self, prefilling: Any, query_lens: HostIntegers, seq_lens: HostIntegers) -> np.ndarray:
        if not self._holds_own_tokens:
            raise ValueError(f"prefilling applies to shard='prefill' or 'prefill+keys', got shard={self.shard!r}")
        flags, requests = np.asarray(prefilling), len(checked_step(self.config, query_lens, seq_lens).seq_lens)
        if flags.shape != (requests,) or (requests and flags.dtype != bool):
            raise ValueError(f"prefilling must hold a bool for each of the {requests} requests, got {prefilling!r}")
        return flags.astype(bool)

    def _rehearse(self, plan: Plan, step: WarmupStep) -> Plan:
        with _inference():
            return self._backend.warmup_plan(plan, step)

    def _require_agreement(self, facts: dict[str, Any]) -> None:
        if self._ranks is not None:
            require_agreement(self._ranks, self.device, facts)


def _seen_tokens(plan: Plan, rows: int) -> torch.Tensor:
    assert plan.seen_tokens is not None
    return torch.nn.functional.pad(plan.seen_tokens, (0, rows - plan.padded_tokens))


def _first(rows: int, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.shape[0] == rows else tensor[:rows]


def _inference() -> AbstractContextManager[Any]:
    """One autograd mode for every call, since compiled programs are keyed by it. A caller's trace keeps its own."""
    return torch.no_grad() if torch.compiler.is_compiling() else torch.inference_mode()
