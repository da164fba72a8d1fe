"""Times `select` beside torch.topk and whichever peers import, within one budget. Every result is checked first."""

import argparse
import json
import statistics
from typing import Any

from tqdm import tqdm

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
    results = [
        _measure(options.make_indexer(args, workloads.config_for(shape, heads)), shape, entrants, notes)
        for heads, shape in tqdm(cases, desc="Timing", unit="shape", leave=False, disable=None)
    ]
    report = {
        "environment": describe_environment(probe),
        "method": f"{timing.method(probe)}; top-k {workloads.TOPK}, {workloads.BUDGET_MB} MiB",
        "notes": notes,
        "results": results,
        "speedups": _speedups(results, [name for name in entrants if name != OURS]),
    }
    print(json.dumps(report, indent=2) if args.json else _format(report, list(entrants)))
    return 0


def _measure(indexer: Indexer, shape: Shape, entrants: dict[str, Contender], notes: list[str]) -> dict[str, Any]:
    work = Workload(indexer, shape)
    times = {}
    for name, prepare in entrants.items():
        out = work.new_out()
        try:
            call = prepare(work, out)
            call()
            work.check(out if name == OURS else out.cpu().sort(1).values)  # the others promise no order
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


def _format(report: dict[str, Any], names: list[str]) -> str:
    lines = [f"{key}: {value}" for key, value in report["environment"].items()]
    lines += [f"method: {report['method']}", *(f"note: {note}" for note in report["notes"]), ""]
    lines.append(f"{'microseconds':<26}{'heads':>6}" + "".join(f"{name:>24}" for name in names))
    for result in report["results"]:
        cells = "".join(f"{result['microseconds'].get(name, '-'):>24}" for name in names)
        lines.append(f"{result['shape']:<26}{result['heads']:>6}{cells}")
    lines.append("")
    lines += [
        f"{each['phase']}: {each['geometric_mean']:.2f}x the speed of {each['against']} "
        f"(geometric mean; worst shape {each['worst']:.2f}x)"
        for each in report["speedups"]
    ]
    return "\n".join(lines)
