"""Warmup reaches every shape that a step can, in few graphs that pad little."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.utils import counters

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.planning.host import checked_step
from dsa_indexer.scripts.replay.engine import Replay
from dsa_indexer.scripts.replay.scheduler import Scheduler
from dsa_indexer.scripts.support.scene import Scene
from dsa_indexer.scripts.support.traces import read_trace
from dsa_indexer.warmup import server_buckets, warm_up
from dsa_indexer.warmup.server_buckets import BucketSet
from dsa_indexer.warmup.totals import totals_to_warm
from tests.support.gaudi import steps
from tests.support.gaudi.stand_in import gaudi_stand_in
from tests.support.paths import TRACES

MOONCAKE, AZURE = TRACES / "mooncake_conversation.jsonl", TRACES / "azure_conversation.csv"


class Warmed:
    """The shapes that warmup runs, read off its own steps."""

    def __init__(self, config):
        indexer = Indexer(config, "cpu", compile=True)
        self.config, self.backend = config, indexer._backend
        empty = indexer.plan([], [], torch.zeros((0, 0), dtype=torch.int32))
        steps = indexer.runtime.warmup([]).steps
        warmup = [(step.tokens, step.prepare(empty).schedule.launches.scored) for step in steps]
        self.totals = {tokens for tokens, _ in warmup}
        self.copies = {(tokens, shape) for tokens, tiles in warmup for shape, _ in tiles}
        self.sweeps = {(shape, span) for _, tiles in warmup for shape, spans in tiles for span in spans}

    def check(self, query_lens, seq_lens):
        """Returns the pairs that the step scores."""
        total = self.backend.traits.padding.tokens(sum(query_lens))
        tiles = self.backend.schedule(checked_step(self.config, query_lens, seq_lens)).launches.scored
        assert total in self.totals
        for shape, spans in set(tiles):
            assert (total, shape) in self.copies
            assert {(shape, span) for span in spans} <= self.sweeps
        return sum(shape.requests * shape.rows * sum(spans) for shape, spans in tiles)


def test_every_step_within_small_limits():
    limits = {"max_num_batched_tokens": 9, "max_num_seqs": 2, "num_speculative_tokens": 1}
    warmed = Warmed(steps.small_config(**limits, topk=2, max_model_len=12, block_size=1))
    requests = [(rows, length) for length in range(13) for rows in range(min(length, 9) + 1)]
    for first, second in itertools.product(requests, repeat=2):
        if first[0] + second[0] <= 9:
            warmed.check(*zip(first, second, strict=True))


def test_every_batch_and_length_up_to_4_by_1300():
    warmed = Warmed(steps.small_config(max_model_len=1300, max_num_batched_tokens=5200))
    for batch, length in itertools.product(range(1, 5), range(1, 1301)):
        warmed.check([length] * batch, [length] * batch)
        warmed.check([1] * batch, [length] * batch)


@settings(max_examples=150)
@given(st.randoms(use_true_random=True))
def test_random_steps_within_large_limits(rng):
    config = IndexerConfig(
        max_model_len=rng.choice((131072, 163840, 1 << 20)),
        max_num_batched_tokens=rng.choice((2048, 5000, 8192)),
        max_num_seqs=rng.choice((21, 32, 256)),
        num_speculative_tokens=rng.choice((0, 1, 3)),
        compress_ratio=rng.choice((1, 4)),
        max_scratch_mb=rng.choice((64, 512)),
    )
    warmed = Warmed(config)
    for _ in range(5):
        prefills = rng.randint(0, 4)
        decodes = [
            rng.randint(1, 1 + config.num_speculative_tokens) for _ in range(rng.randint(0, config.max_num_seqs - 4))
        ]
        left = config.max_num_batched_tokens - sum(decodes)
        query_lens = decodes + [
            rng.choice((left // prefills, rng.randint(1, left // prefills))) for _ in range(prefills)
        ]
        warmed.check(
            query_lens, [rng.randint(rows, max(rows, config.max_model_len >> rng.randint(0, 8))) for rows in query_lens]
        )


def test_at_most_100_graphs_and_hardly_more_at_1m():
    at_128k, at_1m = (
        Warmed(IndexerConfig(max_model_len=length)).backend.warmup([]).graphs for length in (1 << 17, 1 << 20)
    )
    assert 0 < at_128k <= 100
    assert at_1m <= 1.5 * at_128k


@pytest.mark.slow
def test_the_count_comes_first_and_is_the_compilers_own(capsys):
    torch._dynamo.reset()
    with gaudi_stand_in(mode="compile"):
        indexer = Indexer(steps.small_config(max_model_len=2048, max_num_batched_tokens=16))
        before = counters["stats"]["unique_graphs"]
        warm_up(indexer, indexer.new_cache(1), buckets=[5, 40])
    compiled = counters["stats"]["unique_graphs"] - before
    assert capsys.readouterr().err.startswith(f"dsa-indexer: warming {compiled} graphs")


def test_a_servers_buckets_in_each_form(tmp_path, monkeypatch):
    tuples = [(1, 24, 0), (2, 24, 4), (3, 1, 8)]
    (tmp_path / "buckets.txt").write_text("\n".join(map(str, tuples)))
    monkeypatch.setattr(server_buckets, "installed_manager_buckets", lambda limits: BucketSet.from_tuples(tuples))
    config = steps.small_config(num_speculative_tokens=1)
    for form in (tuples, tmp_path / "buckets.txt", str(tmp_path / "buckets.txt"), "installed", iter([48, 3, 6, 24, 3])):
        assert totals_to_warm(config, form) == [3, 6, 24, 48]
    with pytest.raises(ValueError, match="a bucket's tokens must be between 1 and"):
        totals_to_warm(config, [(65536, 65536, 0)])


def test_a_small_cache_with_shared_pages_is_enough():
    with gaudi_stand_in():
        indexer = Indexer(steps.small_config(max_model_len=128, max_num_seqs=8))
        scene = Scene(indexer, [128], cache=indexer.new_cache(16)).fill()
        warm_up(indexer, scene.cache, progress=False)
        scene.table, scene.seq_lens, scene.keys = scene.table.repeat(8, 1), [128] * 8, scene.keys * 8
        scene.check_step("host", [1] * 8)


def test_chunks_off_the_grid_give_the_unchunked_result():
    config = steps.small_config(topk=8, block_size=128, max_model_len=1500, max_num_batched_tokens=1500)
    scene, warmed = Scene(Indexer(config, "cpu"), [1500]), Warmed(config)
    scene.fill([scene.random(1500, 16).round()])  # whole numbers score exactly in any tile
    q, weights = (tensor.round() for tensor in scene.queries(1500))
    whole = scene.indexer.select(scene.plan("host", [1500]), q, weights, scene.cache)
    for first in range(384, 1500, 512):
        rows = slice(first, min(first + 512, 1500))
        warmed.check([rows.stop - first], [rows.stop])
        plan = scene.indexer.plan([rows.stop - first], [rows.stop], scene.table)
        assert torch.equal(scene.indexer.select(plan, q[rows], weights[rows], scene.cache), whole[rows])


@pytest.mark.skipif(not MOONCAKE.exists(), reason="needs the Mooncake trace")
def test_padded_pairs_on_the_mooncake_trace():
    warmed = Warmed(IndexerConfig())
    requests = [each for each in read_trace(MOONCAKE).requests if each.prompt_tokens + each.output_tokens <= 131072]
    scored = needed = 0
    for step in Scheduler(warmed.config, requests[:400], 16384, 0).steps():
        scored += warmed.check(step.query_lens, step.seq_lens)
        rows, lengths = np.array(step.query_lens), np.array(step.seq_lens)
        rows = np.clip(lengths - warmed.config.topk, 0, rows)  # a row that sees at most top-k keys needs no scores
        needed += int((rows * (2 * lengths - rows + 1) // 2).sum())
    assert needed <= scored <= 1.15 * needed


@pytest.mark.skipif(not TRACES.exists(), reason="needs the Mooncake and Azure traces")
@pytest.mark.parametrize(("trace", "requests"), [(MOONCAKE, 4), (AZURE, 30)], ids=["mooncake", "azure"])
def test_a_replay_compiles_nothing(trace, requests):
    config = steps.small_config(
        num_heads=1, max_model_len=8192, max_num_batched_tokens=300, max_num_seqs=8, block_size=128, max_scratch_mb=64
    )
    served = [each._replace(output_tokens=5) for each in read_trace(trace).requests[:requests]]
    with gaudi_stand_in():
        totals = Replay(Indexer(config), served, pages=256, seed=0).run()
    assert (totals.compilations_after_warmup, totals.checked_scored_rows > 0) == (0, True)


def test_pad_false_pads_nothing_but_the_last_page():
    indexer = Indexer(steps.small_config(pad=False, max_num_batched_tokens=64, max_scratch_mb=0.5), "cpu")
    scene = Scene(indexer, [3000, 1600, 320]).fill()
    plan = scene.plan("host", [3, 1, 3])
    assert plan.padded_tokens == 7
    assert indexer.runtime.scored_pairs(plan) == 3 * 3008 + 1600 + 3 * 320
    scene.check_step("host", [37, 1, 1])
    with pytest.raises(ValueError, match="needs pad=True"):
        Indexer(indexer.config, "cpu", compile=True)
