"""Several ranks against one card. Here they are threads; test_process_groups.py has real processes."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.hpu.indexer.numerics import Numerics
from dsa_indexer.reference import top_positions
from dsa_indexer.scripts import rank_share
from dsa_indexer.scripts.support.memory import peak_scratch
from dsa_indexer.sharding.lone_rank import LoneRank
from tests.support import backends
from tests.support.multi_card import SHARDS, STEPS, assert_equal_one_card, on_threads, serve, sharded, small_config

CPU = {"device": "cpu"}
REGIONS = {"selects": "regions", "compress_ratio": 2, "scale_format": "none", "head_groups": 2}


def check(config, where, shard, size, interleave=None, **serving):
    options = {"interleave": interleave} if "keys" in shard else {}
    by_rank = on_threads(size, lambda group: serve(sharded(config, where, group, shard, **options), **serving))
    assert_equal_one_card(by_rank, serve(Indexer(config, **where), **serving), shard)


@pytest.mark.parametrize("where", [backends.HPU_ON_CPU, backends.HPU_ON_GPU, backends.CUDA])
@pytest.mark.parametrize("shard", SHARDS)
def test_three_ranks_that_validate(shard, where):
    check(small_config(), {**where, "validate": True}, shard, 3, interleave=2)


@pytest.mark.parametrize("shard", SHARDS)
@pytest.mark.parametrize(
    ("fields", "size", "serving"),
    [
        ({"max_scratch_mb": 0.125}, 3, {"spare": 5}),  # many rounds
        ({"max_scratch_mb": 0.125}, 3, {"kind": "device", "spare": 2}),
        ({"compress_ratio": 4, "cache_dtype": "bf16", "pad": False}, 2, {}),
        (REGIONS, 2, {}),
    ],
    ids=["small budget", "device plans", "compressed", "regions"],
)
def test_static_programs(shard, fields, size, serving):
    check(small_config(**fields), CPU, shard, size, **serving)


def packed(indexer, blocks):
    config = indexer.config
    memory = torch.zeros((blocks, config.page_bytes + 64), dtype=torch.uint8, device=indexer.device)
    return indexer.wrap_cache(memory[:, 32 : 32 + config.page_bytes].unflatten(1, (config.page_keys, -1)))


@pytest.mark.parametrize("where", [backends.HPU_ON_CPU, *backends.TRITON])
@pytest.mark.parametrize("shard", ["rows", "prefill+keys"])  # the second takes the other modes' paths too
def test_kernels_give_one_cards_bits_from_packed_pages(shard, where):
    check(small_config(topk=1), where, shard, 2, steps=[([4, 3], [4, 3])], exact=False, cache=packed)


@pytest.mark.parametrize("where", [backends.CUDA])
@pytest.mark.parametrize("kind", ["host", "device"])
@pytest.mark.parametrize("shard", SHARDS)
def test_full_size_heads_give_one_cards_bits(shard, kind, where):
    config = IndexerConfig(topk=256, block_size=64, max_model_len=1024, max_num_batched_tokens=1024, max_num_seqs=2)
    check(config, where, shard, 2, steps=[([700, 3], [700, 3]), ([1, 300], [701, 303])], kind=kind, exact=False)


@pytest.mark.parametrize("shard", ["keys", "prefill+keys"])
def test_the_merge_keeps_the_rules_for_nan_and_infinity(shard):
    def spoil(k, q, weights):
        k[1::3, 0] = torch.nan
        k[2::5] = 1e30
        weights[::2] = -1e30  # most of these rows' scores are finite, and some are -inf
        weights[1::7] = torch.nan

    check(small_config(topk=12), {**CPU, "backend": "reference"}, shard, 3, steps=STEPS[:3], spoil=spoil)


@pytest.mark.parametrize("kind", ["host", "device"])
@pytest.mark.parametrize("shard", SHARDS)
def test_every_row_is_the_top_k_of_scores_though_each_tile_shape_rounds_its_own_way(shard, kind, monkeypatch):
    def rounded(numerics, *operands):
        scores = exact(numerics, *operands)
        noise = torch.rand(scores.shape, generator=torch.Generator().manual_seed(hash(scores.shape) % 2**31))
        return scores * (1 + noise * 2**-20)

    def spoil(k, q, weights):
        k[::2] = k[0].clone()  # ties, for the rounding to break
        k[5::11] = torch.nan

    exact, config, serving = Numerics.score, small_config(), {"steps": STEPS[:3], "kind": kind, "spoil": spoil}
    expected = serve(Indexer(config, **CPU), **serving)
    monkeypatch.setattr(Numerics, "score", rounded)
    for own in on_threads(2, lambda group: serve(sharded(config, CPU, group, shard), **serving)):
        for (held, indices, scores, _), (_, _, true_scores, _) in zip(own, expected, strict=True):
            torch.testing.assert_close(scores, true_scores[held], rtol=2**-18, atol=1e-30, equal_nan=True)
            for row, row_scores in zip(indices, scores, strict=True):
                best = top_positions(row_scores[row_scores != -torch.inf], config.topk)
                assert row[row >= 0].tolist() == best.tolist()


@settings(max_examples=20)
@given(
    shard=st.sampled_from(SHARDS),
    size=st.integers(1, 5),
    ratio=st.sampled_from([1, 2]),
    turn=st.sampled_from([1, 2, 4]),
    topk=st.integers(1, 9),
    drafts=st.integers(0, 3),
    counts=st.lists(st.lists(st.integers(0, 21), min_size=3, max_size=3), min_size=1, max_size=3),
)
def test_random_steps(shard, size, ratio, turn, topk, drafts, counts):
    config = small_config(topk=topk, compress_ratio=ratio, num_speculative_tokens=drafts, max_scratch_mb=0.25)
    steps = list(zip(counts, torch.tensor(counts).cumsum(0).tolist(), strict=True))
    check(config, CPU, shard, size, interleave=ratio * turn, steps=steps)


def pairs_by_rank(shard, where, query_lens, seq_lens, size=8):
    config = IndexerConfig(max_model_len=131072)
    table = torch.zeros((len(seq_lens), 1024), dtype=torch.int32)
    indexers = [Indexer(config, **where, group=LoneRank(rank, size), shard=shard) for rank in range(size)]
    one, *ranks = (
        each.runtime.scored_pairs(each.plan(query_lens, seq_lens, table))
        for each in (Indexer(config, **where), *indexers)
    )
    return one, ranks


@pytest.mark.parametrize(
    ("query_lens", "seq_lens"),
    [
        *(([8192], [length]) for length in (8192, 9000, 10240, 16384, 131072)),
        ([7000], [7000]),
        ([6000, 2000, *[1] * 20], [9000, 120000, *[70000] * 20]),
    ],
)
def test_the_busiest_of_eight_ranks_is_near_its_fair_share(query_lens, seq_lens):
    for backend, limit in (("reference", 1.02), ("hpu", 1.1)):  # visible pairs, then whole tiles
        whole, ranks = pairs_by_rank("rows", {**CPU, "backend": backend}, query_lens, seq_lens)
        print(f"{backend}: the busiest rank has {max(ranks) * 8 / whole:.3f} of its share")
        assert 0.99 <= max(ranks) * 8 / whole <= limit


@pytest.mark.parametrize(("query_lens", "seq_lens"), [([1] * 32, [131072] * 32), ([4096], [4096]), ([2048], [2048])])
def test_small_steps_stay_replicated(query_lens, seq_lens):
    whole, ranks = pairs_by_rank("rows", CPU, query_lens, seq_lens)
    assert ranks == [whole] * 8


def test_a_prefill_is_cut_into_two_pieces_a_rank():
    def held(shard, **flags):
        indexers = [sharded(small_config(pad=False), CPU, LoneRank(rank, 2), shard) for rank in range(2)]
        table = torch.zeros((3, 8), dtype=torch.int32)
        return [each.plan([7, 1, 3], [7, 9, 3], table, **flags).token_indices.tolist() for each in indexers]

    assert held("prefill") == [[7, 0, 1, 6, 8, -1], [2, 3, 4, 5, 9, 10]]
    assert held("prefill+keys") == [[7, 0, 1, 6, 8, 9, 10, -1], [7, 2, 3, 4, 5, 8, 9, 10]]
    assert held("prefill", prefilling=[True, False, False]) == [[7, 0, 1, 6, -1, -1, -1], [8, 9, 10, 2, 3, 4, 5]]


@pytest.mark.parametrize("where", [backends.HPU_ON_CPU, backends.CUDA])
@pytest.mark.parametrize("shard", SHARDS)
def test_what_ranks_exchange_counts_against_the_budget(shard, where):
    limits = {"max_model_len": 16384, "max_num_batched_tokens": 512, "max_scratch_mb": 4}
    indexer = sharded(IndexerConfig(num_heads=2, head_dim=32, topk=256, **limits), where, LoneRank(0, 8), shard)
    cache, plan = indexer.new_cache(1), indexer.plan([500, 1], [16384] * 2, torch.zeros((2, 128), dtype=torch.int32))
    q = torch.randn(plan.padded_tokens, 2, 32, device=indexer.device)
    weights, out = q[..., 0].clone(), torch.empty((len(q), 256), dtype=torch.int32, device=indexer.device)
    assert 0 < peak_scratch(indexer, lambda: indexer.select(plan, q, weights, cache, out)) <= 4 << 20


@pytest.mark.parametrize("shard", SHARDS)
def test_too_small_a_budget_is_told_one_that_works(shard):
    budget = 0.01
    for _ in range(5):  # each part of the budget has its own least size
        try:
            sharded(IndexerConfig(max_scratch_mb=budget), CPU, LoneRank(0, 8), shard)
        except ValueError as error:
            needed = float(re.search(r"max_scratch_mb must be at least ([\d.]+)", str(error))[1])
            assert needed > budget
            budget = needed
        else:
            break
    assert budget > 0.01
    sharded(IndexerConfig(max_scratch_mb=budget), CPU, LoneRank(0, 8), shard)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "rows", "group": None}, "shard='rows' needs a process group"),
        ({"shard": "rows", "group": 3}, "group must be a torch.distributed ProcessGroup"),
        ({}, "shard must be one of 'rows', 'keys', 'prefill', 'prefill[+]keys', got None"),
        ({"shard": "rows", "interleave": 2}, "interleave applies to shard='keys' or"),
        ({"shard": "keys", "min_saved_pairs": 0}, "min_saved_pairs applies to shard='rows', got shard='keys'"),
        ({"shard": "keys", "interleave": 1}, r"interleave must be a multiple of compress_ratio \(2\) .* got 1"),
        ({"shard": "keys", "interleave": 6}, r"that divides block_size \(8\), got 6"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Indexer(small_config(compress_ratio=2), "cpu", **{"group": LoneRank(0, 2), **options})


def test_bad_plans():
    keys, prefill = (sharded(small_config(), CPU, LoneRank(0, 2), shard) for shard in ("keys", "prefill"))
    one, table = torch.ones(1, dtype=torch.int32), torch.zeros((1, 8), dtype=torch.int32)
    with pytest.raises(ValueError, match="plan_from_blocks cannot serve sharded keys"):
        keys.plan_from_blocks(one, one - 1, one, one)
    with pytest.raises(ValueError, match="prefilling applies to shard='prefill'"):
        keys.plan([1], [1], table, prefilling=[True])
    with pytest.raises(ValueError, match="prefilling must hold a bool for each of the 1 requests"):
        prefill.plan([1], [1], table, prefilling=[1])
    with pytest.raises(ValueError, match="num_tokens must be between 4 and"):
        prefill.plan([8], [8], table, num_tokens=3)
    with pytest.raises(ValueError, match="plan must come from"):
        keys.store(prefill.plan([1], [1], table), torch.zeros(1, 16), keys.new_cache(1))


def test_one_ranks_share_can_be_timed_alone(tmp_path, capsys, monkeypatch):
    (tmp_path / "config.json").write_text('{"index_n_heads": 2, "index_head_dim": 16, "index_topk": 8}')
    monkeypatch.setattr(rank_share.timing, "MOST_REPEATS", 3)
    rank_share.main(["--model", str(tmp_path), "--context", "512", "--chunk-size", "32", "--decodes", "2"])
    header, _, *rows = capsys.readouterr().out.splitlines()
    assert "Projected" in header
    assert [row.split(" | ")[1] for row in rows] == [*SHARDS, "keys", "prefill"]
