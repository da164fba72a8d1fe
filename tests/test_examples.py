"""Runs every Python example of the README and the manual."""

import os
import re
import subprocess
import sys

import pytest

from dsa_indexer.scripts.tiny_model import write_tiny_model
from tests.scripts.launcher.machine import free_address
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "scripts" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.relative_to(ROOT)}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1)
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, tmp_path):
    (tmp_path / "example.py").write_text(EXAMPLES[name])
    if "from_pretrained" in EXAMPLES[name]:
        write_tiny_model("tiny-glm", tmp_path / "model", fp8=False)
    port = free_address().rpartition(":")[2]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *(launcher if "torchrun" in EXAMPLES[name] else []), "example.py"]
    result = subprocess.run(
        command,
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
