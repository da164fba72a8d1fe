"""The designed buckets beside vllm-gaudi's own, as a table or as JSON."""

import dataclasses
import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dsa_indexer.warmup.server_buckets import BucketSet, ServerLimits, coverage, padding
from dsa_indexer.warmup.server_buckets.upstream import server
from dsa_indexer.warmup.server_buckets.upstream.strategies import STRATEGIES, listed_buckets

OURS = "ours"
HEADINGS = (
    ("", "prompt", "padded", "padded", "warm up to", "decode", "padded", "padded"),
    ("", "buckets", "tokens", "pairs", "length", "buckets", "batch", "blocks"),
)


class Traffic(NamedTuple):
    """The steps of each service that padding is measured on: one for a trace, else the assumed mix."""

    prompt: list[np.ndarray]
    decode: list[np.ndarray]
    requests: int | None = None
    too_long: int = 0
    no_prompt: int = 0


@dataclass(frozen=True)
class Figures:
    """Padding is padded over real, less one. The fields are in the table's order."""

    prompt_buckets: int
    padded_tokens: float
    padded_pairs: float
    covered_length: int
    decode_buckets: int
    padded_batch: float
    padded_blocks: float


def measure(listed: BucketSet, limits: ServerLimits, traffic: Traffic) -> Figures:
    served = server.as_served(listed, limits)
    tokens, pairs = np.mean([padding.prompt_padding(served.prompt, each, limits) for each in traffic.prompt], axis=0)
    decodes = [padding.draft_paddings(listed.decode, each, limits) for each in traffic.decode]
    batch, blocks = np.mean(decodes, axis=(0, 1))
    cold = coverage.cold_chunks(served.prompt, server.warmed(served, limits).prompt, limits)
    length = coverage.covered_length(cold, limits)
    return Figures(
        len(served.prompt), float(tokens), float(pairs), length, len(served.decode), float(batch), float(blocks)
    )


def compare(
    buckets: BucketSet, limits: ServerLimits, traffic: Traffic, environ: Mapping[str, str]
) -> dict[str, Figures | str]:
    """The figures of each strategy, or why it has none."""
    rows: dict[str, Figures | str] = {OURS: measure(buckets, limits, traffic)}
    for name in STRATEGIES:
        try:
            rows[name] = measure(listed_buckets(limits, name, environ), limits, traffic)
        except ValueError as error:
            rows[name] = str(error)
    return rows


@dataclass(frozen=True)
class Report:
    limits: ServerLimits
    output: str
    plot: str | None
    traffic: Traffic
    rows: dict[str, Figures | str]
    notes: list[str]

    def as_json(self) -> str:
        strategies = {
            name: {"error": row} if isinstance(row, str) else dataclasses.asdict(row) for name, row in self.rows.items()
        }
        trace = {
            "requests": self.traffic.requests,
            "too_long": self.traffic.too_long,
            "no_prompt": self.traffic.no_prompt,
        }
        report = {
            "output": self.output,
            "plot": self.plot,
            "limits": dataclasses.asdict(self.limits),
            "decode_ceiling": self.limits.decode_ceiling,
            "trace": None if self.traffic.requests is None else trace,
            "strategies": strategies,
            "notes": self.notes,
        }
        return json.dumps(report, indent=2)

    def as_text(self) -> str:
        table = [_line(*heading) for heading in HEADINGS]
        for name, row in self.rows.items():
            if isinstance(row, str):
                table.append(f"{name:<6}not compared: {row}")
            else:
                figures = dataclasses.astuple(row)
                table.append(_line(name, *(f"{each:.1%}" if isinstance(each, float) else each for each in figures)))
        drawn = [f"Drew {self.plot}."] if self.plot else []
        path = shlex.quote(str(Path(self.output).expanduser().absolute()))
        use = f"Start the server with VLLM_BUCKETING_FROM_FILE={path}"
        drafts = ["Half of the decodes have no drafts, and half full ones."] if self.limits.speculative_tokens else []
        return "\n".join([*table, "", self._measured_on(), *drafts, *self.notes, *drawn, use])

    def _measured_on(self) -> str:
        if self.traffic.requests is None:
            return "Padding is the mean over an assumed mix of short and long prompts; --trace fits your own."
        skipped = f", leaving out {self.traffic.too_long} too long for the model" if self.traffic.too_long else ""
        return f"Padding is measured on the {self.traffic.requests} requests that ours were fitted to{skipped}."


def _line(name: str, *cells: object) -> str:
    return f"{name:<6}" + "".join(f"{cell:>12}" for cell in cells)
