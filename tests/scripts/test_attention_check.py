"""`dsa-indexer check` notices wrong sparse attention, and runs under a caller's compile and under torchrun."""

import json
import os
import subprocess
import sys

import pytest
import torch

from dsa_indexer import Indexer
from dsa_indexer.hpu.attention import backend as attention
from dsa_indexer.scripts.check import attention_cases, layer_cases
from dsa_indexer.scripts.check.subject import Subject
from dsa_indexer.scripts.support.verify import Mismatch
from tests.scripts.launcher.machine import free_address
from tests.support.gaudi.stand_in import gaudi_stand_in


@pytest.mark.parametrize("case", attention_cases.CASES)
def test_one_lost_slot_fails(case, monkeypatch):
    right = attention.attend_rows

    def wrong(q, cache, slots, **constants):
        return right(q, cache, slots.index_fill(1, torch.tensor([5]), -1), **constants)

    monkeypatch.setattr(attention, "attend_rows", wrong)
    with pytest.raises(Mismatch, match="away from attention"):
        case(Subject(lambda config: Indexer(config, backend="hpu", device="cpu")))


@pytest.mark.slow
def test_the_layers_pass_under_the_callers_compile():
    with gaudi_stand_in(mode="compile") as card:
        layer_cases.in_a_servers_graph(Subject(Indexer))
    assert card.backend_compilations


@pytest.mark.slow
def test_two_ranks_under_torchrun_make_one_report():
    host, port = free_address().split(":")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    check = ["-m", "dsa_indexer.scripts", "check", "--device=cpu", "--only=layer.", "--json"]
    process = subprocess.run(
        [*torchrun, f"--master-addr={host}", f"--master-port={port}", *check],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-2000:]
    report = json.loads(process.stdout)
    assert (report["environment"]["ranks"], report["passed"], report["failed"]) == ("2", 2, 0)
