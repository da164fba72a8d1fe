"""shard="keys": every rank has all tokens and its turns of the keys. Each selects among its own; a merge follows."""

from dataclasses import replace

import numpy as np
import torch

from dsa_indexer.backend import WarmupStep
from dsa_indexer.cache import Cache, split_views, unit_scales
from dsa_indexer.config import IndexerConfig, decode_tokens, derived, has_scales, with_budget_share
from dsa_indexer.intmath import round_up
from dsa_indexer.planning.plan import BlockStep, DeviceStep, HostStep, Plan, Rows, Schedule
from dsa_indexer.planning.rows import floor_div, iota, take, visible_keys
from dsa_indexer.sharding import merge
from dsa_indexer.sharding.base import Context, Sharded, how_many_fit, list_keys, query_bytes
from dsa_indexer.sharding.key_shard import KeyShard

EXCHANGE_SHARE = 1 / 2
INDEX_BYTES = 72  # for each candidate: its block, offset and score, with their temporaries
LOCAL_ONLY, LISTED, MERGED = "local only", "listed", "merged"  # what a warmup step runs


class KeySharded(Sharded):
    def __init__(self, config: IndexerConfig, context: Context, interleave: int) -> None:
        size = context.ranks.size
        # To the back end a shard is a cache compressed `size` times more. The first rank's turn puts it a little ahead.
        self._lead = interleave * (size - 1)
        ratio = config.compress_ratio * size
        local = derived(
            with_budget_share(config, 1 - EXCHANGE_SHARE),
            compress_ratio=ratio,
            block_size=config.block_size * size,
            max_model_len=max(config.max_model_len + self._lead, (config.topk + 1) * ratio),
        )
        super().__init__(config, context.make_backend(local), context)
        self.key_shard = KeyShard(size, context.ranks.rank, interleave)
        self._keys = self.key_shard.in_keys(config)
        self._width = round_up(config.topk, config.page_keys)
        rescoring = self._width * (config.page_bytes // config.page_keys + INDEX_BYTES) + query_bytes(config)
        row_bytes = max(rescoring, merge.merge_bytes(config.topk, size))
        self._room = how_many_fit(self.inner, config, EXCHANGE_SHARE, row_bytes, 1)

    def schedule_host(self, step: HostStep) -> Schedule:
        return self.inner.schedule_host(step._replace(seq_lens=np.where(step.seq_lens, step.seq_lens + self._lead, 0)))

    def schedule_device(self, step: DeviceStep) -> Schedule:
        return self.inner.schedule_device(step._replace(max_keys=self._keys.most(step.max_keys)))

    def schedule_blocks(self, step: BlockStep) -> Schedule:
        raise ValueError("plan_from_blocks cannot serve sharded keys, as a block list gives no whole lengths")

    def select(
        self,
        plan: Plan,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: Cache,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
    ) -> None:
        if plan.max_keys <= self.config.topk and scores_out is None:
            self.portable.end_graph(plan)
            list_keys(self._visible_in_all(plan), out)
            self.portable.end_graph(plan)
            return
        self.inner.select(plan, q, weights, cache, out, scores_out)
        for rows in () if plan.exchange == LOCAL_ONLY else self._rounds(plan):
            self._merge(plan, rows, q, weights, cache, out, scores_out)
            self.portable.end_graph(plan)

    def scores(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
        rows, width = out.shape[0], self._keys.most(out.shape[1])
        local = torch.full((plan.padded_tokens, width), -torch.inf, dtype=out.dtype, device=self.device)
        self.inner.scores(plan, q, weights, cache, local[:rows])
        if self.name == "hpu" and plan.max_keys > self.config.topk:  # elsewhere a second scoring gives the same bits
            best = torch.empty((rows, self.config.topk), dtype=torch.int32, device=self.device)
            self.inner.select(plan, q, weights, cache, best, None)
            for some in self._rounds(plan):
                local[some] = merge.as_ranked(local[some], *self._candidates(plan, some, q, weights, cache, best))
        by_rank = self.ranks.gather(local).unflatten(0, (self.ranks.size, -1)).transpose(0, 1).flatten(1)
        position = iota(out.shape[1], out)
        out.copy_(by_rank[:rows].index_select(1, self._keys.owner(position) * width + self._keys.to_local(position)))

    def to_slots(self, plan: Plan, indices: torch.Tensor, block_stride: int, out: torch.Tensor) -> None:
        self.portable.end_graph(plan)
        positions = indices.clamp(min=0)
        own = (indices >= 0) & (self._keys.owner(positions) == self.ranks.rank)
        self.inner.to_slots(plan, torch.where(own, self._keys.to_local(positions), -1), block_stride, out)

    def warmup_steps(self, token_totals: list[int]) -> list[WarmupStep]:
        steps = self.inner.warmup_steps(token_totals)
        return [step._replace(variant=LOCAL_ONLY) for step in steps] + [
            WarmupStep(total, self.empty_schedule(), variant == MERGED, variant=variant)
            for total in sorted({step.tokens for step in steps})
            for variant in (LISTED, MERGED)
        ]

    def warmup_plan(self, plan: Plan, step: WarmupStep) -> Plan:
        return replace(
            plan,
            schedule=step.schedule,
            max_query_len=decode_tokens(self.config) + 1,
            max_keys=0 if step.variant == LISTED else self.config.topk + 1,
            exchange=step.variant,
        )

    def _visible_in_all(self, plan: Plan, rows: slice = slice(None)) -> torch.Tensor:
        assert plan.seen_tokens is not None
        return visible_keys(self.config, KeyShard(), plan.seen_tokens[rows])

    def _rounds(self, plan: Plan) -> list[slice]:
        """They follow the plan, not the tensors, so that every rank's collectives have the same shapes."""
        rows = plan.padded_tokens
        return [slice(first, min(first + self._room, rows)) for first in range(0, rows, self._room)]

    def _candidates(
        self, plan: Plan, rows: slice, q: torch.Tensor, weights: torch.Tensor, cache: Cache, best: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """These rows of the rank's own selection, and their scores."""
        source = (iota(rows.stop - rows.start, best) + rows.start).clamp(max=best.shape[0] - 1)
        local = torch.where(plan.request_ids[rows, None] >= 0, best.index_select(0, source), -1)
        q, weights = q.index_select(0, source), weights.index_select(0, source)
        return local, self._rescore(plan, rows, local, q, weights, cache)

    def _merge(
        self,
        plan: Plan,
        rows: slice,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: Cache,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
    ) -> None:
        """Replaces these rows' local positions in `out` by the best of all ranks."""
        local, scores = self._candidates(plan, rows, q, weights, cache, out)
        positions = torch.where(local >= 0, self._keys.to_global(local.clamp(min=0)), -1)
        own = merge.candidates(scores, positions)
        target, gathered = out[rows], self.ranks.gather(own)
        best = merge.best_positions(gathered, self._visible_in_all(plan, rows) <= self.config.topk)
        target.copy_(best[: target.shape[0]])
        if scores_out is not None:
            scores_out[rows].copy_(merge.scores_of(best, gathered, self._keys)[: target.shape[0]])

    def _rescore(
        self, plan: Plan, rows: slice, local: torch.Tensor, q: torch.Tensor, weights: torch.Tensor, cache: Cache
    ) -> torch.Tensor:
        """A back end's `select` gives no scores, so each row's candidates become a request of their own to score."""
        config, (count, topk) = self.config, local.shape
        positions = torch.nn.functional.pad(local.clamp(min=0), (0, self._width - topk))
        columns = floor_div(positions, config.page_keys)
        entries = plan.request_ids[rows, None].clamp(min=0) * plan.block_table.shape[1] + columns
        blocks = take(plan.block_table, entries.clamp(max=plan.block_table.numel() - 1))
        copy = self._copy_keys(cache, blocks.view(-1), (positions - columns * config.page_keys).view(-1))
        request, longest = iota(count, local), min(plan.max_query_len, decode_tokens(config) + 1)
        visible = (local >= 0).int().sum(1, dtype=torch.int32)
        own = replace(
            plan,
            kind="device",
            min_tokens=count,
            max_query_len=longest,
            max_keys=topk,
            rows=Rows(request, visible, plan.slots[rows], plan.rows.decoding[rows]),
            block_table=iota(copy.num_blocks, local).view(count, -1),
            schedule=self.inner.schedule_device(DeviceStep(iota(count + 1, local), count, longest, topk)),
        )
        scores = torch.full((count, topk), -torch.inf, dtype=torch.float32, device=self.device)
        self.inner.scores(own, q, weights, copy, scores)
        return scores

    def _copy_keys(self, cache: Cache, blocks: torch.Tensor, offsets: torch.Tensor) -> Cache:
        config = self.config
        keys, scales = split_views(config, cache.tensors)  # compilers mishandle two views of one written tensor
        blocks = blocks.clamp(0, keys.shape[0] - 1)

        def copied(pages: torch.Tensor) -> torch.Tensor:
            if pages.is_contiguous():
                chosen = pages.flatten(0, 1).index_select(0, blocks * config.page_keys + offsets)
            else:  # indexing moves an element at a time, so it gets words where vLLM's layout aligns them
                in_words = pages is keys and has_scales(config) and len(cache.tensors) == 1 and config.head_dim % 4 == 0
                chosen = (pages.view(torch.int32) if in_words else pages)[blocks, offsets].view(pages.dtype)
            return chosen.unflatten(0, (-1, config.page_keys))

        own_keys = copied(keys)
        if config.cache_dtype == "bf16":
            return Cache((own_keys,), own_keys.shape[0], None, own_keys, None)
        own_scales = unit_scales(own_keys) if scales is None else copied(scales)
        return Cache((own_keys, own_scales), own_keys.shape[0], None, own_keys, own_scales)
