"""Pushes requests through a chunked-prefill scheduler with a paged cache, on seeded activations, and checks sampled
rows against the reference. Without --trace it makes a workload that suits the device. A wrong row gives exit 1."""

import argparse
import dataclasses

from dsa_indexer import IndexerConfig
from dsa_indexer.config import INTEGER_LIMITS
from dsa_indexer.scripts.replay import workload
from dsa_indexer.scripts.replay.engine import Replay
from dsa_indexer.scripts.replay.report import Report
from dsa_indexer.scripts.replay.workload import Limit, Portion, Sizing
from dsa_indexer.scripts.support import options
from dsa_indexer.scripts.support.traces import Request, Trace

MAX_CHUNK_SIZE = 1 << 16  # a step's queries then take up to 4 GiB
MAX_SEED = 2**63 - 1


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    options.add_trace_options(parser, "the requests to replay")
    parser.add_argument(
        "--requests", type=_count_or_all, metavar="N|all", help="replay the first N (default: sized to the device)"
    )
    parser.add_argument(
        "--max-output-tokens",
        type=_count_or_all,
        metavar="N|all",
        help="cut each request's output to N tokens (default: sized to the device)",
    )
    parser.add_argument(
        "--max-model-len",
        type=options.size_up_to(INTEGER_LIMITS["max_model_len"][1]),
        metavar="N",
        help="skip and report requests longer than this (default: the model's own)",
    )
    parser.add_argument(
        "--chunk-size",
        type=options.size_up_to(MAX_CHUNK_SIZE),
        metavar="N",
        help=f"most tokens in a step (default: {workload.CPU.chunk_size} on a CPU, "
        f"else {workload.ACCELERATOR.chunk_size})",
    )
    parser.add_argument(
        "--max-num-seqs",
        type=options.integer(*INTEGER_LIMITS["max_num_seqs"]),
        default=IndexerConfig.max_num_seqs,
        metavar="N",
        help="most requests in a step (default: %(default)s)",
    )
    parser.add_argument("--seed", type=options.integer(0, MAX_SEED), default=0, metavar="N", help="default: 0")
    options.add_device_options(parser)


def run(args: argparse.Namespace) -> int:
    sizing = workload.sizing_for(*options.device_and_backend(args))
    config = _config(args, sizing)
    trace = options.given_trace(args)
    requests, portion = _requests(args, trace, config, sizing)
    indexer = options.make_indexer(args, config)
    pages = workload.cache_pages(config, sizing, requests)
    totals = Replay(indexer, requests, pages, args.seed).run()
    report = Report(indexer, args.model, args.trace, args.seed, portion, totals)
    print(report.as_json() if args.json else report.as_text())
    return 0


def _config(args: argparse.Namespace, sizing: Sizing) -> IndexerConfig:
    return options.make_configs(
        args,
        max_num_batched_tokens=args.chunk_size or sizing.chunk_size,
        max_num_seqs=args.max_num_seqs,
        **({"max_model_len": args.max_model_len} if args.max_model_len else {}),
    )[0]


def _requests(
    args: argparse.Namespace, trace: Trace | None, config: IndexerConfig, sizing: Sizing
) -> tuple[list[Request], Portion]:
    output_cap = None if args.max_output_tokens == "all" else args.max_output_tokens or sizing.max_output_tokens
    if trace is None:
        generated = workload.generate(config, sizing, args.requests, args.seed)
        return workload.take_portion(config, generated, None, output_cap, None)
    count = None if args.requests == "all" else args.requests
    most_work = sizing.trace_work if args.requests is None else None
    requests, portion = workload.take_portion(config, trace.requests, count, output_cap, most_work)
    return requests, dataclasses.replace(portion, no_prompt=trace.no_prompt)


def _count_or_all(text: str) -> Limit:
    if text == "all":
        return "all"
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, or all, got {text!r}")
    return int(text)
