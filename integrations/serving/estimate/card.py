"""A Gaudi card that is not there: its programs run on tensors without data, and a `Tally` sees them."""

from dataclasses import dataclass, field
from typing import Any

import torch

from dsa_indexer.checks import FP8
from dsa_indexer.hpu.gaudi import GaudiPlatform
from dsa_indexer.hpu.runner import Program, Runner
from dsa_indexer.integrations.serving.estimate import rates
from dsa_indexer.integrations.serving.estimate.tally import Tally
from dsa_indexer.sharding.lone_rank import LoneRank

META = torch.device("meta")


@dataclass(frozen=True)
class TracedPlatform(GaudiPlatform):
    chip_name: str = "GAUDI2"
    tally: Tally = field(kw_only=True)
    attention_share: float = rates.FUSED_ATTENTION_SHARE

    def chip(self) -> str:
        return self.chip_name

    def is_capturing(self) -> bool:
        return False

    def flush(self) -> None:
        pass

    def before_collective(self) -> None:
        pass

    def to_fp8(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(FP8)

    def products(self, q: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return self.tally.matmul(q, keys, q.new_empty((*q.shape[:2], keys.shape[1]), dtype=torch.bfloat16))

    def fused_attention(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, scale: float, causal: bool
    ) -> torch.Tensor:
        flops = 4 * q.shape[:3].numel() * k.shape[2] * max(q.shape[3], v.shape[3]) / (1 + causal)
        result = q.new_empty((*q.shape[:3], v.shape[3]))
        self.tally.fused_attention([q, k, v] + ([] if bias is None else [bias]), flops, self.attention_share, result)
        return result


class TracedRunner(Runner):
    def __init__(self, tally: Tally) -> None:
        self._tally = tally

    def run(self, program: Program, *tensors: Any, **constants: Any) -> Any:
        with self._tally:
            results = program(*tensors, **constants)
        self._tally.end_program(results)
        return results


class TracedRanks(LoneRank):
    def __init__(self, size: int, tally: Tally) -> None:
        super().__init__(0, size)
        self._tally = tally

    def _count(self, received_bytes: int) -> None:
        self._tally.collective(received_bytes)
