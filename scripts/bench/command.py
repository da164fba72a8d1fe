"""Times `select`, sparse attention or a vLLM engine beside the peers that import. Every result is checked first."""

import argparse
import functools
import json
from collections.abc import Iterable

from dsa_indexer import Indexer
from dsa_indexer.config import INTEGER_LIMITS
from dsa_indexer.scripts.bench import (
    attention,
    candidates,
    chart,
    contenders,
    contest,
    host_costs,
    layer_report,
    machine,
    serving,
    shapes,
)
from dsa_indexer.scripts.bench.contenders import Contender
from dsa_indexer.scripts.bench.contest import OURS, Result
from dsa_indexer.scripts.bench.engine import suite as engine
from dsa_indexer.scripts.bench.machine import Ceilings
from dsa_indexer.scripts.bench.output import printer
from dsa_indexer.scripts.bench.shapes import Shape
from dsa_indexer.scripts.bench.workloads import Workload
from dsa_indexer.scripts.support import options, pictures
from dsa_indexer.scripts.support.environment import describe_environment
from dsa_indexer.scripts.support.layers import MODELS

HEADLINE_SUITES = ("prefill", "decode", "shared")  # the others get one turn, which keeps a whole run short
SUITES = (*HEADLINE_SUITES, "short", "correlated", "budget", "ragged", "unequal", "v4", "patterns", "mixed")
LONE_SUITES = {**layer_report.SUITES, "attention": attention.run, "candidates": candidates.run, "engine": engine.run}
HEADS = (64, 32)
UNVARIED = "the plain shape"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--heads",
        type=options.integer(*INTEGER_LIMITS["num_heads"]),
        nargs="+",
        metavar="N",
        help="default: 64 32, for attention 8 16 128, and for candidates 32",
    )
    parser.add_argument(
        "--suite",
        choices=(*SUITES, *host_costs.SUITES, *LONE_SUITES),
        nargs="+",
        metavar="NAME",
        help=f"default: those that time select, which are {', '.join(SUITES)} (with --trace). "
        "planning and tracing time the host; "
        "attention times SparseAttention, candidates V4.1's candidate blocks, "
        "and engine vLLM with and without the plugin; "
        "layer times a whole layer beside dense attention, and estimate gives Gaudi's estimated times for that",
    )
    parser.add_argument(
        "--model",
        choices=MODELS,
        nargs="+",
        default=list(MODELS),
        metavar="NAME",
        help=f"for layer and estimate: any of {', '.join(MODELS)} (default: all)",
    )
    parser.add_argument(
        "--ranks", type=options.integer(1, 128), default=8, metavar="N", help="for layer and estimate (default: 8)"
    )
    parser.add_argument("--chip", choices=("gaudi2", "gaudi3"), default="gaudi2", help="for estimate (default: gaudi2)")
    parser.add_argument(
        "--engine-args",
        type=engine.engine_arguments,
        default={},
        metavar="JSON",
        help="for engine: more arguments of vLLM's LLM, for every engine",
    )
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="time the shapes, or engine's models, whose names contain TEXT"
    )
    options.add_trace_options(parser, "the requests to take mixed steps from")
    parser.add_argument("--plot", metavar="FILE", help="draw the speeds, as .png, .svg or .pdf")
    options.add_force_option(parser)
    options.add_device_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.backend == "reference":
        raise ValueError("--backend must be auto, hpu or cuda: the reference is not built for speed")
    if alone := next((name for name in args.suite or () if name in LONE_SUITES), None):
        if args.plot or len(args.suite) > 1:
            raise ValueError(f"--suite {alone} goes with neither --plot nor another suite")
        return LONE_SUITES[alone](args)
    if host_costs.SUITES.keys() & set(args.suite or ()):
        return _time_the_host(args)
    options.check_paths({"--plot": args.plot or None})
    if args.plot:
        pictures.check_plot(args.plot, args.force)
    head_counts = args.heads or HEADS
    probe = options.make_indexer(args, shapes.decode(1, 1, 1).config(max(head_counts)))
    chosen = _chosen_shapes(args, on_cpu=probe.device.type == "cpu")
    entrants, notes = contenders.available(probe)
    environment, method = describe_environment(probe), f"{serving.method(probe)}; {shapes.BUDGET_MB} MiB"
    show = printer(args)
    show(*(f"{key}: {value}" for key, value in environment.items()), f"method: {method}", sep="\n")
    report: Result = {"environment": environment, "method": method, "notes": notes}
    if ceilings := machine.measure_ceilings(probe):
        report["ceilings"] = ceilings._asdict()
        show(f"ceilings: {ceilings[0] / 1e12:.0f} TFLOP/s in FP8, {ceilings[1] / 1e12:.2f} TB/s read")
    if probe.backend == probe.device.type == "cuda":
        report["host_microseconds"] = round(1e6 * machine.host_seconds(probe), 1)
        show(f"host time of an eager store and select: {report['host_microseconds']} microseconds")

    show("", _table_row("microseconds", "heads", "ceiling", entrants), sep="\n")
    results: dict[tuple[int, Shape], Result] = {}
    for heads in head_counts:
        for shape in chosen:
            indexer = options.make_indexer(args, shape.config(heads))
            result = results[heads, shape] = _measure(indexer, shape, entrants, ceilings, notes)
            times = result["microseconds"]
            if shape.varies:
                times[UNVARIED] = results[heads, shape.varies]["microseconds"][OURS]
            share = f"{result['share_of_ceiling']:.0%}" if ceilings else "-"
            show(_table_row(shape.name, heads, share, (times.get(name, "-") for name in entrants)))
    report["results"] = list(results.values())
    report["speedups"] = contest.speedups(report["results"])
    show("", *contest.summary(notes, report["speedups"]), sep="\n")
    if args.json:
        print(json.dumps(report, indent=2))
    if args.plot:
        against = list(entrants)[-1]
        pictures.save_plot(args.plot, chart.draw(report["results"], against, probe.runtime.platform.chip()), args.force)
    return 0


def _time_the_host(args: argparse.Namespace) -> int:
    if args.plot or not host_costs.SUITES.keys() >= set(args.suite):
        raise ValueError("--suite planning and tracing go with neither --plot nor another suite")
    make_indexer = functools.partial(options.make_indexer, args)
    results = [{"suite": name, **each} for name in args.suite for each in host_costs.SUITES[name](make_indexer)]
    lines = (", ".join(f"{key}: {value}" for key, value in each.items()) for each in results)
    print(json.dumps({"results": results}, indent=2) if args.json else "\n".join(lines))
    return 0


def _chosen_shapes(args: argparse.Namespace, on_cpu: bool) -> list[Shape]:
    if "mixed" in (args.suite or ()) and not args.trace:
        raise ValueError("--suite mixed needs --trace")
    every = shapes.for_cpu() if on_cpu else shapes.for_accelerator()
    if trace := options.given_trace(args):
        every += shapes.from_trace(trace.requests)
    in_suites = [shape for shape in every if shape.suite in (args.suite or SUITES)]
    asked = [shape for shape in in_suites if args.only in shape.name]
    if not asked:
        where = " in --suite" if args.suite else ""
        raise ValueError(
            f"--only must be part of a shape's name{where}, such as {in_suites[0].name!r}; got {args.only!r}"
        )
    needed = {*asked, *(shape.varies for shape in asked)}
    return [shape for shape in every if shape in needed]


def _measure(
    indexer: Indexer, shape: Shape, entrants: dict[str, Contender], ceilings: Ceilings | None, notes: list[str]
) -> Result:
    work, heads = Workload(indexer, shape), indexer.config.num_heads
    outs = {name: work.new_out() for name in ([OURS] if shape.varies else entrants)}
    times = contest.microseconds(
        indexer,
        {name: functools.partial(entrants[name], work, out) for name, out in outs.items()},
        lambda name, out: work.check(out, ordered=name == OURS),  # the others promise no order
        lambda name, error: notes.append(f"{name} is left out of {shape.name} with {heads} heads: {error}"),
        serving.TURNS if shape.suite in HEADLINE_SUITES else 1,
    )
    work.check(outs[OURS], ordered=True)  # as the timed calls left it
    result = {"suite": shape.suite, "shape": shape.name, "heads": heads, "microseconds": times}
    if ceilings:
        result["share_of_ceiling"] = round(1e6 * ceilings.least_seconds(*work.least_work()) / times[OURS], 3)
    return result


def _table_row(shape: str, heads: object, share: str, cells: Iterable[object]) -> str:
    return f"{shape:<36}{heads!s:>6}{share:>8}" + "".join(f"{cell!s:>23}" for cell in cells)
