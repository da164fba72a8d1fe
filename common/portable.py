"""What plain PyTorch above the back ends must do differently on Gaudi."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from dsa_indexer.checks import FP8
from dsa_indexer.planning.plan import Plan


@dataclass(frozen=True)
class Portable:
    """`dispatch` makes the one for a device."""

    gaudi_fp8_cast: Callable[[torch.Tensor], torch.Tensor] | None = None
    mark_step: Callable[[], None] | None = None  # in lazy mode

    @property
    def on_gaudi(self) -> bool:
        return self.gaudi_fp8_cast is not None

    def end_graph(self, plan: Plan) -> None:
        """Keeps operators out of their neighbours' graphs. Those of a device plan belong to the caller's."""
        if self.mark_step is not None and plan.kind == "host":
            self.mark_step()

    def to_fp8(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(FP8) if self.gaudi_fp8_cast is None else self.gaudi_fp8_cast(values)

    def movable(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view that every copying operator takes. PyTorch lacks some for FP8, and Gaudi lacks the view."""
        return tensor.view(torch.int8) if tensor.dtype == FP8 and not self.on_gaudi else tensor
