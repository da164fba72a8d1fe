"""The adapter in vllm-gaudi's own engine, on the CPU. Set VLLM_GAUDI_SOURCE to a checkout, and install its vLLM."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dsa_indexer.scripts.tiny_model import write_tiny_model
from tests.integrations.vllm.cpu.stock_model import log_probabilities
from tests.integrations.vllm.gaudi.real_server import NEW_TOKENS
from tests.scripts.launcher.machine import free_address
from tests.support.paths import ROOT

SOURCE = os.environ.get("VLLM_GAUDI_SOURCE")
pytestmark = pytest.mark.skipif(not SOURCE, reason="needs VLLM_GAUDI_SOURCE")


def run(folder, mode, dtype="float32", **variables):
    command = [sys.executable, "-m", "tests.integrations.vllm.gaudi.real_server", SOURCE, str(folder), mode, dtype]
    environment = {**os.environ, "DSA_INDEXER": "1", **variables}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def serve(*arguments, **variables):
    process = run(*arguments, **variables)
    assert process.returncode == 0, process.stderr[-4000:]
    return json.loads(process.stdout.partition("RESULT")[2].splitlines()[0]), process.stdout + process.stderr


def errors(folder, served, greedy=True):
    """Of each generated token's log-probability, against transformers; and the share of rows with a near-tie."""
    requests = served["requests"]
    expected, near_ties = log_probabilities(folder, [each["tokens"][:-1] for each in requests], served["selections"])
    rows = []
    for request, everything in zip(requests, expected, strict=True):
        chosen = torch.tensor(request["tokens"][-NEW_TOKENS:])[:, None]
        rows.append((everything[-NEW_TOKENS:].gather(1, chosen)[:, 0] - torch.tensor(request["logprobs"])).abs())
        assert not greedy or torch.equal(everything[-NEW_TOKENS:].argmax(1, keepdim=True), chosen)
    return torch.stack(rows), near_ties


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("tiny-deepseek", "tiny-glm"):
        write_tiny_model(name, root / name, fp8=False)
    return root


@pytest.mark.parametrize(("name", "mode"), [("tiny-deepseek", "lazy"), ("tiny-glm", "eager"), ("tiny-glm", "compile")])
def test_it_generates_what_transformers_does(models, name, mode):
    served, log = serve(models / name, mode)
    assert "is active: sparse attention in 3 layers" in log
    assert any(len(set(chunks) - {0}) > 1 for chunks, _ in served["prefills"])
    assert any(context % 128 for _, contexts in served["prefills"] for context in contexts)
    assert served["requests"][-1]["cached"] == 256
    warmed, in_all = served["programs"]
    assert warmed == in_all
    assert (warmed > 0) == (mode == "compile")
    error, near_ties = errors(models / name, served)
    print(f"largest error {error.max():.1e}, near-ties {near_ties:.2%}, programs {warmed}")
    assert error.max() < 5e-4
    assert near_ties < 0.02


@pytest.mark.parametrize("mode", ["lazy", "compile"])
def test_two_tensor_parallel_ranks_divide_the_indexer(models, mode):
    host, port = free_address().split(":")
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": host, "MASTER_PORT": port}
    with ThreadPoolExecutor(2) as pool:
        ranks = [pool.submit(serve, models / "tiny-glm", mode, RANK=rank, LOCAL_RANK=rank, **group) for rank in "01"]
    for served, log in (rank.result() for rank in ranks):
        assert "sharded by rows" in log
        assert served["gathers"] >= len(served["prefills"])
        assert served["programs"][0] == served["programs"][1]
        error, near_ties = errors(models / "tiny-glm", served)
        print(f"largest error {error.max():.1e}, near-ties {near_ties:.2%}")
        assert error.max() < 5e-4
        assert near_ties < 0.02


def test_bfloat16_stays_near(models):
    served, _ = serve(models / "tiny-deepseek", "eager", "bfloat16")
    error, _ = errors(models / "tiny-deepseek", served, greedy=False)
    print(f"median error {error.median():.1e}")
    assert error.median() < 0.15


def test_contiguous_paged_attention_is_refused(models):
    assert "set VLLM_CONTIGUOUS_PA=false" in run(models / "tiny-glm", "eager", VLLM_CONTIGUOUS_PA="true").stderr
