"""Everything that touches `habana_frameworks`. It is imported on use, since most machines lack it."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from dsa_indexer.checks import FP8
from dsa_indexer.key_format import E4M3_MAX
from dsa_indexer.platforms import Platform

# Gaudi 2 gives e4m3's top exponent to infinity and NaN.
FP8_MAX_BY_CHIP = {"GAUDI2": 240.0, "GAUDI3": E4M3_MAX}
COMPILE_BACKEND = "hpu_backend"


@dataclass(frozen=True)
class GaudiPlatform(Platform):
    lazy: bool
    on_gaudi = True

    def chip(self) -> str:
        return chip()

    def synchronize(self) -> None:
        synchronize()

    def flush(self) -> None:
        if self.lazy:
            mark_step()

    def to_fp8(self, values: torch.Tensor) -> torch.Tensor:
        return cast_to_fp8(values)


def _hpu() -> Any:
    import habana_frameworks.torch.core  # noqa: F401 (registers the device, its operators and hpu_backend)
    from habana_frameworks.torch import hpu

    return hpu


def _is_installed() -> bool:
    return "habana_frameworks" in sys.modules or importlib.util.find_spec("habana_frameworks") is not None


def is_available() -> bool:
    return _is_installed() and bool(_hpu().is_available())


def absence() -> str:
    return "it finds no card" if _is_installed() else "it is not installed"


def current_device() -> torch.device:
    return torch.device("hpu", _hpu().current_device())


def drives(device: torch.device) -> bool:
    return device.type == "hpu"


def chip() -> str:
    return str(_hpu().get_device_name())


def fp8_max() -> float:
    name = chip()
    for family, maximum in FP8_MAX_BY_CHIP.items():
        if name.startswith(family):  # variants add a letter, as in GAUDI2C
            return maximum
    raise ValueError(f"cache_dtype 'fp8' needs one of {', '.join(FP8_MAX_BY_CHIP)}, got {name!r}; use 'bf16'")


def is_lazy() -> bool:
    from habana_frameworks.torch.utils.internal import is_lazy

    return bool(is_lazy())


def mark_step() -> None:
    from habana_frameworks.torch import core

    core.mark_step()


def synchronize() -> None:
    _hpu().synchronize()


def compilations() -> int:
    return int(dict(_hpu().metrics.metric_global("graph_compilation").stats())["TotalNumber"])


def peak_memory_during(action: Callable[[], object]) -> int:
    """The most bytes that `action` held at once, beyond those held before it."""
    hpu = _hpu()
    hpu.synchronize()
    hpu.reset_peak_memory_stats()
    before = hpu.memory_allocated()
    action()
    hpu.synchronize()
    return int(hpu.max_memory_allocated() - before)


def as_hpu_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Captures `function` on its first call and replays it after. Lazy mode only."""

    class Program(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> Any:
            return function(*tensors)

    # With the tensor cache, each graph would keep its temporaries for good, far beyond the budget.
    return _hpu().wrap_in_hpu_graph(Program(), disable_tensor_cache=True)


def cast_to_fp8(values: torch.Tensor) -> torch.Tensor:
    return torch.ops.hpu.cast_to_fp8_v2(values, None, False, False, FP8)[0]


def fp8_products(q: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """FP32 `q @ keys.mT`."""
    return torch.ops.hpu.fp8_gemm_v2(q, False, keys, True, None, torch.float32)
