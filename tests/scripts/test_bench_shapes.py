"""The benchmark's steps, and its use of the peers, against stand-ins written from their documentation."""

import contextlib
import itertools
import json
import statistics
from types import SimpleNamespace

import pytest
import torch

from dsa_indexer import Indexer, Plan
from dsa_indexer.hpu.attention import masks
from dsa_indexer.scripts.bench import host_costs, layer, peers, serving, shapes
from dsa_indexer.scripts.bench.shapes import Shape
from dsa_indexer.scripts.bench.workloads import Workload
from dsa_indexer.scripts.cli import main
from dsa_indexer.scripts.support import timing
from dsa_indexer.scripts.support.scene import Scene
from dsa_indexer.scripts.support.traces import read_trace

JUNK = 1e30


def dense_logits(q, keys, weights, starts, ends, masked):
    scores = (weights[:, :, None] * (q.float() @ keys[0].float().T).relu()).sum(1) * keys[1]
    column = torch.arange(scores.shape[1])
    return scores.masked_fill((column < starts[:, None]) | (column >= ends[:, None]), -torch.inf if masked else JUNK)


def paged_logits(q, pages, weights, lengths, table, schedule, longest):
    rows = []
    for own_q, own_weights, ends, blocks in zip(q, weights.view(q.shape[:3]), lengths, table, strict=True):
        values, scales = pages[blocks].flatten(1).split([64 * 128, 64 * 4], 1)
        keys = values.reshape(-1, 128).view(q.dtype), scales.flatten().view(torch.float32)
        scores = dense_logits(own_q, keys, own_weights, 0 * ends, ends, False)
        rows.append(torch.nn.functional.pad(scores, (0, longest - scores.shape[1]), value=JUNK))
    return torch.cat(rows)


def ragged_topk(scores, lengths, *, out_indices, row_starts=None, out_offsets=None):
    for row, length in enumerate(lengths.tolist()):
        start, count = 0 if row_starts is None else row_starts[row], min(length, out_indices.shape[1])
        out_indices[row] = -1
        out_indices[row, :count] = scores[row, start : start + length].topk(count).indices


@pytest.mark.parametrize("contender", [peers.with_topk, peers.with_sglang])
@pytest.mark.parametrize("ratio", [1, 4])
def test_peers_are_driven_to_right_results(contender, ratio, monkeypatch):
    deep_gemm = SimpleNamespace(
        fp8_mqa_logits=dense_logits,
        fp8_paged_mqa_logits=paged_logits,
        get_paged_mqa_logits_metadata=lambda *_: None,
        get_num_sms=lambda: 1,
    )
    sglang = SimpleNamespace(
        plan_topk_v2=lambda lengths: None,
        topk_transform_ragged_v2=ragged_topk,
        topk_transform_paged_v2=lambda scores, lengths, _, out, *more: ragged_topk(scores, lengths, out_indices=out),
    )
    monkeypatch.setattr(peers, "deep_gemm", lambda: deep_gemm)
    monkeypatch.setattr(peers, "sglang", lambda: sglang)
    shape = Shape("mixed", "", (2, 2, 5, 40, 70, 3), (900, 20, 300, 40, 5000, 700), 2, 32, ratio, budget_mb=1)
    monkeypatch.setattr("dsa_indexer.scripts.bench.workloads.CHECKED_ROWS", sum(shape.query_lens))
    work = Workload(Indexer(shape.config(2), "cpu", "reference"), shape)
    work.caches = [work.scene.cache] * 2
    for call in contender(work, work.new_out()):
        work.check(call(), ordered=False)


def test_every_shape_is_a_step_that_its_config_allows():
    for shape in (*shapes.for_accelerator(), *shapes.for_cpu()):
        config = shape.config(1)
        assert sum(shape.query_lens) <= config.max_num_batched_tokens
        assert len(shape.seq_lens) <= config.max_num_seqs
        assert all(0 < rows <= length <= config.max_model_len for rows, length in zip(*shape[2:4], strict=True))


@pytest.mark.parametrize("pattern", shapes.PATTERNS)
def test_patterns_shape_the_scores(pattern):
    shape = shapes.decode(1, 1, 16384)._replace(pattern=pattern)
    work = Workload(Indexer(shape.config(4), "cpu", "reference"), shape)
    scores = work.indexer.scores(work.scene.plan("host", [1]), work.q, work.weights, work.scene.cache)[0]
    assert {
        "clustered": 0 < scores.std() < scores.mean() / 100,
        "tied": len(scores.unique()) == 4,
        "rising": (scores.diff() > 0).all(),
        "recent": (scores.topk(1024).indices > 12288).float().mean() > 0.8,
        "in runs": scores.diff().std() < scores.std() / 2,
    }[pattern]


def test_correlated_inputs_have_the_statistics_of_real_scores():
    """The published figures are in `correlated.py`."""
    shape = shapes.prefill(16, 100_000)._replace(pattern=shapes.CORRELATED)
    work = Workload(Indexer(shape.config(32), "cpu", "reference"), shape)
    keys, scales = work.scene.stored_keys(0)
    keys, q = keys.float(), work.q.float()
    assert 0.45 < (q[0] @ keys.T < 0).float().mean() < 0.55
    scores = (
        torch.stack([weights @ (own @ keys.T).relu() for own, weights in zip(q, work.weights, strict=True)]) * scales
    )
    best, picks = scores.topk(shape.topk)
    pages = picks // shapes.PAGE_KEYS

    def mean_overlap(rows):
        return torch.stack([torch.isin(new, old) for old, new in itertools.pairwise(rows)]).float().mean()

    assert 0.84 < mean_overlap(picks) < 0.92
    assert 5.5 < picks.numel() / len(picks.unique()) < 7.5
    assert 100 < statistics.mean(len(row.unique()) for row in pages) < 160
    assert mean_overlap(pages) > 0.96
    for dtype, reported in ((torch.float16, 10), (torch.bfloat16, 80)):
        alike = (scores.to(dtype) == best[:, -1:].to(dtype)).sum(1).median()
        assert reported / 2 < alike < reported * 2


@pytest.mark.parametrize("shape", [s for s in shapes.for_accelerator() if s.shared], ids=lambda shape: shape.name)
def test_sharers_are_not_neighbours_and_have_tails_of_their_own(shape):
    indexer = Indexer(shape.config(1), "cpu", "reference")
    scene = Scene(indexer, shape.seq_lens, cache=SimpleNamespace(num_blocks=1 << 16), shared=shape.shared)
    rows = [row[: -(-length // shapes.PAGE_KEYS)] for row, length in zip(scene.table, shape.seq_lens, strict=True)]
    users = torch.cat(rows).bincount()
    assert all(users[row[0]] > 1 and users[row[-1]] == 1 and (users[row].diff() <= 0).all() for row in rows)
    assert not any(torch.isin(row, after).any() for row, after in itertools.pairwise(rows))
    assert len(users[rows[0]].unique()) == (3 if "nested" in shape.name else 2)


def test_a_shared_page_counts_once_towards_the_ceiling():
    plain = shapes.decode(4, 1, 4096)
    works = [Workload(Indexer(s.config(1), "cpu", "reference"), s) for s in (plain, shapes.on_prefixes(plain, 2))]
    assert [work.least_work() for work in works] == [(256 * 4 * 4096, 132 * keys) for keys in (4 * 4096, 3 * 4096)]


def test_contenders_take_turns_and_warm_up_before_each(monkeypatch):
    replays, seconds = [], {"quick": 1e-3, "slow": 0.5}

    def replay_seconds(graph, count):
        replays.append((graph, count))
        return seconds[graph]

    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(serving, "_replay_seconds", replay_seconds)
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: None)
    gpu = SimpleNamespace(device=torch.device("cuda"))
    monkeypatch.setattr(serving, "_capture", lambda device, layers, between: layers[0])
    assert serving.layer_seconds(gpu, [["quick"] * 4, ["slow"]], turns=2) == [1e-3 / 4, 0.5]
    assert replays[-8:] == [("quick", 150), ("quick", 150), ("slow", 1), ("slow", 1)] * 2


def test_mixed_steps_come_from_a_trace(tmp_path):
    trace = tmp_path / "trace.jsonl"
    trace.write_text("".join(json.dumps({"input_length": 5000, "output_length": 9}) + "\n" for _ in range(12)))
    steps = shapes.from_trace(read_trace(trace).requests)
    assert len(steps) == shapes.TIMED_TRACE_STEPS
    assert all({*step.query_lens[: step.decodes]} == {1} and step.query_lens[step.decodes] > 1 for step in steps)
    trace.write_text(json.dumps({"input_length": 50, "output_length": 9}))
    with pytest.raises(ValueError, match="both decodes and prefills"):
        shapes.from_trace(read_trace(trace).requests)


def test_planning_is_timed_only_when_the_plan_is_right(monkeypatch, capsys):
    monkeypatch.setattr(host_costs, "PLANNING_RUNS", 1)
    assert main(["bench", "--suite", "planning", "--device", "cpu", "--json"]) == 0
    assert [each["step"] for each in json.loads(capsys.readouterr().out)["results"]] == list(host_costs.PLANNED_STEPS)
    monkeypatch.setattr(Plan, "visible", property(lambda plan: plan.rows.visible - 1))
    assert main(["bench", "--suite", "planning", "--device", "cpu"]) == 1


def test_the_layer_suite_times_only_right_results(capsys, monkeypatch):
    monkeypatch.setattr(timing, "median_seconds", lambda indexer, call: 1e-3)
    command = ["bench", "--suite", "layer", "--device", "cpu", "--model", "glm-5.2", "--only", "x 256", "--json"]
    assert main(command) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert result["milliseconds"] == {"dense attention": 1, "masked": 1, "gathered": 1}
    monkeypatch.setattr(masks, "unpack", lambda words, keys: words.new_ones((*words.shape[:-1], keys)).bool())
    assert main(command) == 1


def test_the_crossover_is_interpolated_between_timed_prefills():
    times = {2048: {"dense": 1, "masked": 9, "gathered": 1}, 8192: {"masked": 2, "gathered": 3}}
    times |= {16384: {"masked": 7, "gathered": 4}, 131072: {"gathered": 9}, None: {"masked": 9, "gathered": 1}}
    assert layer.crossover([{"keys": keys, "milliseconds": each} for keys, each in times.items()]) == 10240


@pytest.mark.slow
def test_the_estimates_say_what_they_are(capsys):
    assert main(["bench", "--suite", "estimate", "--chip", "gaudi3", "--model", "glm-5.2", "--only", "decode"]) == 0
    assert "estimates for one of 8 GAUDI3 cards. None was measured." in capsys.readouterr().out
