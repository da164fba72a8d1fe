"""What a server's command line comes to on each GPU, through vLLM's own parser, configs and choice of attention."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("absent-gpu")]

OURS = {"backend": "DSA_INDEXER", "batch_invariant": True}
STOCK = {"has_our_kernels": False}
# The GPU, the arguments, the environment, and what they must come to.
SERVED = {
    "ampere": ((8, 0), "", {}, {**OURS, "has_fp8": False, "cache_dtype": "auto"}),
    "ada-fp8": ((8, 9), "--kv-cache-dtype fp8", {}, {**OURS, "has_fp8": True, "cache_dtype": "fp8_ds_mla"}),
    "ampere-dcp": ((8, 0), "-tp 2 -dcp 2", {}, OURS),
    "hopper": ((9, 0), "-tp 8", {}, {"backend": "FLASH_ATTN_MLA_SPARSE", "has_our_kernels": True, "shardq": True}),
    "hopper-fp8": ((9, 0), "-tp 8 --kv-cache-dtype fp8", {}, {"backend": "FLASHMLA_SPARSE", "has_our_kernels": True}),
    "hopper-many-heads": ((9, 0), "-tp 4", {}, STOCK),
    "hopper-dcp": ((9, 0), "-tp 8 -dcp 2", {}, STOCK),
    "hopper-named": ((9, 0), "-tp 8 --attention-backend FLASH_ATTN_MLA_SPARSE", {}, STOCK),
    "hopper-later-release": ((9, 0), "-tp 8", {"RELEASE": "0.99.0"}, STOCK),
    "asked-for": ((9, 0), "--attention-backend DSA_INDEXER --kv-cache-dtype fp8", {}, OURS),
    "batch-invariant": ((9, 0), "", {"VLLM_BATCH_INVARIANT": "1"}, OURS),
    "blackwell": ((10, 0), "", {}, {"logits_dtype": "float32"}),
    "blackwell-dcp": ((10, 0), "-tp 2 -dcp 2", {}, {"shardq": False}),
    # Last, since the switch lasts for the process.
    "as-ampere": ((9, 0), "", {"DSA_INDEXER_AS_GPU": "sm_80"}, {**OURS, "has_fp8": False}),
}
REFUSED = {
    "turing": ((7, 5), "", {}, "sm_80 or later, got sm_75"),
    "ampere-e5m2": ((8, 0), "--kv-cache-dtype fp8_e5m2", {}, "--kv-cache-dtype must be one of"),
    "blackwell-bf16": ((10, 0), "--attention-config.indexer_logits_dtype bfloat16", {}, "float32, got bfloat16"),
}
NO_BACKEND = {"small-blocks": ((9, 0), "--block-size 32", {})}


def python(*arguments, text="", **variables):
    command, environ = [sys.executable, *arguments], {**os.environ, "VLLM_NO_USAGE_STATS": "1", **variables}
    result = subprocess.run(command, input=text, cwd=ROOT, env=environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1]


@pytest.fixture(scope="module")
def outcomes():
    cases = {name: case[:3] for name, case in {**NO_BACKEND, **REFUSED, **SERVED}.items()}
    return json.loads(python("-m", "tests.integrations.vllm.absent_gpu", text=json.dumps(cases)))


@pytest.mark.parametrize("name", SERVED)
def test_served(outcomes, name):
    assert outcomes[name].items() >= SERVED[name][3].items(), outcomes[name]


@pytest.mark.parametrize("name", ["ada-fp8", "hopper-fp8"])
def test_the_blocks_of_an_fp8_cache_start_on_whole_rows(outcomes, name):
    assert outcomes[name]["packed_blocks_start_on_rows"]


@pytest.mark.parametrize("name", REFUSED)
def test_refused_as_the_config_is_made(outcomes, name):
    assert "unset DSA_INDEXER" in outcomes[name]["error"]
    assert REFUSED[name][3] in outcomes[name]["error"]


def test_vllm_gives_its_own_reasons_where_ours_would_not_serve_either(outcomes):
    assert "No valid attention backend" in outcomes["small-blocks"]["error"]


def test_a_spawned_process_reads_the_back_ends_name_before_it_loads_plugins(outcomes):
    program = "import pickle; print(pickle.loads(bytes.fromhex(input())).name)"
    assert python("-c", program, text=outcomes["asked-for"]["pickled_backend"]) == "DSA_INDEXER"


def test_an_offline_program_can_name_the_back_end_before_the_general_plugins_load():
    program = "from vllm import LLM, config; print(config.AttentionConfig(backend='DSA_INDEXER').backend.name)"
    assert python("-c", program, DSA_INDEXER="1") == "DSA_INDEXER"
