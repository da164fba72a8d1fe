"""Every way an indexer can run on this machine, as pytest parameters."""

import pytest
import torch

ON_GPU = torch.cuda.is_available()
interpreted = pytest.mark.skipif(ON_GPU, reason="with a GPU, Triton compiles instead")

HPU_ON_CPU = pytest.param({"device": "cpu", "backend": "hpu"}, id="hpu-on-cpu")
REFERENCE = pytest.param({"device": "cpu", "backend": "reference"}, id="reference")
INTERPRETER = pytest.param({"device": "cpu", "backend": "cuda"}, id="interpreter", marks=interpreted)
CUDA = pytest.param({"device": "cuda", "backend": "cuda"}, id="cuda", marks=pytest.mark.gpu)
CUDA_WITHOUT_FP8 = pytest.param(
    {"device": "cuda", "backend": "cuda", "emulate_fp8": True}, id="cuda-without-fp8", marks=pytest.mark.gpu
)
HPU_ON_GPU = pytest.param({"device": "cuda", "backend": "hpu"}, id="hpu-on-gpu", marks=pytest.mark.gpu)

TRITON = [INTERPRETER, CUDA, CUDA_WITHOUT_FP8]
FAST = [HPU_ON_CPU, HPU_ON_GPU, *TRITON]
ALL = [REFERENCE, *FAST]
