"""The plugin in vLLM's real engine, on a Hopper GPU.

An engine is slow to start, so each has one test, which reports all that is wrong with it.
"""

import contextlib
import http.client
import json
import math
import re
import statistics

import pytest
import torch

from tests.integrations.vllm.engine.checkpoint import TOPK, write_checkpoint
from tests.integrations.vllm.engine.children import http_server, offline_engine
from tests.integrations.vllm.engine.features import Piece
from tests.integrations.vllm.engine.setups import BATCHES, MODEL, NEW_TOKENS, OURS, SCORED, Setup
from tests.scripts.launcher.machine import free_address

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]

V32, GLM = "tiny-deepseek", "tiny-glm"
ANNOUNCEMENT = "is active: cuda back end"
A100_SHARED_BYTES = 163 << 10
HOPPER_LIBRARIES = {
    "DeepGEMM": "deep_gemm",
    "FlashMLA": "flash_fwd|sparse_attn_fwd|mla_metadata",
    "FlashAttention 3": "flash::",
}
# A median, since a near tie between keys or experts moves a few tokens by much. A wrong selection gives 0.7.
STOCK_TOLERANCE = 0.1


@pytest.fixture(autouse=True)
def _hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


def step_problems(engine, features):
    steps = engine.steps
    print(f"{len(steps)} steps; attention off by at most {max(step['attention_error'] for step in steps):.2g}")
    if ANNOUNCEMENT not in engine.log:
        yield "the plugin did not announce itself"
    if wrong := [problem for step in steps for problem in step["problems"]]:
        yield from [*wrong[:3], f"{len(wrong)} such problems in all"]
    if missing := features - {feature for step in steps for feature in step["features"]}:
        yield f"never occurred: {sorted(missing)}"


def common_problems(engine, setup, libraries=()):
    """`libraries` are all that should run, which also shows that their kernels are recognised."""
    result = engine.result()
    yield from step_problems(engine, setup.features)
    if not all(math.isfinite(value) for reply in result["first"] for value in reply["logprobs"]):
        yield "some log-probabilities are not finite"
    pairs = zip(result["first"], result["second"], strict=True)
    if differing := [index for index, (first, second) in enumerate(pairs) if first != second]:
        yield f"equal runs differ in requests {differing}"
    kernels = "\n".join(result["kernels"])
    ran = {library for library, pattern in HOPPER_LIBRARIES.items() if re.search(pattern, kernels)}
    if ran != set(libraries):
        yield f"kernels of {sorted(ran)} ran, expected {sorted(libraries)}"
    if "attend_kernel" not in result["kernels"]:
        yield "this package's attention never ran"


def require_none(problems):
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)


def test_v32_by_default_is_exact_and_agrees_with_stock_vllm(tmp_path):
    """The probe starts from the layer's queries and caches. Only this comparison shows that those are right."""
    setup = Setup(V32)
    with (
        offline_engine(tmp_path / "ours", setup) as ours,
        offline_engine(tmp_path / "stock", setup._replace(stock=True)) as stock,
    ):
        problems = list(common_problems(ours, setup, ["FlashAttention 3"]))
        print(*problems, sep="\n")  # in case the other engine fails
        logprobs = [engine.result()["alone"]["prompt_logprobs"][2 * TOPK :] for engine in (ours, stock)]
    gap = statistics.median(abs(first - second) for first, second in zip(*logprobs, strict=True))
    print(f"log-probabilities are {gap:.2g} from stock's, in the median")
    if not gap < STOCK_TOLERANCE:
        problems.append(f"log-probabilities are {gap:.2g} from stock's")
    if ANNOUNCEMENT in stock.log:
        problems.append("the stock engine has the plugin")
    require_none(problems)


@pytest.mark.parametrize(
    ("setup", "libraries"),
    [
        pytest.param(Setup(GLM, fp8_weights=True, fp8_cache=True, mtp=True), ["FlashMLA"], id="glm-default-fp8"),
        pytest.param(Setup(V32, fp8_weights=True, fp8_cache=True, mtp=True, backend=OURS), [], id="v32-ours-fp8"),
        pytest.param(Setup(GLM, mtp=True, backend=OURS), [], id="glm-ours-bf16"),
    ],
)
def test_drafts_and_their_verification_are_exact(tmp_path, setup, libraries):
    with offline_engine(tmp_path, setup) as engine:
        require_none(list(common_problems(engine, setup, libraries)))


def test_a_request_is_the_same_alone_and_in_a_batch(tmp_path):
    setup = Setup(V32, backend=OURS, batch_invariant=True)
    with offline_engine(tmp_path, setup) as engine:
        problems, result = list(common_problems(engine, setup)), engine.result()
    cuts = {}
    for piece in (Piece(*piece) for step in engine.steps for piece in step["pieces"]):
        if piece.prompt_tokens == len(SCORED) and not piece.decodes:
            cuts.setdefault(piece.request, []).append(piece.start)
    if len({tuple(starts) for starts in cuts.values()}) != 2:
        problems.append(f"the two prefills were not cut differently: {cuts}")
    for name, alone in result["alone"].items():
        pairs = zip(alone, result["in_a_batch"][name], strict=True)
        if differing := [at for at, (first, second) in enumerate(pairs) if first != second]:
            problems.append(f"{len(differing)} of {len(alone)} {name} differ in a batch, from number {differing[0]}")
    require_none(problems)


# An A100 multiplies FP8 weights with Marlin, which is vLLM's own and not Triton's, so these have BF16 weights.
@pytest.mark.parametrize(
    "setup",
    [
        pytest.param(Setup(V32, fp8_cache=True, as_a100=True), id="v32-fp8-cache"),
        pytest.param(Setup(GLM, mtp=True, as_a100=True), id="glm-mtp"),
    ],
)
def test_an_a100s_path_is_exact_and_compiles_for_it(tmp_path, setup):
    with offline_engine(tmp_path, setup) as engine:
        problems, result = list(common_problems(engine, setup)), engine.result()
    builds = result["a100_builds"]
    print(f"{len(builds)} kernels for sm_80 take up to {max(build['shared'] for build in builds)} shared bytes")
    launched = {build["module"] for build in builds if build["name"] in result["kernels"]}
    expected = {f"dsa_indexer.cuda.triton.{name}" for name in ("attention", "prologue", "scoring", "selection")}
    if missing := (expected | {"vllm.model_executor.layers.fused_moe.fused_moe"}) - launched:
        problems.append(f"no kernel was both launched and compiled from {sorted(missing)}")
    unfit = [build for build in builds if build["error"] or build["shared"] > A100_SHARED_BYTES]
    problems += {f"{build['name']} on sm_80: {build['error'] or build['shared']}" for build in unfit}
    require_none(problems)


def complete(engine, address, prompts):
    body = {"prompt": prompts, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    with contextlib.closing(http.client.HTTPConnection(address, timeout=engine.seconds_left)) as connection:
        try:
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            text = response.read().decode()
        except OSError as error:
            engine.fail(f"did not answer: {error!r}")
    if response.status != 200:
        engine.fail(f"answered {response.status}: {text[:300]}")
    return [choice["logprobs"] for choice in json.loads(text)["choices"]]


def test_vllm_serve_is_exact_over_http(tmp_path):
    setup, address = Setup(V32, fp8_weights=True), free_address()
    write_checkpoint(setup.model, tmp_path / MODEL, setup.fp8_weights)
    with http_server(tmp_path, setup, address) as engine:
        engine.wait_for(lambda: "Application startup complete" in engine.log)
        replies = [reply for prompts in BATCHES for reply in complete(engine, address, prompts)]
        repeats = [complete(engine, address, BATCHES[-1]) for _ in range(2)]
    problems = list(step_problems(engine, setup.features - {"mixed step"}))  # that depends on when requests arrive
    if (lengths := {len(reply["token_logprobs"]) for reply in replies}) != {NEW_TOKENS}:
        problems.append(f"replies have {lengths} tokens")
    if repeats[0] != repeats[1]:
        problems.append("equal requests got different replies")
    require_none(problems)
