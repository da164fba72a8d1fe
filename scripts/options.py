"""Flags and helpers that several commands share."""

import argparse

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.dispatch import BACKENDS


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


def make_indexer(args: argparse.Namespace, config: IndexerConfig) -> Indexer:
    return Indexer(config, args.device, args.backend, compile=args.compile, emulate_fp8=args.emulate_fp8)


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)
