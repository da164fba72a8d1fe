import itertools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.families.model_config import PRESETS, model_fields
from dsa_indexer.scripts import cli
from dsa_indexer.scripts.replay import engine, workload
from dsa_indexer.scripts.replay.pages import PagePool
from dsa_indexer.scripts.replay.scheduler import Scheduler
from dsa_indexer.scripts.replay.workload import Work
from dsa_indexer.scripts.support.traces import Request

SMALL_MODEL = {"index_n_heads": 4, "index_head_dim": 64, "index_topk": 32, "max_position_embeddings": 1400}
REQUESTS = [(600, 3, [0, 1]), (20, 30, [2]), (2000, 1, [0, 3, 4, 5]), (700, 4, [0, 6]), (530, 2, [7, 8])]


@pytest.fixture
def replay(tmp_path, capsys):
    """Runs the command on a small model, and gives its exit status and output."""

    def replay(*flags, device="cpu", **model):
        (tmp_path / "config.json").write_text(json.dumps({**SMALL_MODEL, **model}))
        status = cli.main(["replay", "--model", str(tmp_path), "--device", device, *map(str, flags)])
        return status, capsys.readouterr()

    return replay


@pytest.fixture
def report(replay):
    def report(*flags, **model):
        status, output = replay("--json", *flags, **model)
        assert status == 0, output.err
        return json.loads(output.out)

    return report


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.jsonl"
    fields = ("input_length", "output_length", "hash_ids")
    path.write_text("".join(json.dumps(dict(zip(fields, request, strict=True))) + "\n" for request in REQUESTS))
    return path


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("flags", "model"),
    [
        ((), {}),
        (("--speculative-tokens", 3, "--cache-dtype", "bf16", "--max-scratch-mb", 4), {}),
        (("--speculative-tokens", 2, "--seed", 5), {"model_type": "deepseek_v4"}),
    ],
)
def test_a_generated_workload_passes(report, device, flags, model):
    result = report("--chunk-size", 300, "--requests", 10, *flags, device=device, **model)
    assert result["config"]["compress_ratio"] == (4 if model else 1)
    assert result["backend"] in result["reason"]
    assert min(result["prefix_hit_tokens"], result["decode_tokens"], result["tokens_per_second"]) > 0
    assert (result["rejected_draft_tokens"] > 0) == bool(flags)
    assert result["checked_rows"] >= result["checked_scored_rows"] >= 10
    assert result["padded_tokens"] >= result["tokens"]
    assert result["scored_pairs"] >= result["causal_pairs"] > 0
    assert 0 < result["peak_scratch_bytes"] <= result["scratch_budget_bytes"]
    assert result["compilations_after_warmup"] == 0


def test_every_token_of_a_trace_is_accounted_for(report, trace):
    flags = "--max-output-tokens", 10, "--requests", 4, "--backend", "reference", "--chunk-size", 100
    result = report("--trace", trace, *flags)
    assert result["requests"] == {
        "available": 5,
        "no_prompt": 0,
        "replayed": 3,
        "too_long": 1,
        "longest_skipped": 2001,
        "not_reached": 1,
        "max_output_tokens": 10,
        "outputs_cut": 1,
        "output_tokens_cut": 20,
        "prompt_tokens_cut": 0,
    }
    assert (result["prefill_tokens"], result["prefix_hit_tokens"]) == (600 + 20 + 700 - 512, 512)
    assert result["decode_tokens"] == 2 + 9 + 3
    # The reference pads nothing, so the plan's own count of pairs must equal ours.
    assert result["scored_pairs"] == result["causal_pairs"] == sum(range(33, 603)) + sum(range(513, 704))


def test_the_text_names_the_flags_that_take_more(replay, report, trace):
    status, output = replay("--trace", trace, "--requests", 4)
    assert status == 0
    for words in ("3 of 5", "the last 1; --requests N", "--max-model-len 2001", "--max-output-tokens all"):
        assert words in output.out
    whole = report("--trace", trace, "--requests", "all", "--max-model-len", "2K", "--max-output-tokens", "all")
    assert (whole["requests"]["replayed"], whole["decode_tokens"]) == (5, 2 + 29 + 0 + 3 + 1)


def test_warmup_comes_first_and_later_compilations_are_counted(monkeypatch):
    events = []
    select = Indexer.select
    monkeypatch.setattr(engine, "warm_up", lambda *_: events.append("warm_up"))
    monkeypatch.setattr(Indexer, "select", lambda *arguments: events.append("select") or select(*arguments))
    indexer = Indexer(IndexerConfig(num_heads=2, head_dim=16, topk=8, max_model_len=64), "cpu")
    indexer.runtime = indexer.runtime._replace(
        traits=indexer.runtime.traits._replace(compiles=True, compilations=events.__len__)
    )
    totals = engine.Replay(indexer, [Request(20, 3)], pages=1, seed=0).run()
    assert events[0] == "warm_up"
    assert totals.compilations_after_warmup == totals.steps == 3


def ignores_a_head(select):
    return lambda self, plan, q, weights, *rest: select(self, plan, q, weights * torch.arange(4).clamp(max=1), *rest)


def errs_in_decode_alone(select):
    def wrong(self, plan, q, weights, *rest):
        return select(self, plan, q, torch.where(plan.rows.decoding[:, None] > 0, -weights, weights), *rest)

    return wrong


def leaves_padding(select):
    return lambda self, plan, *rest: select(self, plan, *rest).masked_fill(plan.request_ids[:, None] < 0, 0)


def loses_one_key(store):
    return lambda self, plan, k, cache: store(self, plan, k * (plan.visible != 17)[:, None], cache)


def never_overwrites(store):
    def wrong(self, plan, k, cache):
        before = [tensor.clone() for tensor in (cache.keys.view(torch.int8), cache.scales)]
        store(self, plan, k, cache)
        written = before[1] != 0
        cache.keys.view(torch.int8)[written], cache.scales[written] = before[0][written], before[1][written]

    return wrong


@pytest.mark.parametrize(
    ("owner", "name", "spoil", "message"),
    [
        (Indexer, "select", ignores_a_head, "is left out"),
        (Indexer, "select", errs_in_decode_alone, "is left out"),
        (Indexer, "select", leaves_padding, "a padding row"),
        (Indexer, "store", loses_one_key, "1 wrong keys"),
        (Indexer, "store", never_overwrites, "wrong keys"),
        (Indexer, "to_slots", lambda _: lambda self, plan, indices: indices, "to_slots disagrees"),
        (PagePool, "find_prefix", lambda find: lambda self, names: find(self, names)[::-1], "wrong keys"),
        (PagePool, "_take_fresh", lambda take: lambda self: take(self) % 8, "wrong keys"),
    ],
)
def test_a_wrong_indexer_or_scheduler_fails_the_replay(replay, trace, monkeypatch, owner, name, spoil, message):
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    status, output = replay("--trace", trace, "--speculative-tokens", 3)
    assert (status, output.out) == (1, "")
    assert message in output.err


def test_bad_input_gives_exit_2(replay, trace):
    for flags, message in (
        (("--trace", trace.with_name("absent.csv")), "absent.csv"),
        (("--trace", trace, "--max-model-len", 10), "--max-model-len 2001"),
        (("--requests", 10_001), "at most 10000 without --trace"),
        (("--max-scratch-mb", "nan"), "max_scratch_mb"),
    ):
        status, output = replay(*flags)
        assert (status, output.out) == (2, "")
        assert message in output.err


@pytest.mark.parametrize("flags", [("--requests", 0), ("--chunk-size", 65537), ("--seed", -1)])
def test_flags_out_of_range_are_refused(replay, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        replay(*flags)
    assert f"{flags[0]}: must be a whole number" in capsys.readouterr().err


@pytest.mark.parametrize(("model", "device"), list(itertools.product(PRESETS, ["cpu", "hpu", "cuda"])))
def test_each_default_workload_scores_chunks_shares_decodes_and_evicts(model, device):
    sizing = workload.sizing_for(device, "cuda" if device == "cuda" else "hpu")
    config = IndexerConfig(**model_fields(model)[0], max_num_batched_tokens=sizing.chunk_size)
    requests = workload.generate(config, sizing, None, seed=0)
    scheduler = Scheduler(config, requests, workload.cache_pages(config, sizing, requests), seed=0)
    chunks = [chunk for step in scheduler.steps() for chunk in step.chunks]
    scored = [chunk for chunk in chunks if workload.causal_pairs(config, chunk.start, chunk.stop)]
    assert any(chunk.prefix_hit for chunk in scored)
    assert any(chunk.decoding for chunk in scored)
    assert any(chunk.start and not chunk.prefix_hit and not chunk.decoding for chunk in scored)
    assert max(chunk.stop for chunk in chunks) > (4000 if device == "cpu" else 128_000)
    assert scheduler.evictions > 0


def test_the_default_portion_stops_at_the_devices_share():
    config, most = IndexerConfig(), Work(flops=1e18, prompt_tokens=1000, output_tokens=100)
    taken, portion = workload.take_portion(config, [Request(400, 1)] * 3 + [Request(1, 1)], None, None, most)
    assert (taken, portion.not_reached) == ([Request(400, 1)] * 2, 2)

    (first,), portion = workload.take_portion(config, [Request(2048, 5, (1, 2, 3, 4)), Request(1, 1)], None, None, most)
    assert 900 < first.prompt_tokens == 2048 - portion.prompt_tokens_cut <= 1000
    assert (first.hash_ids, portion.not_reached) == ((1, 2), 1)


@given(st.sampled_from([1, 2, 4, 32]), st.integers(1, 20), st.integers(0, 300), st.integers(0, 300))
def test_causal_pairs_equal_a_count_row_by_row(ratio, topk, start, tokens):
    visible = [(position + 1) // ratio for position in range(start, start + tokens)]
    config = IndexerConfig(topk=topk, compress_ratio=ratio)
    assert workload.causal_pairs(config, start, start + tokens) == sum(keys for keys in visible if keys > topk)
