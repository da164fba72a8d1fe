"""The budget and the warmup of prefill and decode context parallelism together. These need no vLLM."""

from unittest import mock

import pytest

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.integrations.vllm import adapter
from dsa_indexer.integrations.vllm.cut_prefills import CutPrefills
from dsa_indexer.sharding.lone_rank import LoneRank


def make(max_model_len):
    config = IndexerConfig(block_size=64, max_model_len=max_model_len, max_scratch_mb=512)
    sharded = Indexer(config, "cpu", group=LoneRank(0, 8), shard="keys")
    return sharded, CutPrefills(sharded, {"group": LoneRank(0, 2), "shard": "rows"})


def test_a_million_gathered_keys_fit_the_default_budget_beside_the_scratch_and_the_exchange():
    sharded, cut = make(1 << 20)
    plan = sharded.plan([], [], cut._context.table)
    gathered = sum(tensor.nbytes for tensor in cut._context.new_cache(plan, sharded.new_cache(1)).tensors)
    scratch = max(each._sharded.inner.budget.bytes for each in (sharded, cut.indexer))
    exchange = cut.indexer.runtime.budget.bytes - cut.indexer._sharded.inner.budget.bytes
    assert 132 << 20 <= gathered <= (512 << 20) - scratch - exchange
    with pytest.raises(ValueError, match="max_scratch_mb must be at least"):
        make(5 << 18)


def test_both_indexers_are_warmed_on_the_layouts_they_meet():
    sharded, cut = make(4096)
    sharded.backend = "cuda"  # the adapter warms no other
    with mock.patch.object(adapter, "warm_up") as warm_up:
        adapter.Adapter(sharded, cut).prepare()
    warmed = [(indexer, len(cache.tensors)) for (indexer, cache), _ in warm_up.call_args_list]
    assert warmed == [(sharded, 1), (cut.indexer, 2)]
