"""What plain PyTorch must do differently from one kind of device to another, and the modes that it runs in."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from dsa_indexer.checks import FP8
from dsa_indexer.planning.plan import Plan


@dataclass(frozen=True)
class Platform:
    """A CPU or an NVIDIA GPU. `dispatch.platform_for` gives Gaudi's subclass where that applies."""

    device: torch.device
    on_gaudi = False

    def chip(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"CPU with {torch.backends.cpu.get_cpu_capability()}"

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def flush(self) -> None:
        """Ends the graph that Gaudi's lazy mode is collecting."""

    def end_graph(self, plan: Plan) -> None:
        """Keeps operators out of their neighbours' graphs. Those of a device plan belong to the caller's."""
        if plan.kind == "host":
            self.flush()

    def to_fp8(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(FP8)

    def movable(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view that every copying operator takes. PyTorch lacks some for FP8, and Gaudi lacks the view."""
        return tensor.view(torch.int8) if tensor.dtype == FP8 and not self.on_gaudi else tensor


def inference() -> AbstractContextManager[Any]:
    """One mode for every call, since compiled programs are keyed by it. A caller's trace keeps its own."""
    return torch.no_grad() if torch.compiler.is_compiling() else torch.inference_mode()


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A caller's autocast would round the scores, and fails on FP8 tensors."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()
