import os
import shutil

import pytest
import torch

from dsa_indexer.cuda import choice
from tests.cuda_indexer.hopper import emulated_hopper


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["emulated", "sm_90"])
def device(request, monkeypatch):
    monkeypatch.delenv(choice.VARIABLE, raising=False)
    if request.param == "cuda":
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs sm_90")
    elif not os.environ.get("TRITON_INTERPRET") or not shutil.which("g++"):
        pytest.skip("the emulation needs g++, and Triton's interpreter for slots")
    else:
        emulated_hopper.emulate(monkeypatch)
    return request.param
