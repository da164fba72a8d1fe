"""Real compilations of the prologue and planning kernels, which need no GPU."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.paths import ROOT


@pytest.mark.parametrize("capability", [80, pytest.param(90, marks=pytest.mark.slow)])
def test_each_kind_of_layer_compiles_once(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.cuda_indexer.triton.offline_prologue", str(capability)]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    names, shared_bytes, uses_fp8 = zip(*json.loads(result.stdout.splitlines()[-1]), strict=True)
    assert Counter(names) == {"_query_kernel": 3, "_key_kernel": 4, "_expand_kernel": 1}
    assert max(shared_bytes) <= 48 << 10
    assert any(uses_fp8) == (capability > 80)
