"""Runs the conformance cases on this device, and prints a report to paste into a bug tracker."""

import argparse
import io
import json
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dsa_indexer.scripts.check import (
    addressing_cases,
    attention_cases,
    family_cases,
    layer_cases,
    scoring_cases,
    selection_cases,
    serving_cases,
)
from dsa_indexer.scripts.check.subject import NotApplicable, Subject
from dsa_indexer.scripts.support import failures, options
from dsa_indexer.scripts.support.environment import describe_environment
from dsa_indexer.scripts.support.process_group import torchrun_ranks
from dsa_indexer.scripts.support.verify import Mismatch
from dsa_indexer.sharding.ranks import LayerRanks, on_any_rank

CASES: dict[str, Callable[[Subject], None]] = {
    f"{module.__name__.rpartition('.')[2].removesuffix('_cases')}.{case.__name__}": case
    for module in (
        selection_cases,
        scoring_cases,
        addressing_cases,
        serving_cases,
        family_cases,
        attention_cases,
        layer_cases,
    )
    for case in module.CASES
}
OUT_OF_MEMORY = "out of memory: "


class Outcome(NamedTuple):
    case: str
    status: str  # "passed", "failed" or "skipped"
    seconds: float
    detail: str


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose names contain TEXT")
    options.add_device_options(parser)


def run(args: argparse.Namespace) -> int:
    names = [name for name in CASES if args.only in name]
    if not names:
        raise ValueError(f"--only must be part of a case's name, got {args.only!r}; the cases: {', '.join(CASES)}")
    with torchrun_ranks(args.device) as ranks:
        return _report(args, names, ranks)


def _report(args: argparse.Namespace, names: list[str], ranks: LayerRanks | None) -> int:
    # On a GPU, a real model's geometry, since that decides which kernels run.
    heads, dim = (32, 128) if options.device_and_backend(args) == ("cuda", "cuda") else (8, 64)
    subject = Subject(lambda config: options.make_indexer(args, config), heads, dim, ranks)
    environment = describe_environment(subject.default) | ({"ranks": str(ranks.size)} if ranks else {})
    reports = ranks is None or ranks.rank == 0  # the first rank speaks for all
    # Lines appear as they are known, so a case that takes the process down is the first one missing.
    live = (sys.stderr if args.json else sys.stdout) if reports else io.StringIO()
    for key, value in environment.items():
        print(f"{key}: {value}", file=live)
    print(file=live, flush=True)
    outcomes = []
    for name in names:
        outcomes.append(outcome := _run_case(name, subject))
        print(f"{outcome.status:<8}{outcome.seconds:6.1f} s  {name}", file=live)
        print("".join(f"{'':18}{line}\n" for line in outcome.detail.splitlines()), end="", file=live, flush=True)
    counts = {status: sum(each.status == status for each in outcomes) for status in ("passed", "failed", "skipped")}
    print("\n" + ", ".join(f"{count} {status}" for status, count in counts.items()), file=live)
    if args.json and reports:
        print(
            json.dumps({"environment": environment, **counts, "cases": [each._asdict() for each in outcomes]}, indent=2)
        )
    failed = [each for each in outcomes if each.status == "failed"]
    if failed and all(each.detail.startswith(OUT_OF_MEMORY) for each in failed):
        return failures.EXIT_OUT_OF_MEMORY
    return failures.EXIT_WRONG_RESULT if failed else 0


def _run_case(name: str, subject: Subject) -> Outcome:
    start = time.perf_counter()
    status, detail = "passed", ""
    try:
        CASES[name](subject)
    except NotApplicable as reason:
        status, detail = "skipped", str(reason)
    except Mismatch as error:
        status, detail = "failed", str(error)
    except Exception as error:  # whatever the stack raises is this case's result
        frames = traceback.extract_tb(error.__traceback__)[-4:]
        trail = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        kind = OUT_OF_MEMORY if failures.is_out_of_memory(error) else ""
        status, detail = "failed", f"{kind}{type(error).__name__}: {str(error)[:2000]}\nat {trail}"
    anywhere = on_any_rank(subject.ranks, subject.device, detail if status == "failed" else None)
    if anywhere and status != "failed":
        status, detail = "failed", anywhere
    return Outcome(name, status, round(time.perf_counter() - start, 2), detail)
