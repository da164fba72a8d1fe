"""Context parallelism through vLLM's layer, builder and groups, in Gloo processes."""

import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.vllm


def logs_of_ranks(module, folder, ranks=2):
    logs = [folder / f"{rank}.log" for rank in range(ranks)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            command = [
                sys.executable,
                "-m",
                f"tests.integrations.vllm.{module}",
                folder / "rendezvous",
                str(rank),
                str(ranks),
            ]
            with log.open("w") as file:
                processes.append(subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file))
        codes = [process.wait(600) for process in processes]
        texts = [log.read_text() for log in logs]
        assert codes == [0] * ranks, "\n".join(text[-4000:] for text in texts)
        return texts
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_every_rank_selects_from_all_ranks_keys(tmp_path):
    for log in logs_of_ranks("sharded_keys", tmp_path):
        assert log.count("checked 9 rows, sharded by keys") == 2


def test_every_rank_stores_all_new_keys_and_selects_for_its_own_pieces(tmp_path):
    first, second = logs_of_ranks("split_prefill", tmp_path)
    # Each step's tokens are shared out, but for the draft's three. All steps run with both kinds of plan.
    assert f"rows checked: {[7, 8, 10, 1, 3, 2, 1] * 2}" in first
    assert f"rows checked: {[10, 13, 10, 0, 3, 1, 0] * 2}" in second


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_cut_prefill_selects_from_all_ranks_keys(tmp_path, ranks):
    logs = logs_of_ranks("cut_prefills", tmp_path, ranks)
    # Both prefill ranks have the decodes, and the prefills too short to cut. Ranks of one tensor group are neighbours.
    for log, (mixed, uneven) in ((logs[0], (9, 6)), (logs[-1], (12, 7))):
        assert f"rows checked: {[mixed, 17, 7, 2, 2]}, rows divided: {ranks > 2}" in log
        assert f"rows checked: {[mixed, 17, 7, 2, uneven, 2]}, rows divided: {ranks > 2}" in log
