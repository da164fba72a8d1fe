"""Writes the bucket file that vllm-gaudi reads from VLLM_BUCKETING_FROM_FILE. Every step within the limits lands on a
warmed bucket, and the likely steps, or a trace's, are padded least. Prints the count and padding beside those of
vllm-gaudi's own strategies. Sizes are read as vLLM reads them: 128k is 128000, and 128K is 131072."""

import argparse
import os

from dsa_indexer.scripts.buckets import plot, trace_steps
from dsa_indexer.scripts.buckets.report import Report, Traffic, compare
from dsa_indexer.scripts.support.options import check_paths
from dsa_indexer.scripts.support.sizes import size
from dsa_indexer.scripts.support.traces import read_trace
from dsa_indexer.warmup.files import replace_file
from dsa_indexer.warmup.server_buckets import ServerLimits, Steps, design_buckets, write_bucket_file
from dsa_indexer.warmup.server_buckets.ranges import switch
from dsa_indexer.warmup.server_buckets.steps import typical_traffic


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
    add_size("--max-prompt-buckets", "default: as many as the exp strategy has")
    add_size("--max-decode-buckets", "default: as many as the exp strategy has")
    parser.add_argument("--trace", metavar="FILE", help="fit these requests: Mooncake JSON lines or Azure CSV")
    parser.add_argument("--output", metavar="FILE", required=True, help="the bucket file to write")
    parser.add_argument(
        "--plot",
        nargs="?",
        const=True,
        metavar="FILE",
        help="draw steps against buckets, as .png, .svg or .pdf (default FILE: the output's name plus .png)",
    )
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
    )
    picture = f"{args.output}.png" if args.plot is True else args.plot
    check_paths({"--trace": args.trace, "--output": args.output, "--plot": picture})
    picture_format = None if picture is None else plot.format_of(picture)

    steps, traffic = _traffic(args.trace, limits)
    buckets = design_buckets(limits, args.max_prompt_buckets, args.max_decode_buckets, steps)
    report = Report(limits, args.output, picture, traffic, compare(buckets, limits, traffic, os.environ), buckets.notes)
    if picture_format:
        replace_file(picture, plot.draw(buckets, limits, traffic, picture_format))
    write_bucket_file(args.output, buckets)
    print(report.as_json() if args.json else report.as_text())
    return 0


def _traffic(trace: str | None, limits: ServerLimits) -> tuple[Steps | None, Traffic]:
    if trace is None:
        return None, Traffic(*typical_traffic(limits))
    offered = read_trace(trace)
    requests = trace_steps.accepted(offered, limits)
    steps = trace_steps.steps_of(requests, limits)
    return steps, Traffic([steps.prompt], [steps.decode], len(requests), len(offered) - len(requests))
