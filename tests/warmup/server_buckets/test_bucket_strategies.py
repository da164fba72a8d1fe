"""Intel's strategies, against outputs recorded from its packages and against the packages themselves."""

import importlib.util
import json
import random
import sys
from pathlib import Path

import pytest

from dsa_indexer.warmup.server_buckets import (
    ServerLimits,
    installed_manager_buckets,
    old_fork_buckets,
    read_bucket_file,
    strategy_buckets,
)
from dsa_indexer.warmup.server_buckets.upstream import installed, ranges, server
from tests.warmup.server_buckets.runners import needs_vllm_gaudi, upstream_manager

GOLDENS = json.loads(Path(__file__).with_name("goldens.json").read_text())


@pytest.mark.parametrize("case", GOLDENS["cases"], ids=lambda case: case["name"])
def test_recorded_buckets_and_lookups(case, tmp_path):
    names = "max_model_len max_num_batched_tokens max_num_seqs block_size max_num_prefill_seqs num_hpu_blocks"
    limits = ServerLimits(*(case["args"][name] for name in names.split()), contiguous_pa=case["contiguous_pa"])
    if "file_text" in case:
        (tmp_path / "file").write_text(case["file_text"])
        buckets = server.as_served(read_bucket_file(tmp_path / "file"), limits)
    elif case["source"] == "vllm-gaudi":
        buckets = strategy_buckets(limits, environ=case["env"])
    else:
        buckets = old_fork_buckets(limits, case["env"], case["prefix_caching"])
    assert buckets.prompt == list(map(tuple, case["prompt_buckets"]))
    assert buckets.decode == list(map(tuple, case["decode_buckets"]))
    for lookup in case["lookups"]:
        found = server.look_up(getattr(buckets, lookup["phase"]), *lookup["request"])[0].tolist()
        # The manager cuts a step that is larger than any bucket, and may then call it prepared.
        covers = all(size >= wanted for size, wanted in zip(lookup["bucket"], lookup["request"], strict=True))
        assert found == (lookup["bucket"] if lookup["prepared"] and covers else [server.MISS] * 3)


def test_recorded_ranges():
    recorded = GOLDENS["ranges"]
    for each in recorded["lin"]:
        assert ranges.linear(*each["config"]) == each["values"]
    for each in recorded["exp"]:
        assert ranges.exponential(*each["config"], each["contiguous_pa"]) == each["values"]
    for each in recorded["pad"]:
        assert ranges.padding_aware(*each["config"]) == each["values"]
    for each in recorded["fallback"]:
        assert server.fallback_size(each["n"], each["base_step"]) == each["value"]


def random_settings(seed):
    rng = random.Random(seed)
    length, seqs = rng.choice([1000, 4096, 8192, 20000]), rng.choice([1, 7, 16, 48])
    chunk, prefills, cache = rng.choice([256, 1000, 2048]), rng.randint(1, min(seqs, 4)), rng.randint(160, 3000)
    limits = ServerLimits(length, chunk, seqs, 128, prefills, cache, rng.choice([0, 0, 2]), rng.random() < 0.3)
    variables = {
        "VLLM_EXPONENTIAL_BUCKETING": rng.choice(["true", "false"]),
        "VLLM_PROMPT_SEQ_BUCKET_STEP": "256",
        "VLLM_PROMPT_QUERY_BUCKET_MIN": rng.choice(["1", "64"]),
        "VLLM_PROMPT_CTX_BUCKET_MAX": str(rng.randint(4, 150)),
        "VLLM_PROMPT_CTX_BUCKET_STEP": "8",
        "VLLM_DECODE_BS_BUCKET_STEP": "4",
        "VLLM_DECODE_BLOCK_BUCKET_MAX": str(rng.randint(200, 5000)),
        "VLLM_DECODE_BLOCK_BUCKET_PAD_PERCENT": "10",
    }
    environ = dict(rng.sample(sorted(variables.items()), rng.randint(0, 4)))
    return limits, {"VLLM_BUCKETING_STRATEGY": rng.choice(["exp", "lin", "pad"]), **environ}


@needs_vllm_gaudi
def test_random_settings_against_vllm_gaudi():
    for limits, environ in map(random_settings, range(300)):
        manager, ours = upstream_manager(limits, environ), strategy_buckets(limits, environ=environ)
        assert (ours.prompt, ours.decode) == (manager.prompt_buckets, manager.decode_buckets), (limits, environ)


@pytest.mark.parametrize("package", installed.MANAGER_MODULES)
def test_an_installed_manager_agrees(package, monkeypatch):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    monkeypatch.setattr(installed, "installed_manager", lambda: package)
    limits = ServerLimits(20480, 3000, 12, num_blocks=900)
    expected = strategy_buckets(limits) if package == "vllm_gaudi" else old_fork_buckets(limits, {})
    assert installed_manager_buckets(limits) == expected


FAKE_MANAGER = """
import os
class HPUBucketingManager:
    def initialize(self, max_num_seqs, max_num_prefill_seqs, block_size, max_num_batched_tokens, max_model_len):
        self.tokens, self.seqs = max_num_batched_tokens, max_num_seqs
    def generate_prompt_buckets(self):
        print("INFO generating", end="")
        self.prompt_buckets = [(1, self.tokens, int(os.environ["VLLM_PROMPT_CTX_BUCKET_MAX"]))]
    def generate_decode_buckets(self):
        self.decode_buckets = [(self.seqs, 1, self.num_hpu_blocks)]
"""


def test_the_installed_manager_is_asked_outside_this_process(tmp_path, monkeypatch):
    limits = ServerLimits(1024, 256, 3, num_blocks=20)
    monkeypatch.setattr(installed, "MANAGER_MODULES", {"fake_gaudi": "fake_gaudi.manager"})
    with pytest.raises(RuntimeError, match="fake_gaudi is installed"):
        installed_manager_buckets(limits)

    (tmp_path / "fake_gaudi").mkdir()
    (tmp_path / "fake_gaudi/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match="this release has no manager"):
        installed_manager_buckets(limits)

    (tmp_path / "fake_gaudi/manager.py").write_text(FAKE_MANAGER)
    monkeypatch.setenv("VLLM_PROMPT_CTX_BUCKET_MAX", "5")
    buckets = installed_manager_buckets(limits)
    assert (buckets.prompt, buckets.decode) == ([(1, 256, 5)], [(3, 1, 20)])
    assert "fake_gaudi" not in sys.modules


def test_the_old_fork_leaves_later_chunks_cold():
    linear = {"VLLM_EXPONENTIAL_BUCKETING": "false"}
    notes = old_fork_buckets(ServerLimits(8192, 1024, 8), linear).notes
    assert "only up to position 897." in notes[0]  # one token after 897 needs 8 blocks and a query of 128
    assert "1 to 128 tokens after more than 896" in notes[1]
    assert "897 to 1024 tokens after more than 0" in notes[1]
    short = old_fork_buckets(ServerLimits(8192, 1024, 8), {**linear, "VLLM_PROMPT_SEQ_BUCKET_MAX": "512"})
    assert "Chunks of 513 to 1024 tokens are cold even at the start of a prompt." in short.notes


@pytest.mark.parametrize("chunk", [1024, 8192])
def test_without_prefix_caching_the_old_fork_warms_only_first_chunks(chunk):
    linear = {"VLLM_EXPONENTIAL_BUCKETING": "false"}
    (note,) = old_fork_buckets(ServerLimits(8192, chunk, 8), linear, prefix_caching=False).notes
    assert "only a prompt's first chunk" in note


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("VLLM_BUCKETING_STRATEGY", "log", "strategy must be one of 'exp', 'lin', 'pad', got 'log'"),
        ("VLLM_PROMPT_SEQ_BUCKET_STEP", "0", "VLLM_PROMPT_SEQ_BUCKET_STEP must be a whole number from 1"),
        ("VLLM_DECODE_BS_BUCKET_MAX", "1k", "VLLM_DECODE_BS_BUCKET_MAX must be a whole number"),
        ("VLLM_DECODE_BS_BUCKET_MIN", "9", "MIN must not exceed its MAX, got 9 and 8"),
        ("VLLM_PROMPT_CTX_BUCKET_MAX", "99999999999", "more than 600,000"),
    ],
)
def test_bad_variables(name, value, message):
    with pytest.raises(ValueError, match=message):
        strategy_buckets(ServerLimits(4096, 512, 8), environ={"VLLM_BUCKETING_STRATEGY": "lin", name: value})
