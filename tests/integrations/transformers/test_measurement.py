"""The command that times a model."""

import pytest
import torch

from dsa_indexer.integrations.transformers.selector import Selector
from dsa_indexer.scripts.bench import transformers_layer as measure

SMALL = ["--device", "cpu", "--new-tokens", "3", "--tiny"]


@pytest.mark.parametrize("family", ["glm_moe_dsa", pytest.param("deepseek_v4", marks=pytest.mark.slow)])
def test_it_finds_the_longest_prompt_that_stock_takes_and_goes_on(family, monkeypatch, capsys):
    matmul = torch.matmul

    def limited(q, keys):
        if q.shape[1] > 45 and q.shape[2] == 32:
            raise torch.OutOfMemoryError
        return matmul(q, keys)

    monkeypatch.setattr(torch, "matmul", limited)
    assert measure.main([*SMALL, "--model", family, "--context", "40", "56", "--cache-dtype", "fp8"]) == 0
    table = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][1:]
    assert [int(row[0]) for row in table] == [40, 40, 45, 45, 56, 56]
    assert ["Out of memory" in row[2] for row in table] == [False] * 5 + [True]
    assert all(float(row[4]) > 0 for row in table)


@pytest.mark.parametrize(
    ("method", "spoil", "message"),
    [("select", lambda queries: lambda tokens: -queries(tokens), "key"), ("attend", torch.neg, "layer 0's attention")],
)
def test_it_times_no_wrong_result(method, spoil, message, monkeypatch, capsys):
    right = getattr(Selector, method)
    monkeypatch.setattr(Selector, method, lambda self, first, q, *rest: right(self, first, spoil(q), *rest))
    assert measure.main([*SMALL, "--context", "40"]) == 1
    assert f"| Enabled | Wrong: {message}" in capsys.readouterr().out
