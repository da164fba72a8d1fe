"""Flags and helpers that several commands share."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.budget import BUDGET_VARIABLE, DEFAULT_BUDGET_MB
from dsa_indexer.config import INTEGER_LIMITS
from dsa_indexer.dispatch import BACKENDS, DEFAULT_BACKENDS, choose_device
from dsa_indexer.families.model_config import PRESETS, model_fields
from dsa_indexer.key_format import CACHE_DTYPES
from dsa_indexer.scripts.support.sizes import size
from dsa_indexer.scripts.support.traces import Trace, TraceLayout, read_trace


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        default="deepseek-v3.2",
        help=f"{', '.join(PRESETS)}, a model folder, a config.json or a Hugging Face id (default: %(default)s)",
    )
    parser.add_argument(
        "--max-scratch-mb",
        type=float,
        metavar="MIB",
        help=f"the scratch budget (default: the model's, else ${BUDGET_VARIABLE}, else {DEFAULT_BUDGET_MB})",
    )
    parser.add_argument(
        "--speculative-tokens",
        type=integer(*INTEGER_LIMITS["num_speculative_tokens"]),
        default=0,
        metavar="N",
        help="draft tokens in each decode (default: 0)",
    )
    parser.add_argument("--cache-dtype", choices=CACHE_DTYPES, help="default: the model's, else fp8")


def make_configs(args: argparse.Namespace, **limits: Any) -> list[IndexerConfig]:
    """One for each of the model's compression ratios, from the least."""
    limits["num_speculative_tokens"] = args.speculative_tokens
    limits |= {name: value for name in ("max_scratch_mb", "cache_dtype") if (value := getattr(args, name)) is not None}
    return [IndexerConfig(**{**fields, **limits}) for fields in model_fields(args.model)]


def add_trace_options(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--trace", metavar="FILE", help=f"{purpose}: their lengths in tokens, as JSON or CSV")
    for part in ("prompt", "output"):
        text = f"the trace's column or field with the {part}'s length (default: any of the usual names)"
        parser.add_argument(f"--{part}-column", metavar="NAME", help=text)
    parser.add_argument(
        "--hash-block-size", type=size, metavar="N", help="tokens for each of hash_ids (default: told from the trace)"
    )


def given_trace(args: argparse.Namespace) -> Trace | None:
    """Reads `--trace`, and says on stderr what was skipped."""
    layout = TraceLayout(args.prompt_column, args.output_column, args.hash_block_size)
    if args.trace is None:
        if layout != TraceLayout():
            raise ValueError("--prompt-column, --output-column and --hash-block-size need --trace")
        return None
    if not args.trace:
        raise ValueError("--trace must name a file, got an empty string")
    trace = read_trace(args.trace, layout)
    for note in trace.notes():
        print(f"{args.trace}: {note}", file=sys.stderr)
    return trace


def add_force_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="write over a file of another kind")


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto (the default), hpu, cuda, cuda:N or cpu")
    parser.add_argument("--backend", default="auto", choices=("auto", *BACKENDS), help="default: the device's own")
    parser.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="hpu back end: make graphs of its programs (default: on Gaudi alone)",
    )
    parser.add_argument("--emulate-fp8", action="store_true", help="cuda back end: take the path of GPUs without FP8")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def device_and_backend(args: argparse.Namespace) -> tuple[str, str]:
    """The kind of device and the back end that the flags come to."""
    kind = choose_device(args.device)[0].type
    return kind, DEFAULT_BACKENDS[kind] if args.backend == "auto" else args.backend


def make_indexer(args: argparse.Namespace, config: IndexerConfig, **sharding: Any) -> Indexer:
    return Indexer(config, args.device, args.backend, compile=args.compile, emulate_fp8=args.emulate_fp8, **sharding)


def check_paths(paths: dict[str, str | None]) -> None:
    """Refuses before the work what would fail after it, or would overwrite another of the files."""
    flags: dict[Path, str] = {}
    for flag, text in paths.items():
        if text is None:
            continue
        path = Path(text).expanduser().resolve()
        if not text or path.is_dir() or text.endswith(os.sep):
            raise ValueError(f"{flag} must name a file, got {text!r}")
        if flag != "--trace" and not path.parent.is_dir():
            raise ValueError(f"{flag} must be in a folder that exists, got {text!r}")
        if flags.setdefault(path, flag) != flag:
            raise ValueError(f"{flags[path]} and {flag} must be different files, got {text!r} for both")


def integer(low: int, high: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be a whole number from {low} to {high}, got {text!r}")
        return int(text)

    return whole_number


def size_up_to(high: int) -> Callable[[str], int]:
    def bounded_size(text: str) -> int:
        if (value := size(text)) > high:
            raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {high}, got {text!r}")
        return value

    return bounded_size
