"""What plain PyTorch must do differently from one kind of device to another, and the modes that it runs in."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dsa_indexer.checks import FP8
from dsa_indexer.key_format import E4M3_MAX
from dsa_indexer.planning.plan import Plan

CPU_CACHE_BYTES = 4 << 20
FUSED_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # the fastest first


@dataclass(frozen=True)
class Platform:
    """A CPU or an NVIDIA GPU. `dispatch.choose_platform` gives Gaudi's subclass where that applies."""

    device: torch.device
    lazy: bool = False  # whether operators collect into a graph, as in Gaudi's lazy mode
    on_gaudi = False

    def chip(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"CPU with {torch.backends.cpu.get_cpu_capability()}"

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def is_capturing(self) -> bool:
        """Whether an HPU graph is being captured, which restricts collectives and writes."""
        return False

    def flush(self) -> None:
        """Ends the graph that Gaudi's lazy mode is collecting, unless a caller is capturing it."""

    def before_collective(self) -> None:
        """As `flush`, in a capture too."""

    def end_graph(self, plan: Plan) -> None:
        """Keeps operators out of their neighbours' graphs. Those of a device plan belong to the caller's."""
        if plan.kind == "host":
            self.flush()

    def new_result(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def fp8_max(self) -> float:
        return E4M3_MAX

    def to_fp8(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(FP8)

    def movable(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view that every copying operator takes. PyTorch lacks some for FP8, and Gaudi lacks the view."""
        return tensor.view(torch.int8) if tensor.dtype == FP8 and not self.on_gaudi else tensor

    def on_chip_bytes(self, compiled: bool) -> int | None:
        """How large an intermediate result may be and still stay on the chip, where small pieces pay."""
        return CPU_CACHE_BYTES if self.device.type == "cpu" and not compiled else None

    def operand(self, values: torch.Tensor) -> torch.Tensor:
        """Quantised queries or keys as `products` takes them. BF16 holds FP8 exactly, but is slow on most CPUs."""
        return values.bfloat16() if self.device.type == "cuda" else values.float()

    def products(self, q: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """`q @ keys.mT`, summed in FP32. It is rounded to BF16, except on a CPU."""
        return torch.bmm(q, keys.transpose(1, 2))

    def fused_attention(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, scale: float, causal: bool
    ) -> torch.Tensor:
        """The tensors are [requests, heads, tokens, size], and `bias` is [requests, 1, queries, keys]."""
        with sdpa_kernel(FUSED_KERNELS, set_priority=True) if self.device.type == "cuda" else nullcontext():
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, scale=scale)


def inference() -> AbstractContextManager[Any]:
    """One mode for every call, since compiled programs are keyed by it. A caller's trace keeps its own."""
    return torch.no_grad() if torch.compiler.is_compiling() else torch.inference_mode()


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A caller's autocast would round the scores, and fails on FP8 tensors."""
    enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else nullcontext()
