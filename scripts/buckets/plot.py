"""Draws steps against buckets. A step lands on a bucket above it and to its right."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dsa_indexer.scripts.buckets.report import Traffic
from dsa_indexer.warmup.server_buckets import BucketSet, ServerLimits, strategy_buckets
from dsa_indexer.warmup.server_buckets.upstream import server

MAX_DRAWN_STEPS = 20_000


def draw(buckets: BucketSet, limits: ServerLimits, traffic: Traffic) -> Any:
    from matplotlib.figure import Figure

    ours, exp = server.as_served(buckets, limits), strategy_buckets(limits, "exp")
    figure = Figure(figsize=(13, 6), layout="constrained")
    prompt, decode = figure.subplots(1, 2)
    figure.suptitle(f"{limits.max_model_len} tokens, chunks of {limits.chunk_size}, {limits.max_num_seqs} sequences")

    query, context = np.concatenate(traffic.prompt).T
    steps = np.stack([query, -(-context // limits.block_size)], axis=1)
    _panel(prompt, steps, *([each[1:] for each in kind.prompt if each[0] == 1] for kind in (ours, exp)))
    prompt.set(title="Single prompts", xlabel="query tokens", ylabel="context blocks")
    _panel(decode, np.concatenate(traffic.decode), *([each[::2] for each in kind.decode] for kind in (ours, exp)))
    decode.set(title="Decodes", xlabel="sequences", ylabel="blocks")

    return figure


def _panel(axes: Any, steps: np.ndarray, ours: Sequence[tuple[int, ...]], exp: Sequence[tuple[int, ...]]) -> None:
    axes.set_yscale("symlog", linthresh=1, linscale=0.3)
    drawn = steps[:: len(steps) // MAX_DRAWN_STEPS + 1]
    axes.scatter(*drawn.T, s=5, color="tab:blue", alpha=0.2, linewidths=0, rasterized=True, label="steps")
    axes.scatter(*np.reshape(exp, (-1, 2)).T, s=22, color="gray", marker="x", linewidths=1, label=f"exp ({len(exp)})")
    axes.scatter(*np.reshape(ours, (-1, 2)).T, s=22, color="tab:red", marker="s", label=f"ours ({len(ours)})")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=3, frameon=False)
