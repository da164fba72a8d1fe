"""The `dsa-indexer` command. Each subcommand is a module with `add_options` and `run`."""

import argparse
import importlib
from collections.abc import Sequence

import dsa_indexer
from dsa_indexer.scripts.support.failures import exit_status

COMMANDS = {
    "replay": "push requests through a chunked-prefill scheduler, checking sampled rows",
    "bench": "time the indexer, sparse attention or a vLLM engine beside the peers that import",
    "warmup": "fill a folder with compiled graphs, or verify one",
    "check": "run the conformance cases on this device and print a report",
    "buckets": "write a Gaudi server's bucket file, and compare it with vllm-gaudi's strategies",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="dsa-indexer", description="The indexer of DeepSeek Sparse Attention.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {dsa_indexer.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        module = importlib.import_module(f"dsa_indexer.scripts.{name}.command")
        subparser = subparsers.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False)
        module.add_options(subparser)
        subparser.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    return exit_status(f"dsa-indexer {args.command}", lambda: args.run(args))
