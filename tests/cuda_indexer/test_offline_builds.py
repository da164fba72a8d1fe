"""Real compilations for named GPUs, which need none."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.cuda import target
from dsa_indexer.cuda.hopper.quantization import launch as quantization
from dsa_indexer.cuda.hopper.runtime import compiler
from dsa_indexer.cuda.hopper.scoring import launch as scoring
from dsa_indexer.cuda.hopper.selection import launch as selection
from tests.support.paths import ROOT

SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
KERNELS = {f"_{name}_kernel" for name in ("store", "query", "score", "maxima", "segment", "merge", "slot")}
FAMILY_KERNELS = {
    "forced": {"_withdraw_kernel", "_splice_kernel"},
    "candidates": {"_pool_kernel", "_count_kernel", "_candidate_score_kernel", "_position_kernel"},
}


def build(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.cuda_indexer.offline", *map(str, arguments)]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    "capability", [each if each == 80 else pytest.param(each, marks=pytest.mark.slow) for each in SHARED_MEMORY_KIB]
)
def test_every_kernel_compiles_and_fits(capability):
    kernels = build(capability, "compile", "plain")
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY_KIB[capability] << 10
    assert any(kernel["fp8"] for kernel in kernels) == (capability > 80)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILY_KERNELS)
@pytest.mark.parametrize("capability", [80, 90, 120])
def test_the_families_kernels_compile_and_fit(capability, family):
    kernels = build(capability, "compile", family)
    assert {kernel["name"] for kernel in kernels} - KERNELS == FAMILY_KERNELS[family]
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY_KIB[capability] << 10


@pytest.mark.slow
@pytest.mark.parametrize("family", ["plain", *FAMILY_KERNELS])
def test_warmup_reaches_every_specialisation(family):
    counts = build(90, "serve", family)
    assert counts["served"] == counts["warmed"] == counts["announced"] >= len(KERNELS)


@pytest.mark.parametrize("heads", scoring.HEAD_COUNTS)
@pytest.mark.slow
def test_the_hopper_kernels_compile_once_and_overlap_their_products(heads, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert compiler.absence() is None
    builds = quantization.build(heads, scoring.HEAD_DIM), scoring.build(heads), selection.BUILD
    built = list(map(compiler.binary, builds))
    monkeypatch.setattr("cuda.core.Program", None)
    assert list(map(compiler.binary, builds)) == built

    def dump(build, *flags):
        (path,) = tmp_path.glob(f"*/*{build.operation}.cubin")
        tools = {"PATH": str(Path(triton.knobs.nvidia.nvdisasm.path).parent)}
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, *flags, path], env=tools, text=True)

    registers = dict(re.findall(r"Function (\w+):\s+REG:(\d+)", "".join(dump(each, "-res-usage") for each in builds)))
    assert set(registers) == {kernel.name for each in builds for kernel in each.kernels}
    # Or selection could not start beside the decoding kernel.
    assert (
        scoring.MOST_DECODE_THREADS * int(registers["score_decodes"]) + 256 * int(registers["select_best"]) <= 1 << 16
    )
    # ptxas can take the products of different keys for the same, and drop some or their sums.
    code = dump(builds[1], "-sass", "-fun", scoring.SCORE_DECODES.name)
    assert (code.count("QGMMA"), code.count("FFMA")) == (4 * 4, 4 * 32)
    for kernel in scoring.GENERAL_KERNELS.values():
        assert registers[kernel.name] == "168"  # with fewer, the scorers would wait for theirs for ever
        # Where the compiler cannot prove overlap safe, it silently waits for every product.
        code = dump(builds[1], "-sass", "-fun", kernel.name)
        waits = re.findall(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", code)
        assert waits == [wait for heads in (heads, 32) for wait in ["0x1"] * (heads // 4 - 1) + ["0x0"]]
        assert code.count("QGMMA") == 4 * len(waits)
        assert code.count("FFMA") >= 32 * len(waits)


def test_an_older_gpu_is_refused_at_start_up():
    with pytest.raises(RuntimeError, match="needs sm_80 or later, got sm_75"):
        target.for_capability((7, 5), 40)


@pytest.mark.parametrize("version", ["2.3.1", "3.5.1+git1234"])
def test_an_older_triton_is_refused_at_start_up(version, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    with pytest.raises(RuntimeError, match=f"needs Triton 3.6 or later, got {re.escape(version)}"):
        Indexer(IndexerConfig(), "cpu", "cuda")
