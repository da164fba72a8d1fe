"""What the `Indexer` asks of a back end. Arguments arrive checked."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dsa_indexer.cache import Cache
from dsa_indexer.config import IndexerConfig
from dsa_indexer.planning.plan import BlockStep, DeviceStep, HostStep, Plan, Schedule
from dsa_indexer.sharding.key_shard import KeyShard

E4M3_MAX = 448.0
MIN_AMAX = 1e-4  # vLLM's floor on a row's largest magnitude, which keeps a zero row's scale positive


class Scratch:
    """Memory that one or more indexers on a stream use in turn."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: list[torch.Tensor] = []  # outgrown ones stay, since captured graphs may address them
        self._wanted = 0
        self.placeholder: torch.Tensor | None = None  # keeps room for a back end that uses the framework's allocator

    @property
    def held(self) -> int:
        return sum(buffer.numel() for buffer in self._buffers)

    def want(self, size: int) -> None:
        self._wanted = max(self._wanted, size)

    def take(self) -> torch.Tensor:
        if not self._buffers or self._buffers[-1].numel() < self._wanted:
            self._buffers.append(torch.empty(self._wanted, dtype=torch.uint8, device=self._device))
        return self._buffers[-1]


class WarmupStep(NamedTuple):
    """A schedule to run over rows that are all padding."""

    tokens: int
    schedule: Schedule
    every_dtype: bool  # whether the inputs' dtypes change what it compiles
    strided: bool = False  # whether q should be, so that it is never passed on as it is
    variant: Any = None  # which of a wrapper's paths it takes


class Backend(ABC):
    name: str
    detail: str  # how it runs here, in words
    fp8_max = E4M3_MAX
    wants_pad_block = False
    compiles = False
    key_shard = KeyShard()  # the part of each request that the cache holds
    needs_inference_mode = True  # if not, `store` and `select` run in the caller's mode, on tensors made in any

    def __init__(self, config: IndexerConfig, device: torch.device, scratch: Scratch) -> None:
        self.config = config
        self.device = device
        self.scratch = scratch

    def padded_tokens(self, tokens: int) -> int:
        return tokens

    def table_shape(self, requests: int, blocks: int) -> tuple[int, int]:
        """The shape in which a host plan keeps its block table."""
        return max(requests, 1), max(blocks, 1)

    def schedule_host(self, step: HostStep) -> Schedule:
        return Schedule()

    def schedule_device(self, step: DeviceStep) -> Schedule:
        return Schedule()

    def schedule_blocks(self, step: BlockStep) -> Schedule:
        return Schedule()

    def warmup_steps(self, token_totals: list[int]) -> list[WarmupStep]:
        """Reaches every shape that a step can, and those of steps padded to `token_totals`."""
        return []

    def warmup_plan(self, plan: Plan, step: WarmupStep) -> Plan:
        """Makes a plan of `step.tokens` rows of padding run that step."""
        return replace(plan, schedule=step.schedule)

    def warmup_graphs(self, token_totals: list[int]) -> int:
        """How many graphs or kernels those steps compile."""
        return 0

    def compilations(self) -> int:
        """The compiler's own count, for the process."""
        return 0

    def scored_pairs(self, plan: Plan) -> int:
        """The query-key pairs that `select` computes, padding included. May read the device."""
        return int(plan.visible[plan.visible > self.config.topk].sum())

    def chip(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"CPU with {torch.backends.cpu.get_cpu_capability()}"

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def reserve(self) -> None:
        self.scratch.take()

    def adopt(self, cache: Cache) -> None:  # noqa: B027 (most back ends take any cache)
        """Raises if the back end cannot use `cache` in place."""

    @abstractmethod
    def store(self, plan: Plan, k: torch.Tensor, cache: Cache) -> None:
        """`k` has from `plan.min_tokens` to `plan.padded_tokens` rows, as have the tensors below."""

    @abstractmethod
    def select(
        self,
        plan: Plan,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: Cache,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
    ) -> None:
        """Writes all of `out`, and all of `scores_out` (FP32, of its shape): each key's score, or -inf beside a -1."""

    @abstractmethod
    def scores(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
        """Writes the very bits that `select` ranks into `out`, which comes filled with -inf."""

    @abstractmethod
    def to_slots(self, plan: Plan, indices: torch.Tensor, block_stride: int, out: torch.Tensor) -> None:
        """Writes all of `out`, which may be `indices` itself."""
