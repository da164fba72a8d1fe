"""Times `select` beside torch.topk and whichever peers import, within one budget. Every result is checked first."""

import argparse
import functools
import json
import statistics
import sys
from collections.abc import Iterable
from typing import Any

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.config import INTEGER_LIMITS
from dsa_indexer.scripts import options, timing
from dsa_indexer.scripts.bench import contenders, workloads
from dsa_indexer.scripts.bench.contenders import OURS, Contender
from dsa_indexer.scripts.bench.workloads import Shape, Workload
from dsa_indexer.scripts.environment import describe_environment
from dsa_indexer.scripts.verify import Mismatch

PHASES = ("prefill", "decode")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--heads",
        type=options.integer(*INTEGER_LIMITS["num_heads"]),
        nargs="+",
        default=[64, 32],
        help="default: 64 32",
    )
    parser.add_argument("--phase", choices=PHASES, help="default: both")
    options.add_device_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.backend == "reference":
        raise ValueError("--backend must be auto, hpu or cuda: the reference is not built for speed")
    probe = options.make_indexer(args, IndexerConfig(num_heads=max(args.heads), max_scratch_mb=workloads.BUDGET_MB))
    shapes = workloads.CPU_SHAPES if probe.device.type == "cpu" else workloads.ACCELERATOR_SHAPES
    cases = [(heads, shape) for heads in args.heads for shape in shapes if args.phase in (None, shape.phase)]
    entrants, notes = contenders.available(probe.device)
    environment = describe_environment(probe)
    method = f"{timing.method(probe)}; top-k {workloads.TOPK}, {workloads.BUDGET_MB} MiB"
    show = functools.partial(print, file=sys.stderr if args.json else sys.stdout, flush=True)
    show(*(f"{key}: {value}" for key, value in environment.items()), f"method: {method}\n", sep="\n")
    show(_table_row("microseconds", "heads", entrants))
    results = []
    for heads, shape in cases:
        results.append(_measure(options.make_indexer(args, workloads.config_for(shape, heads)), shape, entrants, notes))
        show(_table_row(shape, heads, (results[-1]["microseconds"].get(name, "-") for name in entrants)))
    speedups = _speedups(results, [name for name in entrants if name != OURS])
    show("", *(f"note: {note}" for note in notes), sep="\n")
    for each in speedups:
        show(
            f"{each['phase']}: {each['geometric_mean']:.2f}x the speed of {each['against']} "
            f"(geometric mean; worst shape {each['worst']:.2f}x)"
        )
    if args.json:
        report = {
            "environment": environment,
            "method": method,
            "notes": notes,
            "results": results,
            "speedups": speedups,
        }
        print(json.dumps(report, indent=2))
    return 0


def _measure(indexer: Indexer, shape: Shape, entrants: dict[str, Contender], notes: list[str]) -> dict[str, Any]:
    work = Workload(indexer, shape)
    times = {}
    for name, prepare in entrants.items():
        out = work.new_out()
        try:
            call = prepare(work, out)
            call()
            work.check(out, ordered=name == OURS)  # the others promise no order
        except (Mismatch, RuntimeError, AssertionError) as error:
            if name == OURS:
                raise
            notes.append(f"{name} is left out of {shape} with {indexer.config.num_heads} heads: {error}")
            continue
        times[name] = round(1e6 * timing.median_seconds(indexer, call), 1)
    return {"shape": str(shape), **shape._asdict(), "heads": indexer.config.num_heads, "microseconds": times}


def _speedups(results: list[dict[str, Any]], others: list[str]) -> list[dict[str, Any]]:
    summaries = []
    for phase in PHASES:
        times = [result["microseconds"] for result in results if result["phase"] == phase]
        for other in others:
            if ratios := [each[other] / each[OURS] for each in times if other in each]:
                mean, worst = round(statistics.geometric_mean(ratios), 3), round(min(ratios), 3)
                summaries.append({"phase": phase, "against": other, "geometric_mean": mean, "worst": worst})
    return summaries


def _table_row(shape: object, heads: object, cells: Iterable[object]) -> str:
    return f"{shape!s:<26}{heads!s:>6}" + "".join(f"{cell!s:>24}" for cell in cells)
