"""Designs a server's buckets: every possible step is covered, and the likely ones are padded least."""

from collections.abc import Sequence
from numbers import Real

import numpy as np

from dsa_indexer import checks
from dsa_indexer.warmup.server_buckets import coverage, drafts, fitting, speculation
from dsa_indexer.warmup.server_buckets.bucket_set import Bucket, BucketSet
from dsa_indexer.warmup.server_buckets.fitting import Skeleton
from dsa_indexer.warmup.server_buckets.limits import SHARED_BLOCK_FACTOR, ServerLimits
from dsa_indexer.warmup.server_buckets.phases import Decodes, Phase, Prompts
from dsa_indexer.warmup.server_buckets.steps import Steps, typical_traffic
from dsa_indexer.warmup.server_buckets.upstream import server
from dsa_indexer.warmup.server_buckets.upstream.strategies import listed_buckets

MAX_BUCKETS = 2048  # of each kind
MAX_PADDING = 0.5
BATCHED_SHARE = 0.25  # of the prompt buckets, for batches of several prompts
BATCHED_PADDINGS = (0.15, 0.25, 0.35, 0.5, 0.75)  # the finest that fits that share is taken
RANKS_COVERED = "Steps that data-parallel ranks pad to each other's size are covered too."
RANKS_UNCOVERED = (
    "Steps that data-parallel ranks pad to each other's size may compile: "
    "they are covered only without drafts, batched prompts or a padding bound."
)


def design_buckets(
    limits: ServerLimits,
    max_prompt_buckets: int | None = None,
    max_decode_buckets: int | None = None,
    steps: Steps | None = None,
    max_padding: float | None = None,
) -> BucketSet:
    """Buckets for `VLLM_BUCKETING_FROM_FILE`. The same arguments give the same buckets.

    Args:
        max_prompt_buckets, max_decode_buckets: the most that the server may have to warm, those it adds for
            speculation included. By default as many as its `exp` strategy has, or as `max_padding` takes.
        steps: traffic to fit; by default, a mix of short and long prompts.
        max_padding: a bound, up to 0.5, on the share of padding in each dimension of any step, beyond the smallest
            bucket. A bound on the worst step takes more buckets than a good average does; if a cap leaves too few,
            that is a `ValueError`.
    """
    if not isinstance(limits, ServerLimits):
        raise TypeError(f"limits must be a ServerLimits, got {type(limits).__name__}")
    for name, cap in (("max_prompt_buckets", max_prompt_buckets), ("max_decode_buckets", max_decode_buckets)):
        if cap is not None:
            checks.integer(name, cap, 1, MAX_BUCKETS)
    if max_padding is not None and not (isinstance(max_padding, Real) and 0 <= max_padding <= MAX_PADDING):
        raise ValueError(f"max_padding must be a number from 0 to {MAX_PADDING}, got {max_padding!r}")
    prompt_trace, decode_trace = (None, None) if steps is None else _checked_steps(steps, limits)

    listed_rival = listed_buckets(limits, "exp")
    rival = server.as_served(listed_rival, limits)
    prompts, decodes = Prompts(limits), Decodes(limits)
    prompt_skeleton, decode_skeleton = _skeleton(prompts, max_padding), _skeleton(decodes, max_padding)
    singles = len(fitting.listed(prompts, prompt_skeleton))
    fewest = singles + len(_batched(prompts, max_padding))
    prompt_count = _count(prompts, max_prompt_buckets, len(rival.prompt), fewest, max_padding)
    fewest = len(drafts.served(fitting.listed(decodes, decode_skeleton), limits))
    decode_count = _count(decodes, max_decode_buckets, len(rival.decode), fewest, max_padding)

    typical_prompts, typical_decodes = typical_traffic(limits)
    batched = _batched(prompts, max_padding)
    if max_padding is None:
        finer = (_batched(prompts, share) for share in BATCHED_PADDINGS)
        batched = next((each for each in finer if len(each) <= BATCHED_SHARE * prompt_count), batched)
    prompt = fitting.fit(
        prompts,
        prompt_count - len(batched),
        typical_prompts,
        prompt_trace,
        [bucket for bucket in rival.prompt if bucket[0] == 1],
        prompt_skeleton,
    )
    fit, to_beat = (speculation.fit, listed_rival) if limits.speculative_tokens else (fitting.fit, rival)
    decode = fit(decodes, decode_count, typical_decodes, decode_trace, to_beat.decode, decode_skeleton)
    buckets = BucketSet(prompt + batched, drafts.with_products(decode, limits))
    buckets.notes = _notes(buckets, limits, max_padding)
    return buckets


def _checked_steps(steps: Steps, limits: ServerLimits) -> list[np.ndarray | None]:
    if not isinstance(steps, Steps):
        raise TypeError(f"steps must be a Steps, got {type(steps).__name__}")
    arrays = [np.asarray(each) if len(each) else np.zeros((0, 2), dtype=np.int64) for each in steps]
    for phase, array in zip((Prompts(limits), Decodes(limits)), arrays, strict=True):
        name = f"steps.{phase.name}"
        if array.shape[1:] != (2,) or array.dtype.kind not in "iu":
            raise TypeError(f"{name} must hold pairs of integers, got {array.dtype} of shape {list(array.shape)}")
        checks.within(f"{name}[:, 0]", array[:, 0], 1, phase.last_row)
    prompt, decode = arrays
    checks.within("steps.prompt[:, 1]", prompt[:, 1], 0, limits.max_model_len)
    checks.within("steps.prompt.sum(1)", prompt.sum(axis=1), 1, limits.max_model_len)
    checks.within("steps.decode[:, 1]", decode[:, 1], 1, limits.decode_ceiling)
    return [array.astype(np.int64) if array.size else None for array in arrays]


def _skeleton(phase: Phase, max_padding: float | None) -> Skeleton | None:
    return None if max_padding is None else fitting.bounded_skeleton(phase, max_padding, MAX_BUCKETS)


def _count(phase: Phase, cap: int | None, default: int, fewest: int, max_padding: float | None) -> int:
    purpose = "covering every step" if max_padding is None else f"a padding bound of {max_padding:g}"
    if fewest > MAX_BUCKETS:
        raise ValueError(f"{purpose} takes more than the limit of {MAX_BUCKETS} {phase.name} buckets; loosen the bound")
    if cap is not None and cap < fewest:
        remedy = "raise the cap" if max_padding is None else "raise the cap or loosen the bound"
        raise ValueError(f"{purpose} takes {fewest} {phase.name} buckets, but they are capped at {cap}; {remedy}")
    return cap or min(max(default, fewest), MAX_BUCKETS)


def _batched(prompts: Prompts, max_padding: float | None) -> list[Bucket]:
    """Buckets for several prompts at once, which the runner forms only of prompts without context.

    It merges prompts whenever their bucket fits the budget, even one that it has just invented. So each batch size has
    a bucket for the longest query that fits: whatever misses that is too large to be merged.
    """
    limits = prompts.limits
    buckets = []
    for batch in range(2, limits.max_prefill_seqs + 1):
        longest = min(limits.chunk_size // batch, limits.max_model_len)
        queries = [longest] if max_padding is None else prompts.bounded_rows(max_padding, longest)
        buckets += [(batch, query, 0) for query in queries]
    return buckets


def _notes(buckets: BucketSet, limits: ServerLimits, max_padding: float | None) -> list[str]:
    served = server.as_served(buckets, limits)
    warm = server.warmed(served, limits)
    length = coverage.covered_length(coverage.cold_chunks(served.prompt, warm.prompt, limits), limits)
    notes = [
        f"Coverage holds up to {length} of {limits.max_model_len} tokens, for chunks of up to {limits.max_query}.",
        f"Decode ceiling: {limits.decode_ceiling} blocks a step, {_ceiling_reason(limits)}",
    ]
    if cold := coverage.cold_decode(served.decode, warm.decode, limits):
        notes.append(f"Some decodes are not warmed, the least being {cold[0]} sequences with {cold[1]} blocks.")
    elif cold := coverage.cold_draft(buckets.decode, warm.decode, limits):
        notes.append(
            f"Some decodes with drafts are not warmed, the least being {cold[0]} sequences with {cold[1]} blocks."
        )
    notes.append(f"The decode buckets assume VLLM_CONTIGUOUS_PA={str(limits.contiguous_pa).lower()}.")
    if limits.max_prefill_seqs > 1:
        notes.append(f"The server batches prompts only under VLLM_PROMPT_BS_BUCKET_MAX={limits.max_prefill_seqs}.")
    if limits.data_parallel:
        notes.append(RANKS_COVERED if coverage.covers_ranks(served, warm, limits) else RANKS_UNCOVERED)
    if limits.speculative_tokens:
        notes += _speculation_notes(served.decode, limits)
    if max_padding is not None and (worst := coverage.worst_padding(served, limits)) > max_padding + 1e-9:
        notes.append(f"The padding bound of {max_padding:g} cannot hold for every step: the worst pads {worst:.3f}.")
    return notes


def _speculation_notes(served: Sequence[Bucket], limits: ServerLimits) -> list[str]:
    most, tokens = max(blocks for _, _, blocks in served), limits.speculative_tokens
    largest = "" if limits.contiguous_pa else f", of up to {most} blocks"
    notes = [f"For speculation the server extends the decode buckets to {len(served)}{largest}."]
    if drafts.covered_factors(limits):
        notes.append(f"Drafts of any length are covered, so warmup's largest decode is up to {tokens} times as large.")
    elif tokens > 1:
        longer_chunk = f"; covering it takes a chunk size of {drafts.largest_batch(limits)}"
        remedy = longer_chunk if limits.partial_drafts else ", unless dsa-indexer's plugin is on, which pads its drafts"
        notes.append(f"A decode whose longest draft is neither 0 nor {tokens} tokens may compile{remedy}.")
    return notes


def _ceiling_reason(limits: ServerLimits) -> str:
    if limits.num_blocks is None:
        return (
            "every sequence at full length. The server does not clamp a file's buckets to its cache: "
            "give the cache's size in blocks if it is smaller, or warmup may run out of memory."
        )
    if limits.contiguous_pa:
        return "the whole cache."
    if limits.decode_ceiling < SHARED_BLOCK_FACTOR * limits.num_blocks:
        return "every sequence at full length."
    return f"{SHARED_BLOCK_FACTOR} times the cache of {limits.num_blocks}, as vllm-gaudi allows for shared prefixes."
