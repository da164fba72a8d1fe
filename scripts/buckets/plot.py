"""Draws steps against buckets. A step lands on a bucket above it and to its right."""

import importlib.util
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dsa_indexer.scripts.buckets.report import Traffic
from dsa_indexer.warmup.server_buckets import BucketSet, ServerLimits, server, strategy_buckets

FORMATS = ("png", "svg", "pdf")
MAX_DRAWN_STEPS = 20_000


def format_of(path: str) -> str:
    """The format that `path` asks for, if it can be drawn."""
    suffix = Path(path).suffix.lower().lstrip(".")
    if suffix not in FORMATS:
        raise ValueError(f"--plot must end in {', '.join(f'.{each}' for each in FORMATS)}, got {path!r}")
    if importlib.util.find_spec("matplotlib") is None:
        raise RuntimeError("--plot needs matplotlib: pip install 'dsa-indexer[plot]'")
    return suffix


def draw(buckets: BucketSet, limits: ServerLimits, traffic: Traffic, file_format: str) -> bytes:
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

    picture = io.BytesIO()
    figure.savefig(picture, format=file_format, dpi=120)
    return picture.getvalue()


def _panel(axes: Any, steps: np.ndarray, ours: Sequence[tuple[int, ...]], exp: Sequence[tuple[int, ...]]) -> None:
    axes.set_yscale("symlog", linthresh=1, linscale=0.3)
    drawn = steps[:: len(steps) // MAX_DRAWN_STEPS + 1]
    axes.scatter(*drawn.T, s=5, color="tab:blue", alpha=0.2, linewidths=0, rasterized=True, label="steps")
    axes.scatter(*np.reshape(exp, (-1, 2)).T, s=22, color="gray", marker="x", linewidths=1, label=f"exp ({len(exp)})")
    axes.scatter(*np.reshape(ours, (-1, 2)).T, s=22, color="tab:red", marker="s", label=f"ours ({len(ours)})")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=3, frameon=False)
