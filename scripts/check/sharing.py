"""Batches whose requests share pages, and what each request gets alone."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dsa_indexer import Plan
from dsa_indexer.scripts.check.subject import Subject
from dsa_indexer.scripts.support.scene import Scene, SharedBlocks
from dsa_indexer.scripts.support.verify import require

DECODE_TOKENS = 3
PROMISE_THE_SAME_BITS = ("cuda", "reference")


class Selection(NamedTuple):
    indices: torch.Tensor
    scores: torch.Tensor


def batches(subject: Subject) -> dict[str, Scene]:
    """The same requests over one cache, sharing its pages in several ways."""
    indexer = subject.indexer(topk=32, max_num_seqs=32, num_speculative_tokens=DECODE_TOKENS - 1)
    unit, size = subject.sized(40, 2, 1), indexer.config.block_size  # blocks, and tokens in each
    crowd = range(7, 7 + subject.sized(14, 1, 0))  # makes a group larger than a kernel takes at once
    ends = [(6, 17), (4, 1), (5, 63), (3, 0), (6, 2), (2, -9), (0, 20), *((4, 37 * request) for request in crowd)]
    seq_lens = [units * unit * size + more for units, more in ends]
    apart = Scene(indexer, seq_lens)
    slots = torch.arange(apart.cache.num_blocks * size, dtype=torch.int32).to(subject.device)
    indexer.store(indexer.plan_from_slots(slots), _coarse_on_a_cpu(apart.random(len(slots), subject.dim)), apart.cache)

    def sharing(seed: int, *shared: SharedBlocks) -> Scene:
        return Scene(indexer, seq_lens, seed, apart.cache, shared)

    # Request 3 is a prefix of request 1. Requests 5 and 6 are prefixes of request 0, and end within a page.
    nested = sharing(
        1,
        SharedBlocks((0, 2, 4, 5, 6, *crowd), 2 * unit),
        SharedBlocks((0, 4, *crowd[::2]), 4 * unit),
        SharedBlocks((1, 3), 3 * unit),
    )
    nested.table[5] = nested.table[0]  # past its end, a server's table holds what the last request left
    # One group differs in its first block, and another in one block midway. Request 5 has blocks at other positions.
    broken = sharing(
        2,
        SharedBlocks((0, 2, 4, *crowd), 5 * unit, first=1),
        SharedBlocks((1, 3), unit),
        SharedBlocks((1, 3), 3 * unit, first=unit + 1),
    )
    broken.table[5, : 2 * unit] = broken.table[0, 1 : 2 * unit + 1]
    whole = sharing(3, SharedBlocks(range(len(seq_lens)), 7 * unit))
    scenes = {"nested prefixes": nested, "no prefixes": broken, "one prompt": whole, "nothing shared": apart}
    return {name: scene.read_keys() for name, scene in scenes.items()}


def queries(scene: Scene, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    q, weights = scene.queries(rows)
    return _coarse_on_a_cpu(q), weights


def _coarse_on_a_cpu(values: torch.Tensor) -> torch.Tensor:
    """So that their products sum exactly. Under Triton's interpreter, NumPy's rounding follows a row's place."""
    return (4 * values).round() / 4 if values.is_cpu else values


def in_turn(scene: Scene, *tokens: int) -> list[int]:
    """Query lengths, which the requests take in turn."""
    return list(itertools.islice(itertools.cycle(tokens), len(scene.seq_lens)))


def alone(scene: Scene, query_lens: Sequence[int], q: torch.Tensor, weights: torch.Tensor) -> Selection:
    """What each request selects in a step of its own."""
    parts = []
    for request, (first, stop) in enumerate(itertools.pairwise([0, *itertools.accumulate(query_lens)])):
        if stop > first:
            plan = scene.indexer.plan([stop - first], [scene.seq_lens[request]], scene.table[request : request + 1])
            parts.append(select(scene, plan, q[first:stop], weights[first:stop]))
    return Selection(*map(torch.cat, zip(*parts, strict=True)))


def select(scene: Scene, plan: Plan, q: torch.Tensor, weights: torch.Tensor) -> Selection:
    scores = torch.empty((len(q), scene.config.topk), dtype=torch.float32, device=q.device)
    indices = scene.indexer.select(plan, q, weights, scene.cache, scores_out=scores)
    return Selection(indices.cpu(), scores.cpu())


def require_same(got: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    """Of as many rows as `expected` has."""
    rows = (got.cpu()[: len(expected)] != expected).any(1).nonzero().flatten().tolist()
    require(not rows, f"{what}: rows {rows[:8]} differ from what their requests get alone")
