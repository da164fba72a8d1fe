"""Holds the plugin's results against stock vLLM's, and sets their figures side by side."""

import statistics
from collections.abc import Iterator
from typing import Any

from dsa_indexer.scripts.bench.contest import OURS
from dsa_indexer.scripts.bench.engine.processes import Report
from dsa_indexer.scripts.bench.engine.trials import EQUAL_RUNS
from dsa_indexer.scripts.support.verify import require

STOCK = "stock"
PROMPT_KINDS = ("within_topk", "beyond_topk")
COMPARED_LOGPROBS = 5
UNLISTED = 1.0  # the difference that counts where one of those is not among the plugin's likeliest at all
TOLERANCE = 0.15


def compare(reports: dict[str, Report]) -> dict[str, Any]:
    """One model's result, from the report of either engine or both. Raises `Mismatch` if they disagree."""
    result: dict[str, Any] = {
        "engines": {name: {k: v for k, v in own.items() if k not in PROMPT_KINDS} for name, own in reports.items()}
    }
    if len(reports) < 2:
        return result
    stock, ours = reports[STOCK], reports[OURS]
    differences = {kind: round(logprob_difference(stock[kind], ours[kind]), 4) for kind in PROMPT_KINDS}
    # Beyond top-k, near-ties among the scores may rightly select other keys.
    require(
        differences["within_topk"] <= TOLERANCE,
        f"the plugin's log-probabilities are {differences['within_topk']} from stock vLLM's, on prompts within top-k",
    )
    our_times = dict(_times(ours))
    speedups = {name: round(time / our_times[name], 3) for name, time in _times(stock)}
    return {**result, "logprob_difference": differences, "speedups": speedups}


def logprob_difference(stock: list[Any], ours: list[Any]) -> float:
    """The mean over stock's likeliest tokens, in each reply as far as both engines had the same context."""
    differences = []
    for replies in zip(stock, ours, strict=True):
        for (stock_token, stock_listed), (our_token, our_listed) in zip(*replies, strict=True):
            own = dict(our_listed)
            for token, logprob in sorted(stock_listed, key=lambda pair: -pair[1])[:COMPARED_LOGPROBS]:
                differences.append(abs(logprob - own[token]) if token in own else UNLISTED)
            if stock_token != our_token:
                break
    return statistics.mean(differences)


def table(title: str, result: dict[str, Any]) -> Iterator[str]:
    engines, speedups = result["engines"], result.get("speedups", {})
    yield _row(title, [*engines, "speed"])
    columns = [dict((*_times(report), *_counts(report))) for report in engines.values()]
    for name in columns[0]:
        yield _row(name, [*(column[name] for column in columns), f"{speedups[name]:.2f}x" if name in speedups else ""])
    if differences := result.get("logprob_difference"):
        within, beyond = differences.values()
        yield f"log-probabilities differ by {within} on prompts within top-k, and by {beyond} on longer ones"
    yield from (line for report in engines.values() for line in report["announcements"])


def _times(report: Report) -> Iterator[tuple[str, float]]:
    for length, time in report["first_token_ms"].items():
        yield f"first token, {length}, ms", time
    for batch, figures in report["decode_step"].items():
        yield f"decode step's kernels, {batch}, ms", figures["kernel_ms"]


def _counts(report: Report) -> Iterator[tuple[str, float]]:
    for batch, figures in report["decode_step"].items():
        yield f"decode step's launches, {batch}", figures["launches"]
    yield f"distinct results of {EQUAL_RUNS} equal runs", report["distinct_results"]


def _row(name: str, cells: list[object]) -> str:
    return (f"{name:<52}" + "".join(f"{cell!s:>13}" for cell in cells)).rstrip()
