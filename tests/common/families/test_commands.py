"""The commands that treat candidate blocks, or first and recent keys, in a way of their own."""

import json

import pytest

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.scripts import cli, rank_share
from dsa_indexer.scripts.support import timing, verify
from dsa_indexer.scripts.support.scene import Scene


@pytest.fixture(autouse=True)
def few_repeats(monkeypatch):
    monkeypatch.setattr(timing, "MOST_REPEATS", 3)


def test_a_ranks_share_leaves_out_sharded_keys(tmp_path, capsys):
    model = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 8, "index_local_tokens": 2}
    (tmp_path / "config.json").write_text(json.dumps(model))
    rank_share.main(["--model", str(tmp_path), "--context", "512", "--chunk-size", "32", "--decodes", "2", "--json"])
    assert [row["shard"] for row in json.loads(capsys.readouterr().out)] == ["rows", "prefill", "prefill"]


def test_a_replay_checks_first_and_recent_keys(tmp_path, capsys):
    model = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 8, "index_init_tokens": 1, "index_local_tokens": 3}
    (tmp_path / "config.json").write_text(json.dumps({**model, "max_position_embeddings": 512}))
    assert cli.main(["replay", "--model", str(tmp_path), "--device", "cpu", "--requests", "3"]) == 0
    assert "of them were scored" in capsys.readouterr().out


def test_a_row_without_its_recent_key_is_caught():
    indexer = Indexer(IndexerConfig(num_heads=2, head_dim=16, topk=4, recent_keys=1), "cpu")
    scene = Scene(indexer, [100]).fill()
    q, weights = scene.queries(1)
    row = indexer.select(scene.plan("host", [1]), q, weights, scene.cache)[0].clone()
    verify.check_random_row(indexer, q[0], weights[0], scene.keys[0], row)
    row[-1] = 98
    with pytest.raises(verify.Mismatch, match="a first or recent key is left out"):
        verify.check_random_row(indexer, q[0], weights[0], scene.keys[0], row)


@pytest.mark.slow
def test_the_benchmark_times_each_kind_of_layer(capsys):
    assert cli.main(["bench", "--suite", "candidates", "--device", "cpu", "--heads", "4", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [list(result["microseconds"]) for result in results] == [["unrestricted", "source", "later"]] * 2
