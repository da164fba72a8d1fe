"""How much reaches the matmul and `topk`, at DeepSeek V3.2's geometry and the default budget."""

import pytest

from dsa_indexer import Indexer, IndexerConfig
from tests.support.gaudi import steps
from tests.support.gaudi.stand_in import gaudi_stand_in
from tests.support.gaudi.work import Work, without_data, work_of_select

CONTEXT = 131072


def measure(kind, query_lens, seq_lens, topk=2048):
    """The elements that reach `topk` and the pairs that are scored, each for one visible key."""
    config = IndexerConfig(topk=topk, max_num_seqs=max(len(seq_lens), 32), max_scratch_mb=512)
    with gaudi_stand_in():
        indexer = Indexer(config, compile=False)
        plan = steps.make_plan(indexer, kind, query_lens, seq_lens, steps.shuffled_table(config))
        work = work_of_select(indexer, plan)
    assert work.products == config.num_heads * indexer.runtime.scored_pairs(plan)
    visible = int(plan.visible.sum())
    return work.topk_elements / visible, work.products / config.num_heads / visible


@pytest.mark.parametrize("topk", [2048, 512])
@pytest.mark.parametrize(
    ("kind", "query_lens", "seq_lens"),
    [
        ("host", [256], [CONTEXT]),
        ("host", [1], [CONTEXT]),
        ("host", [1] * 32, [CONTEXT - 999 * request for request in range(32)]),
        ("device", [256], [CONTEXT]),
        ("device", [1] * 32, [CONTEXT] * 32),
        ("blocks", [1] * 32, [CONTEXT] * 32),
    ],
)
def test_at_most_half_of_the_visible_keys_reach_topk(kind, query_lens, seq_lens, topk):
    ranked, scored = measure(kind, query_lens, seq_lens, topk)
    assert 0 < ranked <= 0.5
    assert 1 <= scored <= 1.25


@pytest.mark.parametrize(("kind", "requests", "share"), [("host", 32, 0.25), ("blocks", 256, 0.6)])
def test_decode_follows_the_sum_of_lengths(kind, requests, share):
    """A block plan selects for the worst split of its list, so it saves less at `topk` than at the matmul."""
    seq_lens = [4096] * (requests // 2) + [CONTEXT] + [4096] * (requests // 2 - 1)
    padded_to_longest = requests * CONTEXT / sum(seq_lens)
    ranked, scored = measure(kind, [1] * requests, seq_lens)
    ranked_if_all_long, _ = measure(kind, [1] * 32, [CONTEXT] * 32)
    assert scored <= 1.25
    assert ranked <= share * ranked_if_all_long * padded_to_longest


def test_a_decode_over_a_long_block_list_takes_few_operators():
    config = IndexerConfig(max_scratch_mb=512)
    with gaudi_stand_in():
        indexer = Indexer(config, compile=False)
        plan = indexer.plan_from_blocks(*steps.block_list(config, [32768] * 32, steps.shuffled_table(config), 8192))
        with without_data(indexer, 32) as (cache, _, q, weights), Work() as work:
            indexer.to_slots(plan, indexer.select(plan, q, weights, cache))
    assert 0 < work.operators <= 150
    assert 0 < work.topk_calls <= 3
    assert work.eager_operators == []


def test_what_hpu_graphs_keep_after_warm_up():
    """Beside the budget, and for good: each graph's last inputs and its outputs."""
    config = IndexerConfig(max_scratch_mb=512)
    with gaudi_stand_in() as card:
        indexer = Indexer(config)
        every = [
            step.prepare(indexer.plan([], [], steps.ints([[0]]), step.tokens))
            for step in indexer.runtime.warmup([]).steps
        ]
        plans = [plan for plan in every if plan.padded_tokens == 1 or plan.schedule.launches.scored[0][0] == (1, 1)]
        with without_data(indexer, config.max_num_batched_tokens) as (cache, *inputs):
            for plan in plans:
                steps.run_layer(indexer, plan, cache, *(rows[: plan.padded_tokens] for rows in inputs))
    assert 0 < card.kept_bytes <= 320 << 20
