"""Asks the bucketing manager of an installed `vllm_gaudi` or `vllm_hpu_extension` for its buckets."""

import importlib.util
import json
import os
import subprocess
import sys

from dsa_indexer.checks import Unavailable
from dsa_indexer.warmup.server_buckets.bucket_set import BucketSet
from dsa_indexer.warmup.server_buckets.limits import ServerLimits

MANAGER_MODULES = {
    "vllm_gaudi": "vllm_gaudi.extension.bucketing.common",
    "vllm_hpu_extension": "vllm_hpu_extension.bucketing.common",
}
TIMEOUT_SECONDS = 120
ANSWER_MARK = "dsa-indexer buckets:"  # the packages log to the same stream

# Both packages keep their manager and their settings in globals, which a server in this process would share.
QUESTION = f"""
import importlib, json, sys
sys.path[:], module, arguments, blocks = json.loads(sys.argv[1])
manager = importlib.import_module(module).HPUBucketingManager()
manager.initialize(**arguments)
manager.num_hpu_blocks = blocks
manager.generate_prompt_buckets()
manager.generate_decode_buckets()
print("\\n{ANSWER_MARK}", json.dumps([manager.prompt_buckets, manager.decode_buckets], default=int))
"""


def installed_manager() -> str | None:
    """The name of the package that would be asked, if either is installed."""
    return next((package for package in MANAGER_MODULES if importlib.util.find_spec(package)), None)


def installed_manager_buckets(limits: ServerLimits, prefix_caching: bool = True) -> BucketSet:
    """The buckets that the package makes for these limits under this process's `VLLM_*` variables."""
    package = installed_manager()
    if package is None:
        raise Unavailable(f"neither {' nor '.join(MANAGER_MODULES)} is installed, so there is no manager to ask")
    arguments = {
        "max_num_seqs": limits.max_num_seqs,
        "max_num_prefill_seqs": limits.max_prefill_seqs,
        "block_size": limits.block_size,
        "max_num_batched_tokens": limits.chunk_size,
        "max_model_len": limits.max_model_len,
    }
    if package == "vllm_gaudi" and limits.speculative_tokens:
        arguments["num_speculative_tokens"] = limits.speculative_tokens
    environ = {"VLLM_PREFIX_CACHING": str(prefix_caching), **os.environ}
    if limits.contiguous_pa:
        environ["VLLM_CONTIGUOUS_PA"] = "true"
    question = json.dumps([sys.path, MANAGER_MODULES[package], arguments, limits.cache_blocks], default=str)
    try:
        child = subprocess.run(
            [sys.executable, "-c", QUESTION, question],
            env=environ,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"the bucketing manager of {package} gave no answer in {TIMEOUT_SECONDS} s") from None
    if child.returncode or ANSWER_MARK not in child.stdout:
        cause = (child.stderr.strip().splitlines() or [f"exit status {child.returncode}"])[-1]
        if f"No module named '{package}." in cause:
            cause += "; this release has no manager (PyPI's vllm-hpu-extension 0.1 is obsolete)"
        raise Unavailable(f"the bucketing manager of {package} failed: {cause}")
    prompt, decode = json.loads(child.stdout.rpartition(ANSWER_MARK)[2].splitlines()[0])
    return BucketSet(sorted(map(tuple, prompt)), sorted(map(tuple, decode)), [f"These are {package}'s own buckets."])
