"""Chooses a device and a back end, and says why. Back ends are imported only once chosen."""

import importlib.util
from typing import NamedTuple

import torch

from dsa_indexer import checks
from dsa_indexer.backend import AttentionBackend, Backend
from dsa_indexer.budget import Budget
from dsa_indexer.checks import Unavailable
from dsa_indexer.config import IndexerConfig
from dsa_indexer.latent_format import AttentionShape
from dsa_indexer.platforms import Platform
from dsa_indexer.reference import ReferenceAttention, ReferenceBackend

BACKENDS = ("hpu", "cuda", "reference")
DEFAULT_BACKENDS = {"hpu": "hpu", "cuda": "cuda", "cpu": "hpu"}
OLDEST_TRITON = (3, 6)


class BackendChoice(NamedTuple):
    name: str
    reason: str
    compile: bool | None
    emulate_fp8: bool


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
            raise Unavailable(f"device {device!r} needs habana_frameworks and a Gaudi card; {gaudi.absence()}")
        chosen = gaudi.current_device()
    elif kind == "cuda":
        if int(number or 0) >= torch.cuda.device_count():
            raise Unavailable(f"device {device!r} is not there: PyTorch sees {torch.cuda.device_count()} GPUs")
        chosen = torch.device("cuda", int(number) if number else torch.cuda.current_device())
    else:
        chosen = torch.device("cpu")
    return chosen, f"{kind} was asked for"


def choose_platform(device: str | torch.device | Platform) -> tuple[Platform, str]:
    from dsa_indexer.hpu import gaudi

    if isinstance(device, Platform):  # the estimate traces programs for a card that is not there
        return device, f"{device.chip()} was asked for"
    chosen, reason = choose_device(device)
    return gaudi.GaudiPlatform(chosen, gaudi.is_lazy()) if gaudi.drives(chosen) else Platform(chosen), reason


def choose_backend(name: str, device: torch.device, compile: bool | None, emulate_fp8: bool) -> BackendChoice:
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
    if name == "cuda":
        _require_triton()
    if name == "reference" and device.type == "hpu":
        raise ValueError("the reference back end computes in FP64, which Gaudi lacks: pass device='cpu'")
    return BackendChoice(name, reason, compile, emulate_fp8)


def create_backend(choice: BackendChoice, config: IndexerConfig, platform: Platform, budget: Budget) -> Backend:
    if choice.name == "hpu":
        from dsa_indexer.hpu.indexer.backend import HpuBackend

        if config.key_format.exponent_bytes:
            raise ValueError(f"scale_format={config.scale_format!r} needs the cuda back end, got the hpu back end")
        return HpuBackend(config, platform, budget, choice.compile)
    if choice.name == "cuda":
        from dsa_indexer.cuda.backend import CudaBackend

        return CudaBackend(config, platform, budget, choice.emulate_fp8)
    return ReferenceBackend(config, platform, budget)


def create_attention(
    choice: BackendChoice, config: IndexerConfig, shape: AttentionShape, platform: Platform, budget: Budget
) -> AttentionBackend:
    if choice.name == "reference":
        return ReferenceAttention(shape)
    from dsa_indexer.hpu.attention.backend import HpuAttention

    plain = HpuAttention(config, shape, platform, budget, choice.compile)
    if choice.name == "cuda":
        from dsa_indexer.cuda import attention, target

        if attention.serves(shape):
            gpu = target.describe(platform.device, choice.emulate_fp8)
            return attention.CudaAttention(shape, config.topk, gpu, budget, plain)
    return plain


def _require_triton() -> None:
    remedy = "or pass backend='hpu' for plain PyTorch"
    if importlib.util.find_spec("triton") is None:
        raise Unavailable(f"the cuda back end needs Triton: install it, {remedy}")
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
        oldest = ".".join(map(str, OLDEST_TRITON))
        raise Unavailable(
            f"the cuda back end needs Triton {oldest} or later, got {triton.__version__}: upgrade, {remedy}"
        )
