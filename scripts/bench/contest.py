"""Checks contenders' results, times those that are right, and compares their speeds with ours."""

import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from dsa_indexer import Indexer
from dsa_indexer.scripts.bench import serving
from dsa_indexer.scripts.support.verify import Mismatch

OURS = "dsa-indexer"

Call = Callable[[], torch.Tensor]
"""One layer's work."""
Result = dict[str, Any]


def microseconds(
    indexer: Indexer,
    entrants: Mapping[str, Callable[[], list[Call]]],
    check: Callable[[str, torch.Tensor], None],
    leave_out: Callable[[str, Exception], None],
    turns: int = serving.TURNS,
) -> dict[str, float]:
    """Each entrant's time for a layer.

    Args:
        entrants: each prepares its layers' calls, or none if it has no kernel for this work.
        check: raises `Mismatch` if an entrant's result for the last layer is wrong.
        leave_out: is told of a peer that fails. A failure of ours is raised.
    """
    checked = {}
    for name, prepare in entrants.items():
        try:
            if layers := prepare():
                check(name, layers[-1]())
                checked[name] = layers
        except (Mismatch, RuntimeError, AssertionError, ImportError) as error:
            if name == OURS:
                raise
            leave_out(name, error)
    seconds = serving.layer_seconds(indexer, list(checked.values()), turns)
    return {name: round(1e6 * each, 1) for name, each in zip(checked, seconds, strict=True)}


def speedups(results: list[Result]) -> list[Result]:
    """Over the shapes of each suite, against each other contender."""
    ratios: dict[tuple[str, str], list[float]] = {}
    for result in results:
        times = result["microseconds"]
        for other in times:
            if other != OURS:
                ratios.setdefault((result["suite"], other), []).append(times[other] / times[OURS])
    return [
        {
            "suite": suite,
            "against": other,
            "geometric_mean": round(statistics.geometric_mean(each), 3),
            "worst": round(min(each), 3),
        }
        for (suite, other), each in ratios.items()
    ]


def summary(notes: list[str], speeds: list[Result]) -> Iterator[str]:
    yield from (f"note: {note}" for note in notes)
    for each in speeds:
        yield (
            f"{each['suite']}: {each['geometric_mean']:.2f}x the speed of {each['against']} "
            f"(geometric mean; worst shape {each['worst']:.2f}x)"
        )
