"""Some of a step's rows, planned as a step of their own."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from dsa_indexer.backend import Backend, Call, WarmupStep
from dsa_indexer.budget import Budget
from dsa_indexer.cache import Cache
from dsa_indexer.config import IndexerConfig, decode_tokens
from dsa_indexer.planning.host import upload_all
from dsa_indexer.planning.plan import HostStep, Plan, Rows
from dsa_indexer.planning.rows import competing_tokens
from dsa_indexer.sharding.base import sharded_purpose

HEIGHT_DIVISORS = (16, 4, 2, 1)


class Piece(NamedTuple):
    """Consecutive tokens of one request."""

    request: int
    first_row: int  # in the caller's tensors
    rows: int
    seen: int  # by its last token
    decoding: bool  # of the whole request


class Substep(NamedTuple):
    plan: Plan
    source: torch.Tensor  # the caller's row for each of its own


class Destination(NamedTuple):
    """Row `places[i]` of a result goes to the caller's row `targets[i]`. A spare entry repeats a real one."""

    places: torch.Tensor
    targets: torch.Tensor


Task = tuple[Substep, Destination]
Attach = Callable[[Plan, Substep], Plan]
"""Makes a warmup plan run a substep."""


class Substeps:
    """Makes and runs substeps of up to `room` rows, each of which takes `row_bytes` of the `budget`."""

    def __init__(self, backend: Backend, config: IndexerConfig, budget: Budget, row_bytes: int) -> None:
        self._config, self._platform, traits = config, backend.platform, backend.traits
        # Fewer rows than this would be taken for a decode, whose kernel may round differently.
        self._least_prefill = decode_tokens(config) + 1
        fit = budget.how_many_fit(sharded_purpose(traits.name), row_bytes, self._least_prefill)
        self.room = min(fit, config.max_num_batched_tokens)
        self._heights: list[int] = []
        self.pads = traits.name == "hpu" and config.pad
        if self.pads:
            self._heights = sorted({traits.padding.tokens(max(self.room // each, 1)) for each in HEIGHT_DIVISORS})

    def rows_of(self, pieces: Iterable[Piece]) -> int:
        return sum(map(self._length, pieces))

    def height(self, rows: int) -> int:
        return next((height for height in self._heights if height >= rows), max(rows, 1))

    def cut(self, pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
        """Lists of at most `room` rows."""
        taken: list[Piece] = []
        left = self.room
        for piece in pieces:
            while self._length(piece) > left:
                if left >= self._length(piece._replace(rows=1)):
                    taken.append(piece._replace(rows=left, seen=piece.seen - piece.rows + left))
                    piece = piece._replace(first_row=piece.first_row + left, rows=piece.rows - left)
                yield taken
                taken, left = [], self.room
            taken.append(piece)
            left -= self._length(piece)
        if taken:
            yield taken

    def make(
        self, backend: Backend, parent: Plan, pieces: Sequence[Piece], height: int, table: torch.Tensor | None = None
    ) -> Substep:
        """`table` has a row for each piece. Without it, each reads its request's row of the parent's."""
        config = self._config
        lengths = np.array([self._length(piece) for piece in pieces], dtype=np.int64)
        step = HostStep(
            lengths.cumsum() - lengths, lengths, np.maximum([piece.seen for piece in pieces], lengths).astype(np.int64)
        )
        request_ids, nowhere = np.full((2, height), -1, dtype=np.int32)
        seen, decoding, source = np.zeros((3, height), dtype=np.int32)
        lines = parent.block_table.shape[0] if self.pads else 1  # the parent's shape is a warmed one
        if len(pieces) > lines:
            lines = config.max_num_seqs if self.pads else len(pieces)
        requests = np.zeros(lines, dtype=np.int32)
        for number, (piece, first, stop) in enumerate(zip(pieces, step.first_rows, lengths.cumsum(), strict=True)):
            requests[number], request_ids[first:stop], decoding[first:stop] = piece.request, number, piece.decoding
            seen[stop - piece.rows : stop] = np.arange(piece.seen - piece.rows, piece.seen) + 1
            source[stop - piece.rows : stop] = np.arange(piece.rows) + piece.first_row
        visible = backend.key_shard.count(competing_tokens(config, seen)) // config.compress_ratio
        *rows, seen_tokens, own_source, own_requests = upload_all(
            [request_ids, visible, nowhere, decoding, seen, source, requests], backend.device
        )
        if table is None:
            table = parent.block_table.index_select(0, own_requests)
        self._platform.end_graph(parent)
        plan = replace(
            parent,
            min_tokens=height,
            max_query_len=int(lengths.max(initial=0)),
            max_keys=int(seen.max()) // config.compress_ratio,
            rows=Rows(*rows),
            block_table=table,
            schedule=backend.schedule(step),
            seen_tokens=seen_tokens,
            exchange=None,
        )
        return Substep(plan, own_source)

    def destination(self, parent: Plan, results: Sequence[Sequence[Piece]], height: int) -> Destination:
        """For the results of several substeps of one height, back to back."""
        targets = np.full((len(results), height), -1, dtype=np.int32)
        for own, pieces in zip(targets, results, strict=True):
            stop = 0
            for piece in pieces:
                stop += self._length(piece)
                own[stop - piece.rows : stop] = np.arange(piece.rows) + piece.first_row
        flat = targets.ravel()
        places = np.where(flat >= 0, np.arange(flat.size), flat.argmax()).astype(np.int32)
        own_places, own_targets = upload_all([places, flat[places].clip(0)], parent.visible.device)
        destination = Destination(own_places, own_targets.long())
        self._platform.end_graph(parent)
        return destination

    def tasks(
        self, backend: Backend, parent: Plan, pieces: Iterable[Piece], table: torch.Tensor | None = None
    ) -> tuple[Task, ...]:
        tasks = []
        for some in self.cut(pieces):
            height = self.height(self.rows_of(some))
            tasks.append((self.make(backend, parent, some, height, table), self.destination(parent, [some], height)))
        return tuple(tasks)

    def idle_task(self, parent: Plan, substep: Substep) -> Task:
        return substep, self.destination(parent, [[]], substep.plan.padded_tokens)

    def run_tasks(self, backend: Backend, parent: Plan, tasks: Iterable[Task], call: Call, cache: Cache) -> None:
        for substep, destination in tasks:
            results = self.run(backend, substep, call, cache)
            for out in call.outputs:
                self.deliver(parent, destination, results.pop(0), out)

    def blank(self, parent: Plan, call: Call) -> None:
        """Answers every row as padding, for tasks to fill in the others."""
        self._platform.end_graph(parent)
        call.blank()
        self._platform.end_graph(parent)

    def run(self, backend: Backend, substep: Substep, call: Call, cache: Cache) -> list[torch.Tensor]:
        """The substep's rows of each of the call's outputs."""
        plan, source = substep

        def own_rows(tensor: torch.Tensor) -> torch.Tensor:
            rows = tensor.index_select(0, source)
            self._platform.end_graph(plan)  # a graph for each input, or there would be one for each pair of dtypes
            return rows

        def result(out: torch.Tensor) -> torch.Tensor:
            return torch.empty((plan.padded_tokens, out.shape[1]), dtype=out.dtype, device=out.device)

        own = call.map(own_rows, own_rows, result)
        if not own.selects:
            own.blank()
        backend.run(plan, own, cache)
        return own.outputs

    def deliver(self, parent: Plan, destination: Destination, result: torch.Tensor, out: torch.Tensor) -> None:
        out.index_copy_(0, destination.targets, result.index_select(0, destination.places))
        self._platform.end_graph(parent)

    def warm_programs(
        self, backend: Backend, steps: list[WarmupStep], attach: Attach, table: torch.Tensor | None = None
    ) -> list[WarmupStep]:
        """Each of a back end's steps that a substep can make. One of a single row stands for a program's every use."""

        def prepare(step: WarmupStep, parent: Plan) -> Plan:
            substep = self.make(backend, parent, [], step.tokens, table)
            plan = step.prepare(substep.plan)
            self.make(backend, replace(parent, block_table=plan.block_table), [], step.tokens, table)  # copies it
            return attach(parent, substep._replace(plan=plan if table is None else replace(plan, block_table=table)))

        usable = [step for step in steps if step.tokens == 1 or step.tokens in self._heights]
        return [step._replace(prepare=functools.partial(prepare, step)) for step in usable]

    def warm_moves(self, backend: Backend, totals: Iterable[int], attach: Attach) -> list[WarmupStep]:
        """Moves rows between each of the totals and each height."""

        def prepare(height: int, parent: Plan) -> Plan:
            return attach(parent, self.make(backend, parent, [], height))

        heights = self._heights or [1]
        return [
            WarmupStep(total, functools.partial(prepare, each), True) for total in sorted(totals) for each in heights
        ]

    def _length(self, piece: Piece) -> int:
        """Rows that see nothing go before a short piece of a prefill."""
        return piece.rows if piece.decoding else max(piece.rows, self._least_prefill)
