"""Every row lands in exactly one tile, whose spans reach all the keys that the row sees."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.config import max_blocks
from tests.support.gaudi import steps


@st.composite
def full_steps(draw):
    """Steps that press on the config's limits, where the tile_table is fullest."""
    rng = draw(st.randoms(use_true_random=True))
    tokens = rng.choice((1, 3, 17, 64, 600))
    config = steps.small_config(
        num_heads=rng.choice((1, 64)),
        topk=rng.choice((1, 100, 2048)),
        compress_ratio=rng.choice((1, 1, 4, 16)),
        max_model_len=rng.choice((700, 5000, 40000)),
        max_num_batched_tokens=tokens,
        max_num_seqs=rng.choice((1, 3, 40, 65, 300)),
        num_speculative_tokens=min(rng.choice((0, 1, 5, 300)), tokens - 1),
        max_scratch_mb=rng.choice((1.5, 8, 512)),
    )
    left, query_lens = config.max_num_batched_tokens, []
    usual = rng.choice((1, 2, 5, 17, 65, 257))
    for _ in range(rng.choice((config.max_num_seqs, rng.randint(1, config.max_num_seqs)))):
        query_lens.append(min(rng.choice((usual, usual, usual, 0, rng.randint(0, usual))), left))
        left -= query_lens[-1]
    query_lens[rng.randrange(len(query_lens))] += rng.choice((0, left))
    shift = rng.choice((0, 3, 9))
    seq_lens = [max(config.max_model_len >> rng.randint(0, shift), tokens) for tokens in query_lens]
    seq_lens[rng.randrange(len(seq_lens))] *= rng.choice((0, 1))
    return config, query_lens, seq_lens


@settings(max_examples=300)
@given(full_steps(), st.sampled_from(steps.KINDS))
def test_tiles_cover_every_row_once(step, kind):
    config, query_lens, seq_lens = step
    if kind == "blocks":
        seq_lens = seq_lens[:20]
    indexer = Indexer(config, "cpu")
    table = torch.zeros((len(seq_lens), max_blocks(config)), dtype=torch.int32)
    plan = steps.make_plan(indexer, kind, query_lens, seq_lens, table)
    tiles, tile_table = plan.schedule.launches, plan.schedule.tensors[0].tolist()
    visible, request_ids = plan.visible.numpy(), plan.request_ids.numpy()
    buckets = indexer._backend.buckets
    if tiles.whole:
        (((_, rows), _),) = tiles.scored + tiles.unscored
        tile_table = [(line * rows, rows, request) for line, (request,) in enumerate(tile_table)]

    covered, cursor = np.zeros_like(visible), 0
    for number, (shape, spans) in enumerate((*tiles.scored, *tiles.unscored)):
        assert cursor + shape.requests <= len(tile_table)
        if kind == "host":
            assert set(spans) <= set(buckets.spans[shape])
        if not tiles.by_block:
            assert all(buckets.footprint.least_bytes(shape, span) <= indexer.runtime.budget.bytes for span in spans)
        for first, tokens, request in tile_table[cursor : cursor + shape.requests]:
            rows = slice(first, first + tokens)
            covered[rows] += 1
            assert tokens <= shape.rows
            assert visible[rows].max(initial=0) <= (sum(spans) if number < len(tiles.scored) else config.topk)
            assert (request_ids[rows][visible[rows] > 0] == request).all()
        cursor += shape.requests
    assert (covered <= 1).all()
    assert covered[visible > 0].all()


def test_a_host_plans_table_follows_the_step_and_not_the_limits():
    config = IndexerConfig(max_num_seqs=1024, max_model_len=1 << 24, block_size=128)
    indexer = Indexer(config, "cpu")
    assert indexer.plan([1], [1], torch.zeros((1, 1), dtype=torch.int32)).block_table.nbytes <= 4 << 20
    longest = indexer.plan([1], [1 << 24], torch.zeros((1, 1 << 17), dtype=torch.int32))
    assert longest.block_table.nbytes <= 4 << 20
    assert len(indexer._backend.buckets.table_shapes) <= 10
