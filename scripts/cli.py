"""The `dsa-indexer` command. Each subcommand is a module with `add_options` and `run`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import dsa_indexer
from dsa_indexer.scripts.support.verify import Mismatch

COMMANDS = {
    "replay": "push requests through a chunked-prefill scheduler, checking sampled rows",
    "bench": "time the indexer beside torch.topk and whichever peers import",
    "warmup": "fill a folder with compiled graphs, or verify one",
    "check": "run the conformance cases on this device and print a report",
    "buckets": "write a Gaudi server's bucket file, and compare it with vllm-gaudi's strategies",
}
EXIT_WRONG_RESULT, EXIT_BAD_INPUT, EXIT_INTERRUPTED = 1, 2, 130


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
    try:
        return args.run(args)
    except Mismatch as error:
        print(f"dsa-indexer {args.command}: wrong result: {error}", file=sys.stderr)
        return EXIT_WRONG_RESULT
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        print(f"dsa-indexer {args.command}: error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
