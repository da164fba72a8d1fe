"""Chooses a device and a back end, and says why. Back ends are imported only once chosen."""

import importlib.util

import torch

from dsa_indexer import checks
from dsa_indexer.backend import Backend, Scratch
from dsa_indexer.config import IndexerConfig
from dsa_indexer.portable import Portable
from dsa_indexer.reference import ReferenceBackend

BACKENDS = ("hpu", "cuda", "reference")
DEFAULT_BACKENDS = {"hpu": "hpu", "cuda": "cuda", "cpu": "hpu"}


def choose_device(device: str | torch.device) -> tuple[torch.device, str]:
    from dsa_indexer.hpu import gaudi

    if device == "auto":
        if gaudi.is_available():
            return gaudi.current_device(), "Gaudi is available"
        if torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device()), "CUDA is available and Gaudi is not"
        return torch.device("cpu"), "neither Gaudi nor CUDA is available"
    kind, _, number = str(device).partition(":")
    if not isinstance(device, (str, torch.device)) or kind not in DEFAULT_BACKENDS or not (number or "0").isdecimal():
        raise ValueError(f"device must be 'auto', 'hpu', 'cuda', 'cuda:N' or 'cpu', got {device!r}")
    if kind == "hpu":
        if not gaudi.is_available():
            raise RuntimeError(f"device {device!r} needs habana_frameworks and a Gaudi card; {gaudi.absence()}")
        chosen = gaudi.current_device()
    elif kind == "cuda":
        if int(number or 0) >= torch.cuda.device_count():
            raise RuntimeError(f"device {device!r} is not there: PyTorch sees {torch.cuda.device_count()} GPUs")
        chosen = torch.device("cuda", int(number) if number else torch.cuda.current_device())
    else:
        chosen = torch.device("cpu")
    return chosen, f"{kind} was asked for"


def portable_for(device: torch.device) -> Portable:
    from dsa_indexer.hpu import gaudi

    if not gaudi.drives(device):
        return Portable()
    return Portable(gaudi.cast_to_fp8, gaudi.mark_step if gaudi.is_lazy() else None)


def create_backend(
    name: str, config: IndexerConfig, device: torch.device, scratch: Scratch, compile: bool | None, emulate_fp8: bool
) -> tuple[Backend, str]:
    checks.choice("backend", name, ("auto", *BACKENDS))
    checks.choice("compile", compile, (None, True, False))
    checks.choice("emulate_fp8", emulate_fp8, (True, False))
    reason = f"the {name} back end was asked for"
    if name == "auto":
        name = DEFAULT_BACKENDS[device.type]
        reason = f"the {name} back end is the default on {device.type}"
    if compile is not None and name != "hpu":
        raise ValueError(f"compile applies to the hpu back end alone, got backend {name!r}")
    if emulate_fp8 and name != "cuda":
        raise ValueError(f"emulate_fp8 applies to the cuda back end alone, got backend {name!r}")

    if name == "hpu":
        from dsa_indexer.hpu.indexer.backend import HpuBackend

        return HpuBackend(config, device, scratch, compile), reason
    if name == "cuda":
        if importlib.util.find_spec("triton") is None:
            raise RuntimeError("the cuda back end needs Triton: install it, or pass backend='hpu' for plain PyTorch")
        from dsa_indexer.cuda.backend import CudaBackend

        return CudaBackend(config, device, scratch, emulate_fp8), reason
    if device.type == "hpu":
        raise ValueError("the reference back end computes in FP64, which Gaudi lacks: pass device='cpu'")
    return ReferenceBackend(config, device, scratch), reason
