"""Chooses the requests to replay: a made-up workload, or as much of a trace as suits the device."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dsa_indexer import IndexerConfig
from dsa_indexer.intmath import ceil_div
from dsa_indexer.scripts.support.traces import HASH_BLOCK_TOKENS, Request

Limit = int | Literal["all"] | None
"""None leaves the choice to the device's `Sizing`."""

MAX_GENERATED_REQUESTS = 10_000
CONVERSATION_LENGTHS = (1.0, 0.6, 0.45, 0.2, 0.02)  # as shares of the longest
TURN_LENGTHS = (0.85, 1.0)  # as shares of the conversation
ROUND_REQUESTS = len(CONVERSATION_LENGTHS) * len(TURN_LENGTHS)
MAX_GENERATED_OUTPUT = 256


class Work(NamedTuple):
    flops: float
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Sizing:
    """The defaults for one kind of device."""

    chunk_size: int
    cache_tokens: int
    max_output_tokens: int
    generated_context: int
    generated_requests: int
    trace_work: Work


ROW_BY_ROW = Sizing(512, 1 << 13, 4, 768, ROUND_REQUESTS, Work(5e10, 1 << 12, 64))
CPU = Sizing(512, 1 << 13, 16, 4608, ROUND_REQUESTS, Work(8e11, 1 << 16, 1024))
ACCELERATOR = Sizing(8192, 1 << 19, 256, 1 << 17, 2 * ROUND_REQUESTS, Work(4e14, 1 << 21, 20_000))
GPU_KERNELS = Sizing(8192, 1 << 21, 2048, 1 << 17, 8 * ROUND_REQUESTS, Work(5e15, 1 << 24, 360_000))


def sizing_for(device_type: str, backend: str) -> Sizing:
    if backend == "reference" or (backend, device_type) == ("cuda", "cpu"):  # the latter is Triton's interpreter
        return ROW_BY_ROW
    if device_type == "cpu":
        return CPU
    return GPU_KERNELS if backend == "cuda" else ACCELERATOR


@dataclass
class Portion:
    """What became of the requests on offer: each is replayed, too long or not reached."""

    available: int
    max_output_tokens: int | None
    replayed: int = 0
    too_long: int = 0
    longest_skipped: int = 0
    not_reached: int = 0
    outputs_cut: int = 0
    output_tokens_cut: int = 0
    prompt_tokens_cut: int = 0
    no_prompt: int = 0  # in the trace, but not on offer


def generate(config: IndexerConfig, sizing: Sizing, count: Limit, seed: int) -> list[Request]:
    """Conversations that share a system prompt, each later turn extending the one before."""
    if not isinstance(count, int):
        count = sizing.generated_requests
    if count > MAX_GENERATED_REQUESTS:
        raise ValueError(f"--requests must be at most {MAX_GENERATED_REQUESTS} without --trace, got {count}")
    unscored = config.topk * config.compress_ratio
    scored = unscored // 8 if sizing is ROW_BY_ROW else unscored  # room for a prefix hit, where that is affordable
    context = min(max(sizing.generated_context, unscored + scored), config.max_model_len)
    most_output = min(sizing.max_output_tokens, MAX_GENERATED_OUTPUT, context // 2)
    return list(itertools.islice(_conversations(context - most_output, most_output, random.Random(seed)), count))


def _conversations(longest_prompt: int, most_output: int, rng: random.Random) -> Iterator[Request]:
    fresh_ids = itertools.count(1)
    while True:
        histories: list[tuple[int, ...]] = [(0,) for _ in CONVERSATION_LENGTHS]
        for turn, (conversation, share) in itertools.product(TURN_LENGTHS, enumerate(CONVERSATION_LENGTHS)):
            prompt = max(round(longest_prompt * share * turn * rng.uniform(0.98, 1)), 1)
            new_blocks = ceil_div(prompt, HASH_BLOCK_TOKENS) - len(histories[conversation])
            hash_ids = (*histories[conversation], *itertools.islice(fresh_ids, new_blocks))
            histories[conversation] = hash_ids[: prompt // HASH_BLOCK_TOKENS]
            yield Request(prompt, rng.randint(most_output // 2, most_output), hash_ids)


def take_portion(
    config: IndexerConfig, offered: Sequence[Request], count: int | None, output_cap: int | None, most: Work | None
) -> tuple[list[Request], Portion]:
    """The requests that fit the model, among the first `count` and while their work stays within `most`."""
    portion = Portion(len(offered), output_cap)
    taken: list[Request] = []
    done = Work(0, 0, 0)
    for original in offered[:count]:
        request = original
        if output_cap is not None and request.output_tokens > output_cap:
            request = request._replace(output_tokens=output_cap)
        if request.length > config.max_model_len:
            portion.too_long += 1
            portion.longest_skipped = max(portion.longest_skipped, request.length)
            continue
        done = _with_request(config, done, request)
        last = most is not None and _exceeds(done, most)
        if last and taken:
            break
        if last and most is not None:
            request = _shortened(config, request, most)
        taken.append(request)
        portion.prompt_tokens_cut += original.prompt_tokens - request.prompt_tokens
        portion.output_tokens_cut += original.output_tokens - request.output_tokens
        portion.outputs_cut += original.output_tokens > request.output_tokens
        if last:
            break
    if not taken:
        raise ValueError(
            f"all {portion.too_long} requests read are longer than the model length of {config.max_model_len} tokens; "
            f"the longest needs --max-model-len {portion.longest_skipped}"
        )
    portion.replayed = len(taken)
    portion.not_reached = portion.available - portion.replayed - portion.too_long
    return taken, portion


def cache_pages(config: IndexerConfig, sizing: Sizing, requests: Sequence[Request]) -> int:
    longest = max(request.length for request in requests)
    return ceil_div(max(sizing.cache_tokens, 2 * longest), config.block_size)


def causal_pairs(config: IndexerConfig, start: int, stop: int) -> int:
    """The query-key pairs that positions `start` to `stop - 1` must score: rows within top-k need none."""
    ratio = config.compress_ratio

    def pairs_before(position: int) -> int:
        groups, rest = divmod(position + (config.selects != "regions"), ratio)
        return ratio * groups * (groups - 1) // 2 + groups * rest

    first = max(start, first_scored_position(config))
    return pairs_before(stop) - pairs_before(first) if first < stop else 0


def first_scored_position(config: IndexerConfig) -> int:
    """The first position that sees more than top-k keys."""
    return (config.topk + 1) * config.compress_ratio - (config.selects != "regions")


def _with_request(config: IndexerConfig, work: Work, request: Request) -> Work:
    flops = 2 * config.num_heads * config.head_dim * causal_pairs(config, 0, request.fed_tokens)
    return Work(
        work.flops + flops, work.prompt_tokens + request.prompt_tokens, work.output_tokens + request.output_tokens
    )


def _exceeds(work: Work, most: Work) -> bool:
    return any(amount > limit for amount, limit in zip(work, most, strict=True))


def _shortened(config: IndexerConfig, request: Request, most: Work) -> Request:
    """A first request that is too much by itself loses the end of its prompt. Its output is the user's to cap."""
    prompt = request.prompt_tokens
    while _exceeds(_with_request(config, Work(0, 0, 0), Request(prompt, 0)), most):
        prompt -= ceil_div(prompt, 16)
    return request._replace(
        prompt_tokens=prompt, hash_ids=request.hash_ids[: ceil_div(prompt, request.hash_block_size)]
    )
