"""Decode context parallelism through vLLM's layer, builder and groups, in two Gloo processes."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.vllm


def test_every_rank_selects_from_all_ranks_keys(tmp_path):
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", "vllm_hosts.sharded_keys", tmp_path / "rendezvous", str(rank)]
            with log.open("w") as file:
                processes.append(subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=file, stderr=file))
        for process, log in zip(processes, logs, strict=True):
            process.wait(600)
            assert log.read_text().count("checked 9 rows, sharded by keys") == 2, log.read_text()[-6000:]
    finally:
        for process in processes:
            process.kill()
            process.wait()
