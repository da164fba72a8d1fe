"""A second vLLM plugin, for tests: it logs the steps that reach the indexer, and can make the indexer wrong."""

import functools
import json
import os
from pathlib import Path

import numpy as np


def install():
    from vllm.distributed import get_tp_group

    from dsa_indexer import Indexer
    from dsa_indexer.integrations.vllm import adapter, seams
    from dsa_indexer.sharding import options

    folder = Path(os.environ["PROBE_FOLDER"])
    options.MIN_SAVED_PAIRS = 1  # so that even these small steps are divided among ranks
    seams.Indexer = functools.partial(Indexer, backend=os.environ["PROBE_BACKEND"])
    select = adapter.Adapter.select

    def logged_select(self, step, plans, q, weights, pages, out):
        wrong = (folder / "be-wrong").exists()
        select(self, step, plans, q, weights.roll(1, dims=1) if wrong else weights, pages, out)
        if get_tp_group().rank_in_group:
            return
        plan = self.plan(step, plans)
        record = {"query_lens": np.diff(step.host_starts).tolist(), "seq_lens": step.seq_lens.tolist()}
        record["divided"] = plan.exchange is not None
        record["selections"] = list(zip(plan.visible.tolist(), out[: len(q)].tolist(), strict=True))
        with (folder / "steps.jsonl").open("a") as log:
            print(json.dumps(record), file=log)

    adapter.Adapter.select = logged_select
