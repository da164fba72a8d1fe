"""`dsa-indexer check` notices wrong sparse attention, and passes within a caller's compile."""

import pytest
import torch

from dsa_indexer import Indexer
from dsa_indexer.hpu.attention import backend as attention
from dsa_indexer.integrations.vllm.gaudi import selection
from dsa_indexer.scripts.check import attention_cases
from dsa_indexer.scripts.check.subject import Subject
from dsa_indexer.scripts.support.verify import Mismatch
from tests.support.gaudi.stand_in import gaudi_stand_in


def run(case):
    case(Subject(lambda config: Indexer(config, backend="hpu", device="cpu")))


@pytest.mark.parametrize("case", attention_cases.CASES)
def test_one_lost_slot_fails(case, monkeypatch):
    right = attention.attend_tile

    def wrong(q, cache, slots, **constants):
        return right(q, cache, slots.index_fill(1, torch.tensor([5]), -1), **constants)

    monkeypatch.setattr(attention, "attend_tile", wrong)
    with pytest.raises(Mismatch, match="away from attention"):
        run(case)


@pytest.mark.parametrize("name", ["select_prefill", "select_decode"])
def test_a_wrong_selection_fails(name, monkeypatch):
    right = getattr(selection, name)
    monkeypatch.setattr(selection, name, lambda q, weights, *rest, indexer: right(q, -weights, *rest, indexer=indexer))
    with pytest.raises(Mismatch, match="in layer 0"):
        run(attention_cases.layers_in_a_servers_graph)


def test_the_layers_pass_under_the_callers_compile():
    with gaudi_stand_in(mode="compile"):
        attention_cases.layers_in_a_servers_graph(Subject(Indexer))
