import os

import pytest

from dsa_indexer.warmup.server_buckets import ServerLimits, design_buckets


@pytest.fixture(autouse=True)
def _no_server_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def long_limits():
    return ServerLimits(131072, 8192, 32, num_blocks=8192)


@pytest.fixture(scope="session")
def long_buckets(long_limits):
    return design_buckets(long_limits)
