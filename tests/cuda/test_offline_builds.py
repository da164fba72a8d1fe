"""Real compilations for named GPUs, which need none."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dsa_indexer.cuda import target

SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
KERNELS = {f"_{name}_kernel" for name in ("store", "query", "score", "maxima", "segment", "merge", "slot")}


def build(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, str(Path(__file__).with_name("offline.py")), *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB)
def test_every_kernel_compiles_and_fits(capability):
    kernels = build(capability)
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY_KIB[capability] << 10
    assert any(kernel["fp8"] for kernel in kernels) == (capability > 80)


def test_warmup_reaches_every_specialisation():
    counts = build(90, "serve")
    assert counts["served"] == counts["warmed"] == counts["announced"] >= len(KERNELS)


def test_an_older_gpu_is_refused_at_start_up():
    with pytest.raises(RuntimeError, match="needs sm_80 or later, got sm_75"):
        target.for_capability((7, 5), 40)
