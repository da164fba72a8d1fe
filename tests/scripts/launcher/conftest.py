import functools
import os
from types import SimpleNamespace

import pytest

from dsa_indexer.scripts.launcher import buckets, installed
from tests.scripts.launcher.machine import Machine


@functools.cache
def design_once(*arguments, design=buckets.design_buckets):
    return design(*arguments)


@pytest.fixture
def machine(tmp_path, capsys, monkeypatch):
    def design(limits, prompt_cap, decode_cap, steps, bound, real=buckets.design_buckets):
        return (design_once if steps is None else real)(limits, prompt_cap, decode_cap, steps, bound)

    monkeypatch.setattr(buckets, "design_buckets", design)
    # A real vLLM beside this interpreter must stay out of sight, and nothing may replace the test's process.
    (own_scripts := tmp_path / "python-bin").mkdir()
    monkeypatch.setattr(installed, "sysconfig", SimpleNamespace(get_path=lambda _: str(own_scripts)))
    monkeypatch.setattr(installed, "find_spec", lambda _: None)
    monkeypatch.setattr(os, "execvpe", lambda *arguments: pytest.fail(f"started {arguments[1]}"))
    monkeypatch.chdir(tmp_path)
    return Machine(tmp_path, capsys)
