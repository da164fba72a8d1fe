"""The flags and `-e` together, checked and reduced to one value for each setting."""

import argparse
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from dsa_indexer import checks
from dsa_indexer.budget import MAX_BUDGET_MB
from dsa_indexer.config import INTEGER_LIMITS, MAX_STEP_TOKENS
from dsa_indexer.intmath import round_up
from dsa_indexer.scripts.launcher.console import Console
from dsa_indexer.scripts.launcher.extra_args import ExtraArgs
from dsa_indexer.scripts.launcher.model_files import ModelFiles
from dsa_indexer.scripts.support.sizes import size
from dsa_indexer.warmup.server_buckets.design import MAX_BUCKETS, MAX_PADDING
from dsa_indexer.warmup.server_buckets.limits import INTEGER_LIMITS as SERVER_LIMITS

DTYPES = ("bfloat16", "float16", "fp8", "awq", "gptq")
CHIPS = ("gaudi2", "gaudi3")
DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 30001
CARDS_PER_MACHINE = 8
DEFAULT_LENGTH, AUTO = 16384, -1
SHORT_CHUNK, LONG_CHUNK = 2048, 8192
MAX_SEQS = INTEGER_LIMITS["max_num_seqs"][1]
CHUNKING, TOKEN_BUDGET = "--enable-chunked-prefill", "--max-num-batched-tokens"
SPECULATION = "--speculative-config"
SPECULATION_OPTIONS = {"method": "--spec-method", "model": "--spec-model", "num_speculative_tokens": "--spec-tokens"}
LOOKUP_DRAFTERS = ("ngram", "[ngram]")  # they draft what they find; a model drafts every token

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    model_files: ModelFiles
    host: str
    """Where the cards find each other."""
    listen_host: str
    port: int
    tensor_parallel: int
    pipeline_parallel: int
    data_parallel: int
    modules: tuple[int, ...]
    dtype: str
    quant_config: Path | None
    cache_dtype: str
    chip: str | None
    memory_share: float
    block_size: int
    num_blocks: int | None
    max_model_len: int
    fits_length: bool
    """Whether vLLM shortens `max_model_len` to what its memory holds."""
    chunked: bool
    step_tokens: int
    max_num_seqs: int
    max_prefill_seqs: int
    max_mixed_seqs: int
    capture_tokens: int
    speculative_tokens: int
    drafter: str | None
    partial_drafts: bool
    max_padding: float
    max_buckets: int | None
    trace: Path | None
    scratch_mb: int | None
    crossover: int | None
    cache_dir: Path | None
    extra: ExtraArgs
    given: frozenset[str]
    """The letters of the flags that were given, or that `-e` stood in for."""
    has_plugin: bool = False
    estimated_blocks: int | None = None
    """The most that the cache is thought to have. Unlike `num_blocks`, the server is not held to it."""

    @property
    def cards(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.data_parallel

    @property
    def model_name(self) -> str:
        return Path(self.model).name.lower()


class _Sources:
    """A setting may come from its flag or from vLLM's own option inside `-e`. Both at once must agree."""

    def __init__(self, flags: Mapping[str, list[str]]) -> None:
        # Intel's script reads an empty value, as from an unset shell variable, as the default.
        self.flags = {letter: values[-1] for letter, values in flags.items() if values[-1] or letter in "sf"}
        self.extra = ExtraArgs(flags.get("e", ()))
        self.given = set(self.flags)

    def agree(self, letter: str, own: T | None, option: str, parse: Callable[[str, str], T]) -> T | None:
        text = self.extra.value(option)
        if text is None:
            return own
        value = parse(f"{option} in -e", text)
        if own is not None and own != value:
            raise ValueError(f"-{letter} gives {own}, but {option} in -e gives {value}; keep one of them")
        self.extra.remove(option)
        self.given.add(letter)
        return value

    def count(self, letter: str, high: int, option: str | None = None) -> int | None:
        own = read_count(f"-{letter}", self.flags[letter], high) if letter in self.flags else None
        return self.agree(letter, own, option, lambda name, text: read_count(name, text, high)) if option else own

    def extra_count(self, option: str, high: int = checks.INT32_MAX) -> int | None:
        text = self.extra.value(option)
        return None if text is None else read_count(f"{option} in -e", text, high)

    def path(self, letter: str) -> Path | None:
        return Path(os.path.expanduser(self.flags[letter])).absolute() if letter in self.flags else None


def read_settings(flags: Mapping[str, list[str]], environ: Mapping[str, str], console: Console) -> Settings:
    sources = _Sources(flags)
    model = sources.agree("w", sources.flags.get("w"), "--model", lambda _, text: text)
    if not model or model.startswith("-"):
        raise ValueError(f"-w must name a model folder or a Hugging Face id, got {model or 'nothing'}")
    if sources.extra.find("--config"):
        console.warn("the launcher does not read --config in -e: its own arguments override that file's")
    host, port = _address(sources)
    block_size = sources.extra_count("--block-size", INTEGER_LIMITS["block_size"][1]) or 128
    files = ModelFiles(os.path.expanduser(model), sources.extra, offline=console.dry_run)
    length, fits_length = _model_length(sources, files.length(), block_size)
    seqs = sources.count("b", MAX_SEQS, "--max-num-seqs") or 128
    chunked, step_tokens = _chunking(sources, length, seqs, block_size, console)
    prefills = sources.count("p", seqs, "--max-num-prefill-seqs") or 1
    if flags.get("p", [None])[-1] == "" and "p" not in sources.given:
        prefills = max(1, min(seqs, step_tokens // block_size, SERVER_LIMITS["max_prefill_seqs"][1]))
    mixed = checks.integer("-n", sources.count("n", seqs, "--max-num-mixed-seqs") or prefills, prefills, seqs)
    memory_share = _memory_share("-u", sources.flags["u"]) if "u" in sources.flags else None
    drafter = _drafter(sources.extra, model)
    settings = Settings(
        model=os.path.expanduser(model),
        model_files=files,
        host=host,
        listen_host=host,
        port=port,
        tensor_parallel=sources.count("t", MAX_SEQS, "--tensor-parallel-size") or 1,
        pipeline_parallel=sources.count("r", MAX_SEQS, "--pipeline-parallel-size") or 1,
        data_parallel=sources.extra_count("--data-parallel-size") or 1,
        modules=_modules(sources.flags.get("m", "None")),
        dtype=_dtype(sources.flags, environ, console),
        quant_config=sources.path("q"),
        cache_dtype=sources.extra.value("--kv-cache-dtype") or "auto",
        chip=_chip(sources.flags.get("C")),
        memory_share=sources.agree("u", memory_share, "--gpu-memory-utilization", _memory_share) or 0.9,
        block_size=block_size,
        num_blocks=sources.extra_count("--num-gpu-blocks-override"),
        max_model_len=length,
        fits_length=fits_length,
        chunked=chunked,
        step_tokens=step_tokens,
        max_num_seqs=seqs,
        max_prefill_seqs=prefills,
        max_mixed_seqs=mixed,
        capture_tokens=sources.count("g", MAX_STEP_TOKENS, "--max-seq-len-to-capture") or 8192,
        speculative_tokens=_speculative_tokens(sources),
        drafter=drafter,
        partial_drafts=drafter in LOOKUP_DRAFTERS,
        max_padding=_share("-l", sources.flags.get("l", "0.25"), MAX_PADDING),
        max_buckets=sources.count("B", MAX_BUCKETS),
        trace=sources.path("T"),
        scratch_mb=_scratch_mb(sources.flags.get("M")),
        crossover=read_count("-X", sources.flags["X"], MAX_STEP_TOKENS) if "X" in sources.flags else None,
        cache_dir=sources.path("c"),
        extra=sources.extra,
        given=frozenset(sources.given),
    )
    if settings.modules and len(settings.modules) != settings.cards:
        raise ValueError(
            f"-m must name one module for each card, {settings.cards} with these parallel sizes (-t, -r), "
            f"got {len(settings.modules)}"
        )
    return settings


def _model_length(sources: _Sources, own: int | None, block_size: int) -> tuple[int, bool]:
    """In whole blocks, and whether it is `auto`. Rounding never takes it beyond the model's `own`."""
    flag = _length("-x", sources.flags["x"]) if "x" in sources.flags else None
    asked = sources.agree("x", flag, "--max-model-len", _length)
    if asked == AUTO and own is None:
        raise ValueError("a length of auto needs the model's own, and no config gives it: pass a number of tokens")
    wanted = own if asked == AUTO and own else asked or min(DEFAULT_LENGTH, own or DEFAULT_LENGTH)
    length = round_up(wanted, block_size)
    if own and wanted <= own < length and length > block_size:
        length -= block_size
    return length, asked == AUTO


def _chunking(sources: _Sources, length: int, seqs: int, block_size: int, console: Console) -> tuple[bool, int]:
    """Whether prefills are chunked, and the most tokens in a step."""
    wanted = sources.extra.switch(CHUNKING)
    if "k" in sources.flags:
        if wanted is False:
            raise ValueError("-k turns chunked prefill on, but -e turns it off; keep one of them")
        wanted = True
    tokens = sources.count("k", MAX_STEP_TOKENS, TOKEN_BUDGET)
    if tokens is None and not wanted:
        return False, max(length, SHORT_CHUNK, round_up(seqs, block_size))
    if tokens is None:
        tokens = round_up(max(LONG_CHUNK if length > LONG_CHUNK else SHORT_CHUNK, seqs), block_size)
        console.notice(f"chunked prefill is on with {tokens} tokens a step; -k sets another size")
    elif tokens < seqs:
        raise ValueError(f"-k must be at least -b, {seqs}, so that every request can decode in a step; got {tokens}")
    elif wanted is False and tokens < length:
        raise ValueError(f"with chunked prefill off, {TOKEN_BUDGET} in -e must be at least -x, {length}; got {tokens}")
    elif wanted and tokens > length:
        console.warn(f"-k {tokens} exceeds -x {length}: a prompt is cut only where it shares a step")
    chunked = bool(wanted) or tokens < length
    if chunked:
        sources.extra.remove(CHUNKING)
    return chunked, tokens


def _address(sources: _Sources) -> tuple[str, int]:
    host = port = None
    if text := sources.flags.get("a"):
        match = re.fullmatch(r"(?:\[([\w:.%]+)\]|(\w[\w.-]*))?:([0-9]{1,9})", text)
        if not match:
            raise ValueError(f"-a must be IP:PORT, such as {DEFAULT_HOST}:{DEFAULT_PORT} or [::1]:8000, got {text!r}")
        host, port = match[1] or match[2], _port("the port of -a", match[3])
    host = sources.agree("a", host, "--host", lambda _, text: text)
    return host or DEFAULT_HOST, sources.agree("a", port, "--port", _port) or DEFAULT_PORT


def _port(name: str, text: str) -> int:
    return read_count(name, text, 65535)


def _modules(text: str) -> tuple[int, ...]:
    if text == "None":  # how Intel's script spells the default
        return ()
    items = [item.strip() for item in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,4}", item) for item in items) or len(set(map(int, items))) < len(items):
        raise ValueError(f"-m must list different module IDs, such as 0,1, got {text!r}")
    return tuple(map(int, items))


def _dtype(flags: Mapping[str, str], environ: Mapping[str, str], console: Console) -> str:
    dtype = flags.get("d", "bfloat16")
    checks.choice("-d", dtype, DTYPES)
    if "q" in flags or environ.get("QUANT_CONFIG"):
        if "d" in flags and dtype != "fp8":
            console.no_effect("d", "-q and QUANT_CONFIG imply fp8")
        return "fp8"
    if dtype == "float16":
        console.no_effect("d", "Gaudi's vLLM runs float16 models in bfloat16")
    return dtype


def _chip(text: str | None) -> str | None:
    if text is None:
        return None
    checks.choice("-C", chip := text.lower().replace(" ", ""), CHIPS)
    return chip


def _speculates(extra: ExtraArgs) -> bool:
    return any(map(extra.find, (SPECULATION, *SPECULATION_OPTIONS.values())))


def _drafter(extra: ExtraArgs, model: str) -> str | None:
    """Where no method is named, vLLM infers it from the drafting model."""
    if not _speculates(extra):
        return None
    method, drafting = (_speculation(extra, key) for key in ("method", "model"))
    return str(method or ("ngram" if drafting in LOOKUP_DRAFTERS else "mtp" if drafting == model else "draft_model"))


def _speculative_tokens(sources: _Sources) -> int:
    key = "num_speculative_tokens"
    high = INTEGER_LIMITS[key][1]
    if not _speculates(sources.extra):
        return sources.extra_count("--num-speculative-tokens", high) or 0
    if (tokens := _speculation(sources.extra, key)) is None:
        raise ValueError(f"{SPECULATION} in -e must give {key}, since the decode buckets depend on it")
    return read_count(f"{key} in -e", str(tokens), high)


def _speculation(extra: ExtraArgs, key: str) -> Any:
    """One field of the speculative config, given as JSON, after a dot or by an option of its own."""
    if own := extra.value(SPECULATION_OPTIONS[key]):
        return own
    try:
        config = json.loads(extra.value(SPECULATION) or "{}")
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{SPECULATION} in -e must be JSON: {error}") from None
    dotted = [value for part in extra.find(SPECULATION) if part.key == key for value in part.values]
    return dotted[-1] if dotted else config.get(key) if isinstance(config, dict) else None


def _length(name: str, text: str) -> int:
    return AUTO if text.strip().lower() in ("auto", str(AUTO)) else read_count(name, text, MAX_STEP_TOKENS)


def read_count(name: str, text: str, high: int) -> int:
    try:
        count = size(text)
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"{name} {error}") from None
    return checks.integer(name, count, 1, high)


def _scratch_mb(text: str | None) -> int | None:
    if text is not None and not re.fullmatch("[0-9]{1,12}", text):
        raise ValueError(f"-M must be a whole number of MiB, with no unit, got {text!r}")
    return None if text is None else checks.integer("-M", int(text), 1, MAX_BUDGET_MB)


def _share(name: str, text: str, high: float) -> float:
    if not re.fullmatch(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?", text) or float(text) > high:
        raise ValueError(f"{name} must be a number from 0 to {high}, got {text!r}")
    return float(text)


def _memory_share(name: str, text: str) -> float:
    if not (share := _share(name, text, 1)):
        raise ValueError(f"{name} must be above 0, got {text!r}")
    return share
