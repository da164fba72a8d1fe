"""`bench --suite layer` and `--suite estimate`: runs them for each model, and prints their tables."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from dsa_indexer import Indexer
from dsa_indexer.dispatch import choose_device
from dsa_indexer.integrations.serving.operands import Bucket
from dsa_indexer.integrations.serving.route import ROUTES
from dsa_indexer.integrations.serving.settings import CROSSOVER
from dsa_indexer.scripts.bench import estimates, layer
from dsa_indexer.scripts.bench.layer import BASELINE, Result
from dsa_indexer.scripts.bench.output import printer
from dsa_indexer.scripts.support import timing
from dsa_indexer.scripts.support.environment import describe_environment
from dsa_indexer.scripts.support.layers import MODELS
from dsa_indexer.scripts.support.process_group import torchrun_ranks
from dsa_indexer.sharding.lone_rank import LoneRank

Show = Callable[..., None]


def run_layer(args: argparse.Namespace) -> int:
    if args.backend == "cuda":
        raise ValueError("--suite layer times the hpu back end, got --backend cuda")
    with torchrun_ranks(args.device) as group:
        if group and choose_device(args.device)[0].type != "hpu":
            raise ValueError("--suite layer runs under torchrun on Gaudi alone; elsewhere, leave torchrun out")
        ranks, device = group or LoneRank(0, args.ranks), choose_device(args.device)[0]
        shrink = layer.CPU_SHRINK if device.type == "cpu" else 1
        compile = device.type != "cpu" if args.compile is None else args.compile
        buckets, show = _chosen(layer.shapes(shrink), args.only), _printer(args, quiet=ranks.rank > 0)
        report: dict[str, Any] = {"results": [], "crossover": {}}
        for name in args.model:
            model = MODELS[name]
            model.shape(ranks.size)  # refuses a number of ranks before any work
            indexer = Indexer(layer.config_for(model, shrink), device, "hpu", compile=compile)
            if "method" not in report:
                exchanges = "" if group else ", without the exchanges between them"
                report["environment"] = describe_environment(indexer)
                report["method"] = f"{timing.method(indexer)}; one of {ranks.size} ranks{exchanges}"
                show(*(f"{key}: {value}" for key, value in report["environment"].items()), sep="\n")
                show(f"method: {report['method']}")
            show("", _row(f"{name}, ms", [BASELINE, *ROUTES]), sep="\n")
            results = []
            for result in layer.time_routes(indexer, model, ranks, buckets):
                results.append({"model": name, **result})
                show(_times_row(result))
            report["results"] += results
            report["crossover"][name] = keys = layer.crossover(results)
            if keys is not None:
                remedy = f": set {CROSSOVER}={keys}, or give the launcher -X {keys}" if device.type == "hpu" else ""
                show(f"On this device, gathering overtakes the mask at {keys} keys{remedy}")
        if args.json and not ranks.rank:
            print(json.dumps(report, indent=2))
    return 0


def run_estimate(args: argparse.Namespace) -> int:
    show, buckets = printer(args), _chosen(layer.shapes(), args.only)
    servers = {name: estimates.server(MODELS[name], args.chip.upper(), args.ranks) for name in args.model}
    show(f"These are estimates for one of {args.ranks} {args.chip.upper()} cards. None was measured.")
    report: dict[str, Any] = {"results": [], "limits": {}, "checks": estimates.cookbook_checks()}
    for name, server in servers.items():
        show("", _row(f"{name}, ms", [BASELINE, *ROUTES]) + "  pessimistic  launches  GB gathered", sep="\n")
        for result in estimates.estimate_routes(server, buckets):
            report["results"].append({"model": name, **result})
            ratio = f"{result['pessimistic_ratio']:>12.2f}x"
            show(f"{_times_row(result)}{ratio}{result['launches']:>10}{result['gathered_bytes'] / 1e9:>13.2f}")
        report["limits"][name] = limits = estimates.limits(server)
        show(", ".join(f"{key}: {value} keys" for key, value in limits.items()))
    show("", _row("Gaudi 2, ms", columns := ["measured", "estimated", "pessimistic"]), sep="\n")
    for check in report["checks"]:
        show(_row(check["work"], [check[column] for column in columns]))
    if args.json:
        print(json.dumps(report, indent=2))
    return 0


def _chosen(buckets: dict[str, Bucket], text: str) -> dict[str, Bucket]:
    if chosen := {name: bucket for name, bucket in buckets.items() if text in name}:
        return chosen
    raise ValueError(f"--only must be part of a shape's name in --suite, such as {next(iter(buckets))!r}; got {text!r}")


def _printer(args: argparse.Namespace, quiet: bool) -> Show:
    return (lambda *_, **__: None) if quiet else printer(args)


def _times_row(result: Result) -> str:
    times = result["milliseconds"]
    cells = (
        f"{times[route]:.2f} ({times[route] / times[BASELINE]:.2f}x)" if route in times else "-" for route in ROUTES
    )
    return _row(result["shape"], [f"{times[BASELINE]:.2f}", *cells])


def _row(name: str, cells: list[Any]) -> str:
    return f"{name:<36}" + "".join(f"{cell!s:>18}" for cell in cells)


SUITES = {"layer": run_layer, "estimate": run_estimate}
