"""Each kind of failure has its own exit status, and no command harms a file of another kind."""

import stat

import pytest
import torch

from dsa_indexer.scripts.check import command as check
from dsa_indexer.scripts.cli import main
from dsa_indexer.scripts.replay.engine import Replay

OUT_OF_MEMORY = (
    torch.OutOfMemoryError("CUDA out of memory"),
    MemoryError(),
    RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    RuntimeError("FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::1073741824"),
)
BUCKETS = ["buckets", "--max-model-len", "512", "--chunk-size", "256", "--max-num-seqs", "2", "--output"]


def raising(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.mark.parametrize("error", OUT_OF_MEMORY)
def test_running_out_of_memory_is_neither_a_pass_nor_a_wrong_row(error, monkeypatch, capsys):
    monkeypatch.setattr(Replay, "run", raising(error))
    monkeypatch.setattr(check, "CASES", {"case": raising(error)})
    assert main(["replay", "--device", "cpu"]) == main(["check", "--device", "cpu"]) == 4
    out, err = capsys.readouterr()
    assert "out of memory" in err
    assert "1 failed, 0 skipped" in out


def test_a_drivers_error_keeps_its_traceback(monkeypatch, capsys):
    monkeypatch.setattr(Replay, "run", raising(RuntimeError("an illegal memory access was encountered")))
    assert main(["replay", "--device", "cpu"]) == 3
    assert "Traceback" in capsys.readouterr().err


def test_a_missing_device_is_bad_input(capsys):
    assert main(["replay", "--device", "cuda:99"]) == 2
    assert "Traceback" not in capsys.readouterr().err


def test_buckets_replaces_only_a_bucket_file_and_keeps_its_mode(tmp_path, capsys):
    path = tmp_path / "notes.txt"
    path.write_text("the user's own")
    path.chmod(0o600)
    assert main([*BUCKETS, str(path)]) == 2
    assert "--force" in capsys.readouterr().err
    assert path.read_text() == "the user's own"
    assert main([*BUCKETS, str(path), "--force"]) == main([*BUCKETS, str(path)]) == 0
    assert path.read_text().startswith("# dsa-indexer buckets")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_plot_replaces_only_a_plot(tmp_path):
    picture, arguments = tmp_path / "b.png", [*BUCKETS, str(tmp_path / "b"), "--plot"]
    assert main(arguments) == main(arguments) == 0
    picture.write_bytes(b"a photograph")
    assert main(arguments) == 2
    assert picture.read_bytes() == b"a photograph"
