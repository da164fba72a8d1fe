"""Writes the bucket file that vllm-gaudi reads from VLLM_BUCKETING_FROM_FILE. Every step within the limits lands on a
warmed bucket, and the likely steps, or a trace's, are padded least. Prints the count and padding beside those of
vllm-gaudi's own strategies. Sizes are read as vLLM reads them: 128k is 128000, and 128K is 131072."""

import argparse
import os

from dsa_indexer.scripts.buckets import plot, trace_steps
from dsa_indexer.scripts.buckets.report import Report, Traffic, compare
from dsa_indexer.scripts.support import options, pictures
from dsa_indexer.scripts.support.sizes import size
from dsa_indexer.scripts.support.traces import Trace
from dsa_indexer.warmup.server_buckets import ServerLimits, Steps, design_buckets, write_bucket_file
from dsa_indexer.warmup.server_buckets.bucket_file import check_bucket_path
from dsa_indexer.warmup.server_buckets.steps import typical_traffic
from dsa_indexer.warmup.server_buckets.upstream.ranges import switch


def add_options(parser: argparse.ArgumentParser) -> None:
    def add_size(flag: str, text: str, default: int | None = None, required: bool = False) -> None:
        parser.add_argument(flag, type=size, default=default, required=required, metavar="N", help=text)

    add_size("--max-model-len", "the server's longest sequence", required=True)
    add_size("--chunk-size", "most tokens in a step: the server's --max-num-batched-tokens", required=True)
    add_size("--max-num-seqs", "most requests in a step", required=True)
    add_size("--block-size", "tokens in a block of the cache (default: %(default)s)", ServerLimits.block_size)
    add_size("--max-prefill-seqs", "most prompts in a batch (default: %(default)s)", ServerLimits.max_prefill_seqs)
    add_size("--num-blocks", "blocks in the server's cache (default: enough for every sequence at full length)")
    parser.add_argument(
        "--speculative-tokens", type=int, default=0, metavar="N", help="draft tokens in each decode (default: 0)"
    )
    parser.add_argument(
        "--whole-drafts", action="store_true", help="cover only empty and full drafts, for less memory in warmup"
    )
    parser.add_argument(
        "--data-parallel", action="store_true", help="also cover the steps that data-parallel ranks pad each other to"
    )
    add_size("--max-prompt-buckets", "default: as many as the exp strategy has")
    add_size("--max-decode-buckets", "default: as many as the exp strategy has")
    options.add_trace_options(parser, "the requests to fit")
    parser.add_argument("--output", metavar="FILE", required=True, help="the bucket file to write")
    parser.add_argument(
        "--plot",
        nargs="?",
        const=True,
        metavar="FILE",
        help="draw steps against buckets, as .png, .svg or .pdf (default FILE: the output's name plus .png)",
    )
    options.add_force_option(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    limits = ServerLimits(
        args.max_model_len,
        args.chunk_size,
        args.max_num_seqs,
        args.block_size,
        args.max_prefill_seqs,
        args.num_blocks,
        args.speculative_tokens,
        contiguous_pa=switch(os.environ, "VLLM_CONTIGUOUS_PA", False),
        partial_drafts=not args.whole_drafts,
        data_parallel=args.data_parallel,
    )
    picture = f"{args.output}.png" if args.plot is True else args.plot
    options.check_paths({"--trace": args.trace, "--output": args.output, "--plot": picture})
    check_bucket_path(args.output, args.force)
    if picture:
        pictures.check_plot(picture, args.force)

    steps, traffic = _traffic(options.given_trace(args), limits)
    buckets = design_buckets(limits, args.max_prompt_buckets, args.max_decode_buckets, steps)
    report = Report(limits, args.output, picture, traffic, compare(buckets, limits, traffic, os.environ), buckets.notes)
    if picture:
        pictures.save_plot(picture, plot.draw(buckets, limits, traffic), args.force)
    write_bucket_file(args.output, buckets, args.force)
    print(report.as_json() if args.json else report.as_text())
    return 0


def _traffic(trace: Trace | None, limits: ServerLimits) -> tuple[Steps | None, Traffic]:
    if trace is None:
        return None, Traffic(*typical_traffic(limits))
    offered = trace.requests
    requests = trace_steps.accepted(offered, limits)
    steps = trace_steps.steps_of(requests, limits)
    return steps, Traffic([steps.prompt], [steps.decode], len(requests), len(offered) - len(requests), trace.no_prompt)
