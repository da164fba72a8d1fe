"""The `Indexer`'s arguments for several cards."""

from typing import Any, NamedTuple

from dsa_indexer import checks
from dsa_indexer.budget import Budget
from dsa_indexer.config import IndexerConfig
from dsa_indexer.sharding.base import Context, Sharded
from dsa_indexer.sharding.by_keys import KeySharded
from dsa_indexer.sharding.by_prefill import PrefillSharded
from dsa_indexer.sharding.by_rows import RowSharded

SHARDS = ("rows", "keys", "prefill", "prefill+keys")
NEED_WHOLE_ROWS = ("first_keys", "recent_keys", "candidate_topk_blocks")
MIN_SAVED_PAIRS = 1 << 24  # about 0.3 ms of an H100 at 64 heads


class ShardOptions(NamedTuple):
    shard: Any
    interleave: Any
    min_saved_pairs: Any

    def check(self, config: IndexerConfig, has_group: bool) -> None:
        if has_group:
            checks.choice("shard", self.shard, SHARDS)
        elif self.shard is not None:
            raise ValueError(f"shard={self.shard!r} needs a process group, got group=None")
        for name, shards in (("interleave", ("keys", "prefill+keys")), ("min_saved_pairs", ("rows",))):
            if getattr(self, name) is not None and self.shard not in shards:
                raise ValueError(f"{name} applies to shard={' or '.join(map(repr, shards))}, got shard={self.shard!r}")
        for name in NEED_WHOLE_ROWS if self.shard in ("keys", "prefill+keys") else ():
            if value := getattr(config, name):
                raise ValueError(
                    f"{name}={value} needs all of a request's keys on one rank, so shard must be 'rows' or 'prefill', "
                    f"got {self.shard!r}"
                )
        if self.min_saved_pairs is not None:
            checks.integer("min_saved_pairs", self.min_saved_pairs, 0, None)
        if self.interleave is not None:
            tokens = checks.integer("interleave", self.interleave, 1)
            if tokens % config.compress_ratio or config.block_size % tokens:
                raise ValueError(
                    f"interleave must be a multiple of compress_ratio ({config.compress_ratio}) "
                    f"that divides block_size ({config.block_size}), got {tokens}"
                )

    def create(self, config: IndexerConfig, budget: Budget, context: Context) -> Sharded | None:
        """None where a single rank has nothing to share."""
        alone, interleave = context.ranks.size == 1, int(self.interleave or config.compress_ratio)
        if self.shard in ("prefill", "prefill+keys"):
            return PrefillSharded(config, budget, context, None if alone or self.shard == "prefill" else interleave)
        if alone:
            return None
        if self.shard == "keys":
            return KeySharded(config, budget, context, interleave)
        return RowSharded(
            config, budget, context, MIN_SAVED_PAIRS if self.min_saved_pairs is None else self.min_saved_pairs
        )
