"""Gives the server its buckets: a generated file for vllm-gaudi, or range variables for Intel's older fork."""

import ast
import dataclasses
import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from dsa_indexer.intmath import round_up
from dsa_indexer.scripts.buckets.trace_steps import trace_steps
from dsa_indexer.scripts.launcher.console import Console
from dsa_indexer.scripts.launcher.settings import Settings
from dsa_indexer.scripts.launcher.variables import Variables, user_cache
from dsa_indexer.warmup.cache_dir import OWN_PREFIX
from dsa_indexer.warmup.server_buckets import (
    BucketSet,
    ServerLimits,
    design_buckets,
    old_fork_buckets,
    read_bucket_file,
    write_bucket_file,
)

BUCKET_FILE_VARIABLE = "VLLM_BUCKETING_FROM_FILE"
PREFILL_BATCH, CONTIGUOUS = "VLLM_PROMPT_BS_BUCKET_MAX", "VLLM_CONTIGUOUS_PA"
BUCKET_VARIABLE = re.compile(r"VLLM_(\w+_BUCKET_\w+|BUCKETING_(STRATEGY|FROM_FILE)|EXPONENTIAL_BUCKETING)")
PREFIX_CACHING = "--enable-prefix-caching"
FLAG_NAMES = {
    "chunk_size": "-k",
    "max_model_len": "-x",
    "max_num_seqs": "-b",
    "max_prefill_seqs": "-p",
    "num_blocks": "--num-gpu-blocks-override in -e",
    "block_size": "--block-size",
    "speculative_tokens": "num_speculative_tokens in -e",
}


def add_buckets(variables: Variables, settings: Settings, for_fork: bool, console: Console) -> None:
    if for_fork:
        _add_fork_ranges(variables, settings, console)
        return
    if reason := _reason_for_no_file(variables, settings, console):
        console.notice(f"no bucket file is generated, since {reason}")
        _report_unused(settings, "lBT", "no bucket file is generated", console)
    else:
        _add_file(variables, settings, console)
    # vllm-gaudi takes its prefill batch from this variable, even beside a file.
    if settings.max_prefill_seqs > 1 or ("p" in settings.given and variables.inherited.get(PREFILL_BATCH)):
        variables.for_flag("p", PREFILL_BATCH, str(settings.max_prefill_seqs))


def bucket_facts(environ: Mapping[str, str]) -> dict[str, str]:
    """A file counts by its buckets, not by its path."""
    facts = _bucket_variables(environ)
    if os.path.isfile(path := facts.get(BUCKET_FILE_VARIABLE, "")):
        buckets = read_bucket_file(path)
        facts[BUCKET_FILE_VARIABLE] = f"{_counts(buckets)}, {_digest(buckets.prompt, buckets.decode)}"
    return facts


def _bucket_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in sorted(environ.items()) if value and BUCKET_VARIABLE.fullmatch(name)}


def _reason_for_no_file(variables: Variables, settings: Settings, console: Console) -> str | None:
    if own := _bucket_variables(variables.inherited):
        variables.kept.update(own)
        if BUCKET_FILE_VARIABLE in own:
            _check_own_file(Path(own[BUCKET_FILE_VARIABLE]), console)
        return f"you set {', '.join(own)}"
    if variables.inherited.get("VLLM_ENABLE_BUCKETING") and not variables.is_on("VLLM_ENABLE_BUCKETING"):
        return "VLLM_ENABLE_BUCKETING is off"
    if variables.is_on("VLLM_MERGED_PREFILL"):
        return "VLLM_MERGED_PREFILL gives buckets another meaning"
    if _pages_contiguously(variables, settings) and settings.num_blocks is None:
        return f"under {CONTIGUOUS} buckets depend on the cache's size, which --num-gpu-blocks-override in -e would fix"
    return None


def _pages_contiguously(variables: Variables, settings: Settings) -> bool:
    return variables.is_on(CONTIGUOUS) and not settings.has_plugin


def _check_own_file(path: Path, console: Console) -> None:
    """The server reads it only after loading the model, and more strictly than `read_bucket_file` does."""
    if not path.is_file():
        console.obstacle(f"{BUCKET_FILE_VARIABLE} names {path}, which is no file")
        return
    buckets = read_bucket_file(path)
    if not buckets.prompt or not buckets.decode:
        raise ValueError(f"{path} must hold both kinds of bucket, got {_counts(buckets)}")
    for number, line in enumerate(path.read_text(encoding="utf-8", errors="replace").split("\n"), 1):
        if (text := line.strip()) and not text.startswith("#") and not _is_plain_tuple(text):
            raise ValueError(
                f"{path}, line {number}: vllm-gaudi reads only (batch, query, blocks), with commas inside "
                f"and none after, in UTF-8 without a byte-order mark; got {line[:80]!r}"
            )


def _is_plain_tuple(text: str) -> bool:
    try:
        value = ast.literal_eval(re.sub(r"range\(\s*-?\d+\s*(,\s*-?\d+\s*){1,2}\)", "[]", text))
    except (SyntaxError, ValueError):
        return False
    return isinstance(value, tuple) and len(value) == 3  # a comma after the bracket makes a tuple of one


def _add_file(variables: Variables, settings: Settings, console: Console) -> None:
    if settings.extra.switch(PREFIX_CACHING) is False:
        variables.default(CONTIGUOUS, "false")  # vllm-gaudi would turn it on, and the decode buckets would not fit
    limits = dataclasses.replace(_limits(settings), contiguous_pa=_pages_contiguously(variables, settings))
    steps = trace_steps(settings.trace, limits) if settings.trace else None
    bound = settings.max_padding if "l" in settings.given else None
    try:
        buckets = design_buckets(limits, settings.max_buckets, settings.max_buckets, steps, bound)
    except ValueError as error:
        if bound is not None and not settings.max_buckets:  # as Intel's script does for -l 0
            variables.default("VLLM_BUCKETING_STRATEGY", "lin")
            console.warn(
                f"-l {bound:g} takes too many buckets for a file. The server will warm its linear ones, which can be "
                "thousands and still leave some steps cold; raise -l, or leave it out, for full coverage"
            )
            _report_unused(settings, "T", "no bucket file is generated", console)
            return
        culprits = [f"-l {bound:g}"] if bound is not None else []
        culprits += [f"-B {settings.max_buckets}"] if settings.max_buckets else []
        raise ValueError(f"no buckets satisfy {' with '.join(culprits) or 'these flags'}: {error}") from None
    path = _folder(settings, variables.inherited) / f"{OWN_PREFIX}buckets-{_digest(buckets, buckets.notes)}.txt"
    if not _holds(path, buckets):  # a filled cache may be mounted read-only
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bucket_file(path, buckets, force=True)  # the name is a digest, so the file is ours
        except OSError as error:
            raise OSError(f"the bucket file needs a writable -c or XDG_CACHE_HOME: {error}") from None
    variables.default(BUCKET_FILE_VARIABLE, str(path))
    console.notice("\n  ".join([f"{_counts(buckets)} are in {path}", *buckets.notes]))
    if limits.num_blocks is None:
        console.notice('to give the cache\'s size in blocks, pass -e "--num-gpu-blocks-override N"')
    elif settings.num_blocks is None:
        console.notice(f"the buckets allow for a cache of {limits.num_blocks} blocks, in case the estimate is low")


def _folder(settings: Settings, environ: Mapping[str, str]) -> Path:
    """Files are named by their contents, so servers that share the folder never overwrite each other's."""
    return settings.cache_dir or user_cache(environ)


def _holds(path: Path, buckets: BucketSet) -> bool:
    try:
        return read_bucket_file(path) == BucketSet.from_tuples(buckets.prompt + buckets.decode)
    except (OSError, ValueError):
        return False


def _add_fork_ranges(variables: Variables, settings: Settings, console: Console) -> None:
    block, batch = settings.block_size, round_up(settings.max_num_seqs, 2)
    ranges = {
        "PROMPT_BS": (1, 1, settings.max_prefill_seqs),
        "PROMPT_SEQ": (block, block, settings.max_model_len),
        "DECODE_BS": (1, 2, batch),
        "DECODE_BLOCK": (block, block, round_up(settings.max_model_len // block * batch, block)),
    }
    variables.default("VLLM_EXPONENTIAL_BUCKETING", "false")
    for dimension, sizes in ranges.items():
        for part, size in zip(("MIN", "STEP", "MAX"), sizes, strict=True):
            variables.default(f"VLLM_{dimension}_BUCKET_{part}", str(size))
        if "l" in settings.given:
            variables.for_flag("l", f"VLLM_{dimension}_BUCKET_LIMIT", str(settings.max_padding))
        else:
            variables.default(f"VLLM_{dimension}_BUCKET_LIMIT", str(settings.max_padding))
    _report_unused(settings, "BT", "Intel's older fork reads no bucket file", console)
    if variables.is_on("VLLM_EXPONENTIAL_BUCKETING"):
        _report_unused(settings, "l", "VLLM_EXPONENTIAL_BUCKETING is on", console)
    prefix_caching = bool(settings.extra.switch(PREFIX_CACHING))
    notes = []
    if settings.chunked or prefix_caching:  # otherwise no prompt ever follows cached tokens
        try:
            notes = old_fork_buckets(_limits(settings), variables.merged, prefix_caching).notes
        except ValueError as error:
            notes = [f"Chunks that follow cached tokens may be cold; they cannot be listed, as {error}."]
    console.notice("\n  ".join(["Intel's older fork reads no bucket file, so it gets range variables", *notes]))


def _limits(settings: Settings) -> ServerLimits:
    try:
        return ServerLimits(
            max_model_len=settings.max_model_len,
            chunk_size=settings.step_tokens,
            max_num_seqs=settings.max_num_seqs,
            block_size=settings.block_size,
            max_prefill_seqs=settings.max_prefill_seqs,
            num_blocks=settings.num_blocks or settings.estimated_blocks,
            speculative_tokens=0 if settings.has_plugin else settings.speculative_tokens,  # it widens each bucket
            partial_drafts=settings.partial_drafts,
            data_parallel=settings.data_parallel > 1,
        )
    except ValueError as error:
        raise ValueError(re.sub(r"\w+", lambda word: FLAG_NAMES.get(word[0], word[0]), str(error))) from None


def _report_unused(settings: Settings, letters: str, reason: str, console: Console) -> None:
    for letter in letters:
        if letter in settings.given:
            console.no_effect(letter, reason)


def _counts(buckets: BucketSet) -> str:
    return f"{len(buckets.prompt)} prompt and {len(buckets.decode)} decode buckets"


def _digest(*contents: object) -> str:
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]
