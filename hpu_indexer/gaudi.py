"""Everything that touches `habana_frameworks`. It is imported on use, since most machines lack it."""

import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dsa_indexer.checks import FP8
from dsa_indexer.key_format import E4M3_MAX
from dsa_indexer.platforms import Platform

COMPILE_BACKEND = "hpu_backend"


class Chip(NamedTuple):
    fp8_max: float
    sram_bytes: int


# Gaudi 2 gives e4m3's top exponent to infinity and NaN.
CHIPS = {"GAUDI2": Chip(240.0, 48 << 20), "GAUDI3": Chip(E4M3_MAX, 96 << 20)}


def family(chip_name: str) -> str | None:
    """Its key in `CHIPS`. Variants add a letter, as in GAUDI2C."""
    return next((name for name in CHIPS if chip_name.startswith(name)), None)


@dataclass(frozen=True)
class GaudiPlatform(Platform):
    on_gaudi = True

    def chip(self) -> str:
        return chip()

    def synchronize(self) -> None:
        synchronize()

    def is_capturing(self) -> bool:
        return self.lazy and bool(_hpu().is_current_stream_capturing())

    def flush(self) -> None:
        # An HPU graph keeps, for good, each tensor that one of its recipes makes and another updates in place.
        if self.lazy and not self.is_capturing():
            mark_step()

    def before_collective(self) -> None:
        if self.lazy:
            mark_step()

    def new_result(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """An operator's output. An empty tensor would be an input of its recipe, which an HPU graph keeps."""
        return torch.arange(1, dtype=torch.int32, device=self.device).new_zeros(shape, dtype=dtype)

    def fp8_max(self) -> float:
        if not (name := family(self.chip())):
            raise ValueError(f"cache_dtype 'fp8' needs one of {', '.join(CHIPS)}, got {self.chip()!r}; use 'bf16'")
        return CHIPS[name].fp8_max

    def to_fp8(self, values: torch.Tensor) -> torch.Tensor:
        return torch.ops.hpu.cast_to_fp8_v2(values, None, False, False, FP8)[0]

    def on_chip_bytes(self, compiled: bool) -> int | None:
        """Half of the SRAM, so that one piece is read while the next is made. Lazy mode pays for each operator."""
        name = family(self.chip())
        return CHIPS[name].sram_bytes // 2 if compiled and name and not self.lazy else None

    def operand(self, values: torch.Tensor) -> torch.Tensor:
        return values

    def products(self, q: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        if q.dtype == FP8:
            return torch.ops.hpu.fp8_gemm_v2(q, False, keys, True, None, torch.bfloat16)
        return super().products(q, keys)

    def fused_attention(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, scale: float, causal: bool
    ) -> torch.Tensor:
        """With the accurate softmax: vllm-gaudi's `fast` one has given wrong rows in deep layers."""
        from habana_frameworks.torch.hpex.kernels import FusedSDPA

        size = max(q.shape[3], v.shape[3])  # the kernel takes one
        padded = (torch.nn.functional.pad(x, (0, size - x.shape[3])) if x.shape[3] < size else x for x in (q, k, v))
        return FusedSDPA.apply(*padded, bias, 0.0, causal, scale, "None", True, None, "right")[..., : v.shape[3]]


def _hpu() -> Any:
    import habana_frameworks.torch.core  # noqa: F401 (registers the device, its operators and hpu_backend)
    from habana_frameworks.torch import hpu

    return hpu


def _is_installed() -> bool:
    return "habana_frameworks" in sys.modules or importlib.util.find_spec("habana_frameworks") is not None


def is_available() -> bool:
    return _is_installed() and bool(_hpu().is_available())


def prepare_collectives() -> None:
    """Where the bridge is installed, registers HCCL and lets HPU graphs capture it, as vllm-gaudi does."""
    if _is_installed():
        os.environ.setdefault("PT_HPU_ENABLE_LAZY_COLLECTIVES", "true")
        import habana_frameworks.torch.distributed.hccl  # noqa: F401


def absence() -> str:
    return "it finds no card" if _is_installed() else "it is not installed"


def current_device() -> torch.device:
    return torch.device("hpu", _hpu().current_device())


def drives(device: torch.device) -> bool:
    return device.type == "hpu"


def chip() -> str:
    return str(_hpu().get_device_name())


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
