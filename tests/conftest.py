import os
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this as it defines a kernel, so it must be set before the cuda back end is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if item.get_closest_marker("vllm") and not find_spec("vllm"):
            item.add_marker(pytest.mark.skip(reason="needs vLLM, which scripts/install_cpu_vllm.sh installs"))


def pytest_runtest_setup(item):
    # vLLM settles its platform once for the process, so every test that imports it gets the same one.
    if item.get_closest_marker("vllm") and find_spec("vllm"):
        os.environ.update(DSA_INDEXER="1", DSA_INDEXER_CPU="1")
