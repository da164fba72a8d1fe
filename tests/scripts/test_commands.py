"""`check` and `bench`, as a user runs them."""

import json
from types import SimpleNamespace

import pytest
import torch

from dsa_indexer import Indexer, SparseAttention
from dsa_indexer.hpu.indexer import selection
from dsa_indexer.scripts.bench import attention, attention_peers, shapes
from dsa_indexer.scripts.cli import main


@pytest.fixture
def small_shapes(monkeypatch):
    monkeypatch.setattr(shapes, "for_cpu", lambda: [shapes.prefill(4, 4096), shapes.decode(2, 2, 4096)])
    monkeypatch.setattr("dsa_indexer.scripts.support.timing.MOST_REPEATS", 3)


@pytest.fixture
def worst_keys_win(monkeypatch):
    merged = selection.merged
    monkeypatch.setattr(selection, "merged", lambda best, scores, *rest: merged(best, -scores, *rest))


def test_check_reports_each_case(capsys):
    assert main(["check", "--device", "cpu", "--only", "selection", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["environment"]["backend"] == "hpu"
    assert report["passed"] == len(report["cases"]) == 7


@pytest.mark.usefixtures("worst_keys_win")
def test_check_fails_a_wrong_indexer(capsys):
    assert main(["check", "--device", "cpu", "--only", "selection"]) == 1
    report = capsys.readouterr().out
    assert "from column 1, expected [1, 3], got [2, 3]" in report
    assert report.endswith("1 passed, 6 failed, 0 skipped\n")  # strides are checked against the indexer itself


def test_check_goes_on_after_a_crash(capsys, monkeypatch):
    monkeypatch.setattr(Indexer, "select", lambda *inputs, **more: 1 / 0)
    assert main(["check", "--device", "cpu", "--only", "selection"]) == 1
    assert capsys.readouterr().out.count("ZeroDivisionError") == 7


@pytest.mark.usefixtures("small_shapes")
def test_bench_times_us_beside_torch_topk(capsys):
    assert main(["bench", "--device", "cpu", "--heads", "4", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [list(result["microseconds"]) for result in report["results"]] == [
        ["dsa-indexer", "einsum + torch.topk"]
    ] * 2
    ours, theirs = report["results"][0]["microseconds"].values()
    assert report["speedups"][0]["geometric_mean"] == pytest.approx(theirs / ours, abs=1e-3)


@pytest.mark.usefixtures("small_shapes", "worst_keys_win")
def test_bench_times_no_wrong_result(capsys):
    assert main(["bench", "--device", "cpu", "--heads", "4"]) == 1
    output = capsys.readouterr()
    assert ("prefill" in output.out, "wrong result" in output.err) == (False, True)


ATTENTION = ["bench", "--suite", "attention", "--device", "cpu", "--heads", "2", "--json"]


@pytest.mark.usefixtures("small_shapes")
def test_bench_times_attention_beside_the_peers_that_are_right(capsys, monkeypatch):
    """The stand-ins take their arguments as FlashMLA and SGLang document them."""

    def attend(q, rows, slots, scale):
        rows = attention.SHAPE.widen(rows[slots.flatten()], torch.float32).unflatten(0, slots.shape)
        return (scale * q.float() @ rows.mT).softmax(-1) @ rows[..., :512]

    def decode(q, pages, table, lengths, width, schedule, softmax_scale, is_fp8_kvcache, indices):
        assert (q.shape[1:], pages.shape[1:], is_fp8_kvcache) == ((1, 64, 576), (64, 1, 656), True)
        return attend(q[:, 0], pages.flatten(0, 2), indices[:, 0], softmax_scale)[:, None], None

    flash_mla = SimpleNamespace(
        get_mla_metadata=lambda: (None, None),
        flash_mla_with_kvcache=decode,
        flash_mla_sparse_fwd=lambda q, kv, indices, scale: (attend(q, kv[:, 0], indices[:, 0], scale), None, None),
    )
    sglang = SimpleNamespace(sparse_mla_prefill=lambda q, kv, slots, scale, **_: attend(q, kv, slots, 2 * scale))
    modules = {"FlashMLA": flash_mla, "SGLang Triton": sglang}
    monkeypatch.setattr(attention_peers, "importable", lambda device, notes: modules)
    assert main(ATTENTION) == 0
    report = json.loads(capsys.readouterr().out)
    assert [list(result["microseconds"]) for result in report["results"]] == [["dsa-indexer", "FlashMLA"]] * 2
    assert [note.split()[:5] for note in report["notes"]] == [["SGLang", "Triton", "is", "left", "out"]]


def test_bench_times_no_wrong_attention(monkeypatch):
    monkeypatch.setattr(SparseAttention, "__call__", lambda self, q, latents, slots, out: out.fill_(torch.nan))
    assert main(ATTENTION) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--only", "nothing like it"], "--only must be part of a case's name"),
        (["check", "--device", "tpu"], "device must be"),
        (["bench", "--suite", "mixed"], "--suite mixed needs --trace"),
        (["bench", "--only", "nothing like it"], "--only must be part of a shape's name"),
        (["bench", "--suite", "decode", "--only", "tied"], "in --suite, such as 'decode"),
        (["bench", "--plot", "no such folder/speed.png"], "--plot must be in a folder that exists"),
        (["bench", "--suite", "decode", "attention"], "--suite attention goes with neither"),
        (["bench", "--suite", "attention", "--only", "tied"], "in --suite, such as 'prefill"),
        (["bench", "--suite", "engine", "--device", "cpu"], "needs vLLM and an NVIDIA GPU, got cpu"),
        (["bench", "--suite", "engine", "--only", "V4"], "--only must be part of a model's name"),
        (["bench", "--backend", "reference"], "the reference is not built for speed"),
    ],
)
def test_bad_flags(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
