"""The adapter in vllm-gaudi's own engine, on the CPU. Set VLLM_GAUDI_SOURCE to a checkout, and install its vLLM."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

from dsa_indexer.integrations.serving.route import ROUTES
from dsa_indexer.scripts.tiny_model import write_tiny_model
from tests.integrations.vllm.cpu.stock_model import log_probabilities
from tests.integrations.vllm.gaudi import references
from tests.integrations.vllm.gaudi.real_server import NEW_TOKENS, TOPK
from tests.scripts.launcher.machine import free_address
from tests.support.paths import ROOT

EXACT = 5e-4  # in FP32
PIPELINE = {"pipeline_parallel_size": 2, "distributed_executor_backend": "mp"}
SOURCE = os.environ.get("VLLM_GAUDI_SOURCE")
pytestmark = pytest.mark.skipif(not SOURCE, reason="needs VLLM_GAUDI_SOURCE")


def run(folder, mode, options=None, **variables):
    arguments = SOURCE, str(folder), mode, json.dumps(options or {})
    command = [sys.executable, "-m", "tests.integrations.vllm.gaudi.real_server", *arguments]
    environment = {**os.environ, "DSA_INDEXER": "1", "OMP_NUM_THREADS": "1", **variables}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=1800)


def serve(folder, mode, options=None, ranks=1, **variables):
    """Its requests, what its workers saw, and its log."""
    host, port = free_address().split(":")

    def one(rank):
        group = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": host, "MASTER_PORT": port, "RANK": rank, "LOCAL_RANK": rank}
        return run(folder, mode, options, **variables, **group if ranks > 1 else {})

    with ThreadPoolExecutor(ranks) as pool:
        processes = list(pool.map(one, map(str, range(ranks))))
    assert not any(each.returncode for each in processes), [(each.stdout + each.stderr)[-3000:] for each in processes]
    results = [json.loads(each.stdout.partition("RESULT")[2].splitlines()[0]) for each in processes]
    workers = [worker for each in results for worker in each["workers"]]
    served = Served([each["requests"] for each in results], workers, processes[0].stdout + processes[0].stderr)
    for worker in workers:
        assert mode == "eager" or worker["warmed"] == worker["in all"]
        assert (worker["in all"][0] > 0, worker["replays"] > 0) == (mode == "compile", mode == "lazy")
        assert worker["pinned bytes"] == 0
    assert "self-test passed" in served.log
    return served


class Served(NamedTuple):
    by_process: list
    workers: list
    log: str

    @property
    def requests(self):
        return self.by_process[0]

    @property
    def tokens(self):
        return [request["tokens"] for request in self.requests]

    def all(self, what):
        return [item for worker in self.workers for item in worker[what]]

    def errors(self, folder, model=None, greedy=True):
        """Of each generated token's log-probability, against transformers."""
        requests = [request for each in self.by_process for request in each]
        sequences = sorted({tuple(request["tokens"][:-1]) for request in requests})
        expected, near_ties = log_probabilities(folder, sequences, self.all("selections"), model)
        rows = []
        for request in requests:
            everything = expected[sequences.index(tuple(request["tokens"][:-1]))][-NEW_TOKENS:]
            chosen = torch.tensor(request["tokens"][-NEW_TOKENS:])[:, None]
            rows.append((everything.gather(1, chosen)[:, 0] - torch.tensor(request["logprobs"])).abs())
            assert not (greedy and request["greedy"]) or torch.equal(everything.argmax(1, keepdim=True), chosen)
        print(f"errors: median {torch.stack(rows).median():.1e}, most {torch.stack(rows).max():.1e}; {near_ties=:.2%}")
        assert near_ties < 0.2 or not greedy  # a card rounds its products to BF16
        return torch.stack(rows)


def write_model(name, folder):
    write_tiny_model(name, folder, fp8=False)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"index_topk": TOPK}))
    return folder


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """Its last layer shares indices."""
    return write_model("tiny-glm", tmp_path_factory.mktemp("glm") / "model")


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return write_model("tiny-deepseek", tmp_path_factory.mktemp("deepseek") / "model")


@pytest.fixture(scope="module")
def plain(glm):
    return serve(glm, "eager")


@pytest.mark.parametrize("mode", ["lazy", "compile"])
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_every_route_gives_what_transformers_does(glm, mode, ranks):
    served = serve(glm, mode, ranks=ranks)
    assert "is active: sparse attention in 3 layers, 2 with an indexer" in served.log
    assert set(served.all("routes")) == {f"{route} {kind}" for route in ROUTES for kind in ("prefill", "decode")}
    assert any(len(set(chunks) - {0}) > 1 for chunks, _ in served.all("prefills"))
    assert any(context % 128 for _, contexts in served.all("prefills") for context in contexts)
    assert [request["cached"] for request in served.requests[-2:]] == [256, 128]
    assert served.errors(glm).max() < EXACT


def test_deepseek_in_bfloat16_stays_near(deepseek):
    assert serve(deepseek, "eager", {"dtype": "bfloat16"}).errors(deepseek, greedy=False).median() < 0.15


@pytest.mark.parametrize(
    ("method", "depth", "mode", "ranks"),
    [("mtp", 3, "lazy", 1), ("mtp", 1, "compile", 1), ("mtp", 2, "eager", 2), ("ngram", 4, "lazy", 1)],
)
def test_drafts_change_no_token(glm, plain, method, depth, mode, ranks):
    speculation = {"method": method, "num_speculative_tokens": depth}
    speculation |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3} if method == "ngram" else {}
    served = serve(glm, mode, {"speculative_config": speculation, "hints": plain.tokens, "max_num_seqs": 3}, ranks)
    assert served.tokens == plain.tokens
    assert served.errors(glm).max() < EXACT
    assert {0, depth} <= set(served.all("accepted"))
    contexts, drafts = zip(*served.workers[0]["drafts"], strict=True)
    assert max(map(len, drafts)) == depth
    if method == "mtp":
        assert "sparse attention in 4 layers, 3 with an indexer" in served.log
        assert list(drafts) == references.mtp_drafts(glm, contexts, map(len, drafts), served.all("selections"))


@pytest.mark.parametrize(("chip", "largest", "mode"), [("GAUDI2", 240, "lazy"), ("GAUDI3", 448, "eager")])
def test_an_fp8_cache(deepseek, chip, largest, mode):
    """An activation that differs by 1e-6 may round to another FP8 value, so the match is looser."""
    served = serve(deepseek, mode, {"kv_cache_dtype": "fp8_inc", "chip": chip})
    rounded = served.errors(deepseek, references.with_fp8_latents(deepseek, largest), greedy=False)
    assert rounded.median() < min(2e-3, served.errors(deepseek, greedy=False).median() / 5)


@pytest.mark.skipif(not find_spec("neural_compressor"), reason="needs neural-compressor-pt")
def test_a_stock_servers_calibration_serves(deepseek, tmp_path):
    """It never ran the indexer. Modules whose FP8 operators the stand-in lacks are blocked."""

    def config(*blocked, **fields):
        blocked = ["mlp", "softmax", "fused_scaled", "lm_head", *blocked]
        fields |= {"hp_dtype": "fp32", "scale_format": "const", "dump_stats_path": str(tmp_path / "measured")}
        (path := tmp_path / "config.json").write_text(json.dumps(fields | {"blocklist": {"names": blocked}}))
        return {"QUANT_CONFIG": str(path)}

    calibration = run(deepseek, "eager", {"block_size": 128}, DSA_INDEXER="0", **config(mode="MEASURE"))
    assert calibration.returncode == 0, calibration.stderr[-3000:]
    options, quantize = {"kv_cache_dtype": "fp8_inc"}, {"mode": "QUANTIZE", "scale_method": "maxabs_pow2"}

    served = serve(deepseek, "eager", options, **config(r"attn\.\w+_proj$", **quantize))
    assert max(scales := served.all("latent scales")) < 1
    assert served.errors(deepseek, references.with_fp8_latents(deepseek, 448, scales), greedy=False).median() < 2e-3

    served = serve(deepseek, "eager", options, **config(**quantize))
    assert any("o_proj" in name for name in served.all("quantised"))
    assert not any("indexer" in name for name in served.all("quantised"))
    assert served.errors(deepseek, greedy=False).median() < 1


def test_contiguous_paging_and_defragmentation(glm):
    """With the server's own buckets."""
    served = serve(
        glm,
        "lazy",
        {"max_num_batched_tokens": 128},
        VLLM_CONTIGUOUS_PA="true",
        VLLM_BUCKETING_STRATEGY="exp",
        VLLM_DEFRAG_THRESHOLD="1",
    )
    assert served.workers[0]["swaps"] > 1
    assert served.errors(glm).max() < EXACT


def test_a_prefill_server_hands_its_keys_to_a_decode_server(glm, tmp_path):
    connector = {
        "kv_connector": "FileConnector",
        "kv_connector_module_path": f"{__package__}.file_connector",
        "kv_connector_extra_config": {"folder": str(tmp_path)},
    }
    prefill, decode = (
        serve(glm, "eager", {"kv_transfer_config": connector | {"kv_role": role}, "enable_prefix_caching": False})
        for role in ("kv_producer", "kv_consumer")
    )
    assert [request["cached"] for request in decode.requests] == [0, 0, 384, 256, 0, 256, 128]
    assert decode._replace(workers=prefill.workers + decode.workers).errors(glm).max() < EXACT


def test_offloaded_blocks_come_back_with_their_keys(glm):
    connector = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"cpu_bytes_to_use": 64 << 20}
    served = serve(glm, "eager", {"kv_transfer_config": connector, "forget": True})
    assert [request["cached"] for request in served.requests[-2:]] == [256, 128]
    assert served.errors(glm).max() < EXACT


@pytest.mark.parametrize(
    ("options", "mode", "ranks"),
    [
        ({"enable_expert_parallel": True}, "eager", 2),
        ({"enable_expert_parallel": True, "data_parallel_size": 2}, "eager", 2),
        ({"data_parallel_size": 2, "speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}, "eager", 2),
        (PIPELINE, "lazy", 1),
        (PIPELINE, "compile", 1),
    ],
    ids=["experts", "data", "data-with-drafts", "pipeline-lazy", "pipeline-compiled"],
)
def test_parallelism(glm, options, mode, ranks):
    served = serve(glm, mode, options, ranks, VLLM_PP_LAYER_PARTITION="1,2" if ranks == 1 else "3")
    assert len(served.workers) == 2
    assert served.errors(glm).max() < EXACT


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}},
        PIPELINE | {"tensor_parallel_size": 2},
    ],
    ids=["asynchronous", "drafts", "pipeline"],
)
def test_preemption_grammars_and_prompt_logprobs(glm, options):
    cut = "1,2" if "pipeline_parallel_size" in options else "3"
    served = serve(glm, "eager", options | {"trouble": True, "num_gpu_blocks_override": 7}, VLLM_PP_LAYER_PARTITION=cut)
    assert "PREEMPTED" in served.log
    assert served.errors(glm).max() < EXACT
    *context, last = served.tokens[-1][:-NEW_TOKENS]
    (expected,), _ = log_probabilities(glm, [context], [])
    assert served.requests[-1]["prompt logprobs"] == pytest.approx(float(expected[-1, last]), abs=EXACT)


def test_a_stage_that_starts_with_shared_indices_is_refused_before_the_weights_load(glm):
    process = run(glm, "eager", PIPELINE)
    assert "set VLLM_PP_LAYER_PARTITION=1,2" in process.stderr
    assert "Loading" not in process.stdout
