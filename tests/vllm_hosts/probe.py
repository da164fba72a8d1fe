"""A second vLLM plugin, for tests: it logs the steps that reach the indexer, and can make the indexer wrong."""

import functools
import json
import os
from pathlib import Path

import numpy as np


def install():
    from dsa_indexer import Indexer
    from dsa_indexer.integrations.vllm import adapter, seams

    folder = Path(os.environ["PROBE_FOLDER"])
    seams.Indexer = functools.partial(Indexer, backend=os.environ["PROBE_BACKEND"])
    select = adapter.Adapter.select

    def logged_select(self, step, plans, q, weights, pages, out):
        wrong = (folder / "be-wrong").exists()
        select(self, step, plans, q, weights.roll(1, dims=1) if wrong else weights, pages, out)
        record = {"query_lens": np.diff(step.host_starts).tolist(), "seq_lens": step.seq_lens.tolist()}
        record["selections"] = list(zip(self.plan(step, plans).visible.tolist(), out[: len(q)].tolist(), strict=True))
        with (folder / "steps.jsonl").open("a") as log:
            print(json.dumps(record), file=log)

    adapter.Adapter.select = logged_select
