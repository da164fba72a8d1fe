"""`bench --suite engine`, with a script in place of each engine."""

import json

import pytest
import torch

from dsa_indexer.checks import FP8
from dsa_indexer.scripts.bench.engine import kernels, processes, suite
from dsa_indexer.scripts.cli import main
from dsa_indexer.scripts.support.random_model import draw_weights

GIB = 1 << 30
CHILD = """
import json, os, sys

descriptor, _, (glm, *_), settings = json.loads(sys.argv[1])
plugin = os.environ["DSA_INDEXER"] == "1"
fault = settings.get("fault") if plugin and glm else None

def note(event):
    with open(settings["events"], "a") as events:
        print(event, file=events)

def send(report):
    os.write(descriptor, json.dumps(report).encode() + b"\\n")

if plugin and fault != "absent":
    print("INFO dsa-indexer 1.0 is active: cuda back end")
if fault == "crash":
    sys.exit("the kernel is missing")
replies = [[[7, [[7, -3.0 - 0.01 * plugin - (fault == "wrong")], [9, -4.0]]]]]
note("checked")
send({"within_topk": replies, "beyond_topk": replies, "distinct_results": 1 if plugin else 4})
if sys.stdin.readline():
    note("timing")
    step = {"kernel_ms": 2 if plugin else 3, "launches": 9}
    note("timed")
    send({"first_token_ms": {"8K": 50 if plugin else 100}, "decode_step": {"1 x 128K": step}})
"""


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    (tmp_path / "scripted_engine.py").write_text(CHILD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(processes, "CHILD", "scripted_engine")

    def run(free_gib=78, **settings):
        monkeypatch.setattr(suite, "find_gpu", lambda wanted: suite.Gpu("a GPU", free_gib * GIB, "0"))
        arguments = json.dumps({"events": str(tmp_path / "events"), **settings})
        status = main(["bench", "--suite", "engine", "--json", "--engine-args", arguments])
        return status, json.loads(capsys.readouterr().out), (tmp_path / "events").read_text().split()

    return run


@pytest.mark.parametrize(("free_gib", "together"), [(78, 4), (44, 2), (15, 1)])
def test_engines_that_fit_start_together_and_are_timed_alone(bench, free_gib, together):
    status, report, events = bench(free_gib)
    assert status == 0
    assert events == (["checked"] * together + ["timing", "timed"] * together) * (4 // together)
    assert [list(result["speedups"].values()) for result in report["results"]] == [[2, 1.5]] * 2
    assert report["results"][0]["logprob_difference"]["within_topk"] == 0.005


@pytest.mark.parametrize(
    ("fault", "status", "message", "left"),
    [
        ("crash", 3, "the kernel is missing", [["stock"]]),
        ("absent", 3, "did not load the plugin", [["stock"]]),
        ("wrong", 1, "from stock vLLM's, on prompts within top-k", []),
    ],
)
def test_a_faulty_engine_has_no_times_and_stops_no_other(bench, fault, status, message, left):
    got, report, _ = bench(fault=fault)
    assert got == status
    assert [message in failure for failure in report["failures"]] == [True]
    assert [list(result["engines"]) for result in report["results"]] == [["stock", "dsa-indexer"], *left]


def test_overlapping_kernels_count_once_in_the_busy_time():
    figures = kernels.summarise([(5000, 6000, "b"), (0, 3000, "a"), (1000, 2000, "b"), (2500, 4000, "a")], steps=2)
    assert (figures["kernel_ms"], figures["busy_ms"], figures["launches"]) == (3.25, 2.5, 2)
    assert figures["top_kernels"][0] == {"name": "a", "ms": 2.25, "launches": 1}


def test_fp8_weights_are_the_plain_ones_rounded():
    def drawn(**tensors):
        layer = torch.nn.ParameterDict({name: torch.nn.Parameter(each, False) for name, each in tensors.items()})
        draw_weights(layer)
        return layer

    plain = drawn(weight=torch.empty(128, 256))["weight"]
    fp8 = drawn(weight_scale_inv=torch.empty(1, 2), weight=torch.empty(128, 256, dtype=FP8))
    assert plain.std() == pytest.approx(1 / 16, rel=0.05)
    assert (fp8["weight"].float() * fp8["weight_scale_inv"][0, 0] - plain).norm() < 0.05 * plain.norm()
