"""The steps that requests become, and the mix of traffic assumed when there is no trace."""

from typing import NamedTuple

import numpy as np

from dsa_indexer.warmup.server_buckets.limits import ServerLimits

MAX_PROMPT_STEPS = 1 << 20
DECODE_STEPS, DECODE_DRAWS = 1 << 14, 1 << 20
FULL_LOAD_SHARE = 0.25
NEARBY_BATCHES = 4  # a decode's sequences come from a stretch of the trace that would fill so many batches

TYPICAL_REQUESTS, TYPICAL_CHUNKS, TYPICAL_OUTPUT = 4096, 1 << 17, 256
SHORTEST_MEDIAN, LONGEST_SYSTEM_PROMPT = 128, 2048
FEWEST_BLOCKS_FOR_HITS = 3  # only whole blocks are shared, so shorter prompts have little to find in the cache
AGENT_TURNS, MEDIAN_TURN, AGENT_PROMPTS = (16, 32), 384, 1 << 14


class Steps(NamedTuple):
    prompt: np.ndarray
    """`[steps, 2]`: a chunk's tokens, and the tokens cached before it."""
    decode: np.ndarray
    """`[steps, 2]`: a batch's sequences, and their blocks together."""


def request_steps(prompts: np.ndarray, hits: np.ndarray, outputs: np.ndarray, limits: ServerLimits) -> Steps:
    """From each request's prompt tokens, the part of them found in the cache, and its output tokens."""
    return Steps(_chunks(prompts, hits, limits), _decodes(prompts, outputs, limits, limits.cache_blocks))


def typical_traffic(limits: ServerLimits) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The prompt steps, and the decode steps, of a range of services.

    Their prompts are log-normal, with medians that double up to a quarter of the model's length; one more has only
    long prompts. Each comes without prefix hits, and all but the shortest also with them: of a system prompt, or of a
    conversation so far. Agents add only prompt steps, since their decodes are those of any long prompts.
    """
    rng = np.random.default_rng(0)
    length, block = limits.max_model_len, limits.block_size
    shortest = min(SHORTEST_MEDIAN, length / 8)
    medians = np.geomspace(shortest, length / 4, round(np.log2(length / 4 / shortest)) + 1)
    draws = [rng.lognormal(np.log(median), 1.0, TYPICAL_REQUESTS) for median in medians]
    draws.append(rng.uniform(length / 4, length, TYPICAL_REQUESTS))
    prompt_steps, decode_steps = [], []
    for lengths in draws:
        prompts = lengths[lengths + 1 < length].astype(np.int64) + 1
        prompts = prompts[np.cumsum(prompts // limits.chunk_size + 1) <= TYPICAL_CHUNKS]
        shared = np.where(rng.random(len(prompts)) < 0.5, prompts, np.minimum(prompts, LONGEST_SYSTEM_PROMPT))
        hits = (rng.random(len(prompts)) * shared).astype(np.int64) // block * block
        prompt_steps.append(_chunks(prompts, np.zeros_like(hits), limits))
        if np.median(prompts) >= min(FEWEST_BLOCKS_FOR_HITS * block, length / 4):
            prompt_steps.append(_chunks(prompts, hits, limits))
        # Long prompts fill the cache in small batches, or share prefixes and refer to more blocks than it has.
        rooms = sorted({limits.cache_blocks, limits.decode_ceiling}) if lengths is draws[-1] else [limits.cache_blocks]
        outputs = np.minimum(TYPICAL_OUTPUT, length - prompts + 1)
        decode_steps.append(np.concatenate([_decodes(prompts, outputs, limits, room, octaves=1) for room in rooms]))
    return prompt_steps + [_agent_chunks(turns, limits) for turns in AGENT_TURNS], decode_steps


def _agent_chunks(turns: int, limits: ServerLimits) -> np.ndarray:
    """Conversations that open with a long prompt. Each later turn finds the last cached, and adds a little."""
    rng = np.random.default_rng(0)
    length, block = limits.max_model_len, limits.block_size
    conversations = min(AGENT_PROMPTS // turns, TYPICAL_CHUNKS // (length // limits.chunk_size + 1))
    added = rng.lognormal(np.log(MEDIAN_TURN), 0.6, (conversations, turns))
    added[:, 0] = rng.uniform(length / 16, length * 3 / 4, conversations)
    prompts = np.ceil(added).astype(np.int64).cumsum(axis=1)
    hits = np.pad(prompts[:, :-1], ((0, 0), (1, 0))) // block * block
    return _chunks(prompts[prompts <= length], hits[prompts <= length], limits)


def _chunks(prompts: np.ndarray, hits: np.ndarray, limits: ServerLimits) -> np.ndarray:
    """One prefill a step, each with the whole budget."""
    counts = -(-(prompts - hits) // limits.chunk_size)
    if counts.sum() > MAX_PROMPT_STEPS:
        raise ValueError(
            f"the requests make {counts.sum()} chunks, and at most {MAX_PROMPT_STEPS} can be fitted; use fewer requests"
        )
    request = np.repeat(np.arange(len(prompts)), counts)
    place = np.arange(len(request)) - (np.cumsum(counts) - counts)[request]
    context = hits[request] + place * limits.chunk_size
    return np.stack([np.minimum(prompts[request] - context, limits.chunk_size), context], axis=1)


def _decodes(
    prompts: np.ndarray, outputs: np.ndarray, limits: ServerLimits, room: int, octaves: float = 0
) -> np.ndarray:
    """A sample, since lengths do not tell the load: a quarter of the batches are full, the rest of any size.

    A large batch's blocks hardly vary, so `octaves` spreads them to fill the gaps between services.
    """
    fed = np.maximum(outputs - 1, 0)  # the first output comes from the prompt's last chunk
    if not fed.any():
        return np.zeros((0, 2), dtype=np.int64)
    rng = np.random.default_rng(0)
    seqs = min(limits.max_num_seqs, int(np.count_nonzero(fed)))
    count = min(DECODE_STEPS, DECODE_DRAWS // seqs, len(prompts) + 2048)
    ends = np.cumsum(fed)
    stretch = min(int(NEARBY_BATCHES * seqs * fed[fed > 0].mean()), ends[-1])
    token = (rng.integers(ends[-1], size=(count, 1)) + rng.integers(stretch, size=(count, seqs))) % ends[-1]
    request = ends.searchsorted(token, side="right")
    lengths = prompts[request] + fed[request] - (ends[request] - token) + 1
    lengths = np.ceil(lengths * 2 ** (octaves * rng.uniform(-0.5, 0.5, (count, 1)))).astype(np.int64)
    blocks = np.cumsum(-(-np.minimum(lengths, limits.max_model_len) // limits.block_size), axis=1)
    fullest = (blocks <= room).sum(axis=1)
    batch = np.where(rng.random(count) < FULL_LOAD_SHARE, fullest, rng.integers(1, fullest + 1))
    return np.stack([batch, blocks[np.arange(count), batch - 1]], axis=1)
