import json
import sys

import pytest

from dsa_indexer.scripts.cli import main
from dsa_indexer.warmup.server_buckets import read_bucket_file

LIMITS = ["--max-model-len", "2K", "--chunk-size", "512", "--max-num-seqs", "4"]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace.csv").write_text("ContextTokens,GeneratedTokens\n640,20\n640,20\n5000,1\n")


def buckets(*flags):
    return main(["buckets", *LIMITS, "--output", "out.txt", *flags])


def test_the_table_describes_the_file(capsys, tmp_path):
    assert buckets("--max-prompt-buckets", "9", "--max-decode-buckets", "7", "--num-blocks", "20") == 0
    written, printed = read_bucket_file("out.txt"), capsys.readouterr().out
    rows = {line.split()[0]: line.split()[1:] for line in printed.splitlines()[2:6]}
    assert (len(written.prompt), len(written.decode)) == (9, 7)
    assert list(rows) == ["ours", "exp", "lin", "pad"]
    assert (rows["ours"][0], rows["ours"][3], rows["ours"][4]) == ("9", "2048", "7")
    assert "Decode ceiling: 60 blocks" in printed
    assert f"VLLM_BUCKETING_FROM_FILE={tmp_path / 'out.txt'}" in printed


def test_a_trace_is_fitted_and_the_strategies_follow_their_variables(capsys, monkeypatch):
    monkeypatch.setenv("VLLM_PROMPT_CTX_BUCKET_STEP", "8")
    monkeypatch.setenv("VLLM_DECODE_BS_BUCKET_PAD_PERCENT", "90")
    assert buckets("--trace", "trace.csv", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["trace"] == {"requests": 2, "too_long": 1, "no_prompt": 0}
    assert report["strategies"]["ours"]["padded_pairs"] == 0
    assert report["strategies"]["lin"]["prompt_buckets"] == 4 * 2
    assert "at most 50" in report["strategies"]["pad"]["error"]


def test_a_trace_without_decodes(capsys, tmp_path):
    (tmp_path / "trace.csv").write_text("ContextTokens,GeneratedTokens\n640,1\n")
    assert buckets("--trace", "trace.csv", "--json") == 0
    assert json.loads(capsys.readouterr().out)["strategies"]["ours"]["decode_buckets"] > 1


@pytest.mark.parametrize(("flags", "largest"), [([], 8), (["--whole-drafts"], 4)])
def test_partial_drafts_are_covered_unless_declined(flags, largest, capsys):
    assert buckets("--speculative-tokens", "2", *flags) == 0
    assert max(read_bucket_file("out.txt").decode)[0] == largest
    assert "half full ones" in capsys.readouterr().out


def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    assert buckets("--trace", "trace.csv", "--plot") == 0
    assert (tmp_path / "out.txt.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--plot"], "needs matplotlib"),
        (["--plot", "steps.gif"], "--plot must end in .png, .svg, .pdf"),
        (["--output", "missing/out.txt"], "--output must be in a folder that exists"),
        (["--output", "."], "--output must name a file"),
        (["--trace", "trace.csv", "--output", "./trace.csv"], "--trace and --output must be different files"),
        (["--trace", "absent.csv"], "No such file"),
        (["--trace", "trace.csv", "--max-model-len", "600"], "no prompt in the trace is shorter"),
        (["--speculative-tokens", "-1"], "speculative_tokens must be between 0 and 64"),
        (["--num-blocks", "3"], "num_blocks must be at least 16"),
    ],
)
def test_bad_input_writes_nothing(flags, message, capsys, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert buckets(*flags) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["trace.csv"]
