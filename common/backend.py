"""What `Indexer` and `SparseAttention` ask of a back end. Arguments arrive checked."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from dsa_indexer.budget import Budget
from dsa_indexer.cache import Cache
from dsa_indexer.config import IndexerConfig
from dsa_indexer.families.candidate_blocks import hide_unlisted
from dsa_indexer.key_format import E4M3_MAX
from dsa_indexer.planning.lengths import DeviceLengths, DeviceRows
from dsa_indexer.planning.plan import Plan, Schedule, Step
from dsa_indexer.platforms import Platform
from dsa_indexer.sharding.key_shard import KeyShard


class Padding:
    """The shapes to which host plans are padded. These are the exact ones."""

    def tokens(self, tokens: int) -> int:
        return tokens

    def table(self, requests: int, blocks: int) -> tuple[int, int]:
        return max(requests, 1), max(blocks, 1)


class Traits(NamedTuple):
    """Facts about a back end, which hold for its wrappers too."""

    name: str
    detail: str  # how it runs here, in words
    compiles: bool = False
    makes_graphs: bool = False  # of the hpu back end's programs; Gaudi compiles single operators otherwise
    compilations: Callable[[], int] = int  # the compiler's own count, for the process
    fp8_max: float = E4M3_MAX
    padding: Padding = Padding()
    wants_pad_block: bool = False
    needs_inference_mode: bool = True  # if not, `store` and `select` run in the caller's mode, on tensors made in any
    expand_lengths: Callable[[DeviceLengths], DeviceRows] | None = None  # a kernel that does a device plan's arithmetic


class WarmupStep(NamedTuple):
    """Work to run over rows that are all padding."""

    tokens: int
    prepare: Callable[[Plan], Plan]  # makes a plan of that many rows run it
    every_dtype: bool  # whether the inputs' dtypes change what it compiles
    strided: bool = False  # whether q should be, so that it is never passed on as it is

    def then(self, change: Callable[[Plan], Plan]) -> "WarmupStep":
        return self._replace(prepare=lambda plan: change(self.prepare(plan)))


class Warmup(NamedTuple):
    steps: list[WarmupStep]
    graphs: int  # or kernels, that they compile


def with_schedule(schedule: Schedule) -> Callable[[Plan], Plan]:
    return lambda plan: replace(plan, schedule=schedule)


Change = Callable[[torch.Tensor], torch.Tensor]


class Call(NamedTuple):
    """The tensors of a call of `select` or `scores`. Each has a row for each token, and any strides."""

    q: torch.Tensor
    weights: torch.Tensor
    out: torch.Tensor  # the int32 indices, or all the FP32 scores
    scores_out: torch.Tensor | None = None
    candidates: torch.Tensor | None = None
    candidates_out: torch.Tensor | None = None

    @property
    def selects(self) -> bool:
        return self.out.dtype == torch.int32

    @property
    def outputs(self) -> list[torch.Tensor]:
        return [each for each in (self.out, self.scores_out, self.candidates_out) if each is not None]

    def map(self, queries: Change, candidates: Change, outputs: Change) -> "Call":
        """The same kind of call on other tensors. `queries` changes both `q` and `weights`."""
        return Call(
            queries(self.q),
            queries(self.weights),
            outputs(self.out),
            None if self.scores_out is None else outputs(self.scores_out),
            None if self.candidates is None else candidates(self.candidates),
            None if self.candidates_out is None else outputs(self.candidates_out),
        )

    def part(self, rows: slice) -> "Call":
        def cut(tensor: torch.Tensor) -> torch.Tensor:
            return tensor[rows]

        return self.map(cut, cut, cut)

    def blank(self) -> None:
        """Answers every row as padding."""
        for output in self.outputs:
            output.fill_(-1 if output.dtype == torch.int32 else -torch.inf)


class Backend(ABC):
    traits: Traits
    key_shard = KeyShard()  # the part of each request that the cache holds

    def __init__(self, config: IndexerConfig, platform: Platform, budget: Budget) -> None:
        self.config, self.platform, self.budget = config, platform, budget
        self.device = platform.device

    def schedule(self, step: Step) -> Schedule:
        return Schedule()

    def find_shared_pages(self, plan: Plan) -> Plan:
        """Adds to the schedule what it learns from the rows and the table. It holds for those alone."""
        return plan

    def warmup(self, token_totals: list[int]) -> Warmup:
        """Reaches every shape that a step can, and those of steps padded to `token_totals`."""
        return Warmup([], 0)

    def scored_pairs(self, plan: Plan) -> int:
        """The query-key pairs that `select` computes, padding included. May read the device."""
        return int(plan.visible[plan.visible > self.config.topk].sum())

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
        """Writes all of `out`, and all of `scores_out` (FP32, of its shape): each key's score, or -inf beside a -1.

        The config's `first_keys` and `recent_keys` outrank every score, and `scores_out` has their true ones.
        """

    @abstractmethod
    def scores(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
        """Writes the very bits that `select` ranks into `out`, which comes filled with -inf."""

    @abstractmethod
    def to_slots(self, plan: Plan, indices: torch.Tensor, block_stride: int, out: torch.Tensor) -> None:
        """Writes all of `out`, which may be `indices` itself."""

    def select_as_source(self, plan: Plan, call: Call, cache: Cache) -> None:
        """As `select`, and writes all of `call.candidates_out`: each row's best blocks, ascending, then -1."""
        raise NotImplementedError

    def select_among(self, plan: Plan, call: Call, cache: Cache) -> None:
        """As `select`, over the visible keys of the blocks in `call.candidates`, whose values are unchecked.

        A row that sees at most topk keys lists them all, whatever its candidates are.
        """
        raise NotImplementedError

    def scores_among(self, plan: Plan, call: Call, cache: Cache) -> None:
        """As `scores`, for `select_among`. A back end overrides this where the two selections round differently."""
        assert call.candidates is not None
        self.scores(plan, call.q, call.weights, cache, call.out)
        hide_unlisted(self.config, plan.visible, call.candidates, call.out)

    def run(self, plan: Plan, call: Call, cache: Cache) -> None:
        """The way to the three methods above, which a wrapper does not have."""
        if call.candidates_out is not None:
            self.select_as_source(plan, call, cache)
        elif call.candidates is not None:
            (self.select_among if call.selects else self.scores_among)(plan, call, cache)
        elif call.selects:
            self.select(plan, call.q, call.weights, cache, call.out, call.scores_out)
        else:
            self.scores(plan, call.q, call.weights, cache, call.out)


class Wrapper(Backend):
    """Adds a feature to any back end. Each kind ranks in its own way, and passes on what it leaves alone."""

    def __init__(self, config: IndexerConfig, inner: Backend, budget: Budget) -> None:
        super().__init__(config, inner.platform, budget)
        self.inner, self.key_shard = inner, inner.key_shard
        self.traits = inner.traits._replace(needs_inference_mode=True)

    def schedule(self, step: Step) -> Schedule:
        return self.inner.schedule(step)

    def find_shared_pages(self, plan: Plan) -> Plan:
        return self.inner.find_shared_pages(plan)

    def warmup(self, token_totals: list[int]) -> Warmup:
        return self.inner.warmup(token_totals)

    def scored_pairs(self, plan: Plan) -> int:
        return self.inner.scored_pairs(plan)

    def adopt(self, cache: Cache) -> None:
        self.inner.adopt(cache)

    def store(self, plan: Plan, k: torch.Tensor, cache: Cache) -> None:
        self.inner.store(plan, k, cache)

    def select(
        self,
        plan: Plan,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: Cache,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
    ) -> None:
        self.run(plan, Call(q, weights, out, scores_out), cache)

    def scores(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
        self.run(plan, Call(q, weights, out), cache)

    @abstractmethod
    def run(self, plan: Plan, call: Call, cache: Cache) -> None:
        """Serves every kind of call."""

    def to_slots(self, plan: Plan, indices: torch.Tensor, block_stride: int, out: torch.Tensor) -> None:
        self.inner.to_slots(plan, indices, block_stride, out)


class AttentionBackend(ABC):
    def warmup_tokens(self, q_dtype: torch.dtype, latents: torch.Tensor, token_totals: list[int]) -> list[int]:
        """Calls with these numbers of tokens compile all that any call within the limits, or of those totals, can."""
        return []

    @abstractmethod
    def attend(
        self,
        q: torch.Tensor,
        latents: torch.Tensor,
        slots: torch.Tensor,
        out: torch.Tensor,
        lse_out: torch.Tensor | None,
    ) -> None:
        """Writes all of `out` and `lse_out`, for at least one token."""
