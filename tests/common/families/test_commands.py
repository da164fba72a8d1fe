"""The commands that treat candidate blocks, or first and recent keys, in a way of their own."""

import json

import pytest

from dsa_indexer.scripts import cli, rank_share
from dsa_indexer.scripts.support import timing


@pytest.fixture(autouse=True)
def few_repeats(monkeypatch):
    monkeypatch.setattr(timing, "MOST_REPEATS", 3)


def test_a_ranks_share_leaves_out_sharded_keys(tmp_path, capsys):
    model = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 8, "index_local_tokens": 2}
    (tmp_path / "config.json").write_text(json.dumps(model))
    rank_share.main(["--model", str(tmp_path), "--context", "512", "--chunk-size", "32", "--decodes", "2", "--json"])
    assert [row["shard"] for row in json.loads(capsys.readouterr().out)] == ["rows", "prefill", "prefill"]


@pytest.mark.slow
def test_the_benchmark_times_each_kind_of_layer(capsys):
    assert cli.main(["bench", "--suite", "candidates", "--device", "cpu", "--heads", "4", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [list(result["microseconds"]) for result in results] == [["unrestricted", "source", "later"]] * 2
