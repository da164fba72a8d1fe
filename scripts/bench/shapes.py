"""The steps that are timed, in suites."""

import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

from dsa_indexer import IndexerConfig
from dsa_indexer.scripts.replay.scheduler import Scheduler
from dsa_indexer.scripts.support.scene import SharedBlocks
from dsa_indexer.scripts.support.traces import Request

K = 1024
HEAD_DIM, PAGE_KEYS, BUDGET_MB, STEP_TOKENS = 128, 64, 512, 8 * K
PATTERNS = ("clustered", "tied", "rising", "recent", "in runs")
CORRELATED = "correlated"  # the pattern of real scores
OWN_TAIL = 2 * K  # of a request on a shared prefix
TRACE_STEPS, TIMED_TRACE_STEPS, TRACE_SEQS, TRACE_CONTEXT = 400, 4, 32, 128 * K


class Shape(NamedTuple):
    """One step. Its first `decodes` requests decode, as many tokens each."""

    suite: str
    name: str
    query_lens: tuple[int, ...]
    seq_lens: tuple[int, ...]
    decodes: int = 0
    topk: int = 2048
    ratio: int = 1
    pattern: str = "random"
    budget_mb: int = BUDGET_MB
    varies: "Shape | None" = None  # the shape that it is held against, in place of the peers
    shared: tuple[SharedBlocks, ...] = ()

    def config(self, heads: int) -> IndexerConfig:
        return IndexerConfig(
            num_heads=heads,
            head_dim=HEAD_DIM,
            topk=self.topk,
            compress_ratio=self.ratio,
            block_size=PAGE_KEYS * self.ratio,
            max_model_len=K * K,
            max_num_batched_tokens=STEP_TOKENS,
            max_num_seqs=256,
            num_speculative_tokens=self.query_lens[0] - 1 if self.decodes else 0,
            scale_format="fp32",
            max_scratch_mb=self.budget_mb,
        )


def size_name(count: int) -> str:
    return next((f"{count // unit}{name}" for unit, name in ((K * K, "M"), (K, "K")) if count % unit == 0), str(count))


def prefill(rows: int, context: int) -> Shape:
    return Shape("prefill", f"prefill {rows} x {size_name(context)}", (rows,), (context,))


def decode(requests: int, tokens: int, context: int) -> Shape:
    name = f"decode {requests} x {tokens} x {size_name(context)}"
    return Shape("decode", name, (tokens,) * requests, (context,) * requests, requests)


def on_prefixes(shape: Shape, group: int) -> Shape:
    """Each `group` of requests has one prefix. Groups take turns in the batch, so that no sharers are neighbours."""
    requests, blocks = len(shape.seq_lens), (shape.seq_lens[0] - OWN_TAIL) // PAGE_KEYS
    shared = tuple(
        SharedBlocks(range(first, requests, requests // group), blocks) for first in range(requests // group)
    )
    return shape._replace(suite="shared", name=f"{shape.name}, by {group}", shared=shared)


def _nested(tails: Sequence[int], system_prompt: int, histories: Sequence[int]) -> Shape:
    """Rollouts, which take the histories in turn. These in turn follow one of two system prompts."""
    requests = range(len(tails))
    shared = [SharedBlocks(requests[first::2], system_prompt // PAGE_KEYS) for first in range(2)]
    for first, length in enumerate(histories):
        shared.append(SharedBlocks(requests[first :: len(histories)], (system_prompt + length) // PAGE_KEYS))
    seq_lens = [system_prompt + history + tail for history, tail in zip(itertools.cycle(histories), tails)]
    shape = _unequal(f"{len(tails)} decodes on nested prefixes", seq_lens)
    return shape._replace(suite="shared", shared=tuple(shared))


def _correlated(shape: Shape) -> Shape:
    return shape._replace(suite=CORRELATED, name=f"{shape.name}, {CORRELATED}", pattern=CORRELATED)


def _ragged(name: str, requests: Sequence[tuple[int, int]]) -> Shape:
    """From each request's new tokens and earlier context."""
    return Shape("ragged", name, tuple(rows for rows, _ in requests), tuple(map(sum, requests)))


def _unequal(name: str, lengths: Sequence[int]) -> Shape:
    return Shape("unequal", name, (1,) * len(lengths), tuple(lengths), len(lengths))


def _v4(shape: Shape) -> Shape:
    return shape._replace(suite="v4", name=f"V4 {shape.name}", topk=512, ratio=4)


def _patterned(shape: Shape) -> list[Shape]:
    return [
        shape._replace(suite="patterns", name=f"{shape.name}, {each}", pattern=each, varies=shape) for each in PATTERNS
    ]


def _in_budget(shape: Shape, budget_mb: int) -> Shape:
    return shape._replace(suite="budget", name=f"{shape.name}, {budget_mb} MiB", budget_mb=budget_mb, varies=shape)


def for_accelerator() -> list[Shape]:
    rng = random.Random(0)

    def spread(low: int, high: int) -> int:
        return round(low * (high / low) ** rng.random())

    prefills = [(4 * K, 4 * K), (8 * K, 8 * K), (4 * K, 32 * K), (4 * K, 128 * K), (2 * K, K * K), (256, 128 * K)]
    decodes = [(1, 1, 128 * K), (8, 1, 32 * K), (64, 1, 8 * K), (64, 1, 32 * K), (64, 2, 32 * K), (32, 1, 128 * K)]
    short = [(spread(8, 200), spread(K, 16 * K)) for _ in range(96)]
    unequal = [spread(256, 128 * K) for _ in range(64)]
    tails = [spread(200, 8 * K) for _ in range(45)]
    patterned = prefill(8 * K, 8 * K), prefill(4 * K, 32 * K), decode(1, 1, 128 * K), decode(64, 1, 8 * K)
    return [
        *itertools.starmap(prefill, prefills),
        *itertools.starmap(decode, decodes),
        on_prefixes(decode(32, 1, 128 * K), 8),
        on_prefixes(decode(64, 1, 32 * K), 16),
        on_prefixes(decode(32, 2, 64 * K), 4),
        _nested(tails, 12_000, (20_000, 50_000, 9_000, 90_000, 33_000, 64_000)),
        prefill(3000, 5 * K)._replace(suite="short"),
        *map(
            _correlated, (prefill(4 * K, 32 * K), prefill(4 * K, 128 * K), decode(1, 1, 128 * K), decode(64, 1, 32 * K))
        ),
        _in_budget(prefill(2 * K, K * K), 64),
        _ragged("96 short prefills", short),
        _ragged("40 short and 2 long prefills", [*short[:20], (3001, 0), *short[20:40], (2222, 100_000)]),
        _unequal("64 decodes of 256 to 128K", unequal),
        _unequal("127 decodes of 3K, 1 of 512K", [*[3 * K] * 127, 512 * K]),
        *map(_v4, (prefill(8 * K, 32 * K), prefill(4 * K, 512 * K), decode(32, 1, 128 * K), decode(4, 2, K * K))),
        *(shape for plain in patterned for shape in _patterned(plain)),
    ]


def for_cpu() -> list[Shape]:
    return [
        *(prefill(64, 4 * K), prefill(16, 32 * K), decode(1, 1, 32 * K), decode(4, 2, 8 * K)),
        on_prefixes(decode(4, 1, 8 * K), 2),
        prefill(30, 5 * K)._replace(suite="short"),
        _correlated(prefill(16, 32 * K)),
        _in_budget(prefill(16, 32 * K), 16),
        _ragged("3 short prefills", [(5, 3000), (20, 100), (9, 7000)]),
        _unequal("3 decodes of 300 to 20K", [300, 20 * K, 3000]),
        _v4(prefill(16, 16 * K)),
        *_patterned(decode(1, 1, 32 * K)),
    ]


def from_trace(offered: list[Request]) -> list[Shape]:
    """Evenly spaced steps, among a server's first, that hold both decodes and prefills."""
    config = IndexerConfig(max_model_len=TRACE_CONTEXT, max_num_batched_tokens=STEP_TOKENS, max_num_seqs=TRACE_SEQS)
    requests = [request for request in offered if request.length <= TRACE_CONTEXT]
    scheduler = Scheduler(config, requests, TRACE_SEQS * TRACE_CONTEXT // config.block_size, seed=0)
    mixed = []
    for number, step in enumerate(itertools.islice(scheduler.steps(), TRACE_STEPS)):
        decodes = sum(chunk.decoding for chunk in step.chunks)
        if 0 < decodes < len(step.chunks):
            name = f"step {number}: {decodes} + {sum(step.query_lens) - decodes} tokens"
            mixed.append(Shape("mixed", name, tuple(step.query_lens), tuple(step.seq_lens), decodes))
    if not mixed:
        raise ValueError(f"--trace must give a step of both decodes and prefills among its first {TRACE_STEPS}")
    places = {(2 * part + 1) * len(mixed) // (2 * TIMED_TRACE_STEPS) for part in range(TIMED_TRACE_STEPS)}
    return [mixed[place] for place in sorted(places)]
