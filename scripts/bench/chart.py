"""Draws our speed over another contender's, shape by shape."""

from collections.abc import Sequence
from typing import Any

from dsa_indexer.scripts.bench.contest import OURS


def draw(results: Sequence[dict[str, Any]], against: str, title: str) -> Any:
    from matplotlib.figure import Figure

    results = [each for each in results if against in each["microseconds"]]
    names, head_counts = (list(dict.fromkeys(each[key] for each in results)) for key in ("shape", "heads"))
    figure = Figure(figsize=(8, 1.2 + 0.16 * len(results)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / max(len(head_counts), 1)
    for index, heads in enumerate(head_counts):
        own = [each for each in results if each["heads"] == heads]
        places = [names.index(each["shape"]) - 0.4 + (index + 0.5) * height for each in own]
        speeds = [each["microseconds"][against] / each["microseconds"][OURS] for each in own]
        axes.bar_label(axes.barh(places, speeds, height, label=f"{heads} heads"), fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.set(title=title, xlabel=f"speed over {against}", ylim=(len(names) - 0.4, -0.6))
    axes.legend(loc="lower right", frameon=False)
    return figure
