"""A long run of random steps over reused and shared pages: every row is exact, nothing compiles, and memory stays flat.

DSA_SOAK_STEPS sets the number of steps.
"""

import functools
import gc
import itertools
import os
import random
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.config import decode_tokens
from dsa_indexer.scripts.replay.scheduler import Scheduler
from dsa_indexer.scripts.support.traces import Request
from dsa_indexer.warmup import warm_up
from tests.support.gaudi.stand_in import gaudi_stand_in

KEY_POOL, QUERY_OFFSETS, DOCUMENTS = 4096, 512, 6
LOWEST, HIGHEST = -(2**31), 2**31 - 1
DEVICE_PLAN_PERIOD = 8
TEXTS, TEXTS_IN_VOGUE, PASSAGES = 16, 2, 8
COUNTS = ("rows", "scored rows", "prefix hits", "rejected drafts", "pages taken")
SHARING_COUNTS = ("steps sharing", "with sharers apart", "with nested groups")
FULL = {"block_size": 64, "max_model_len": 16384, "max_num_batched_tokens": 512, "max_num_seqs": 16}
SMALL = {
    "num_heads": 2,
    "head_dim": 16,
    "topk": 24,
    "block_size": 32,
    "max_model_len": 1024,
    "max_num_batched_tokens": 96,
    "max_num_seqs": 4,
}
MOST_CACHED_BLOCKS = 4000


class Usage(NamedTuple):
    tensor_bytes: int
    reserved_bytes: int
    python_blocks: int


class Soak:
    """Queries and keys come from pools of -1, 0 and 1, which score exactly, so a table of all pairs judges each row.

    A *seat* holds the pool entry of each of a running request's tokens. It follows the request, never the cache.
    """

    def __init__(self, indexer, steps, device_plans):
        self.indexer, self.config, self.steps, self.device_plans = indexer, indexer.config, steps, device_plans
        config, self.random = indexer.config, np.random.default_rng(0)
        self.passage = config.max_model_len // PASSAGES
        self.requests = list(itertools.islice(self._requests(), steps + config.max_num_seqs))
        self.pages = 3 * config.max_model_len // config.block_size
        self.scheduler = Scheduler(config, self.requests, self.pages, seed=0)
        self.cache = indexer.new_cache(self.pages)
        self.documents = self.random.integers(KEY_POOL, size=(DOCUMENTS, config.max_model_len))

        def pool(*shape):
            return torch.from_numpy(self.random.integers(-1, 2, shape, dtype=np.int8)).to(indexer.device).float()

        rows = 2 * config.max_num_batched_tokens + QUERY_OFFSETS
        k, q = pool(KEY_POOL, config.head_dim), pool(rows, config.num_heads, config.head_dim)
        self.k, self.q, self.weights = k.bfloat16(), q.bfloat16(), pool(rows, config.num_heads)
        scores = sum(self.weights[:, [head]] * (q[:, head] @ k.T).relu() for head in range(config.num_heads))
        self.merits = scores.int() * config.max_model_len  # leaves room for a position to settle ties
        self.positions = torch.arange(config.max_model_len, dtype=torch.int32, device=indexer.device)

        self.seats, self.free_seats = {}, list(range(1, config.max_num_seqs + 1))  # padding writes to seat 0
        self.entries = torch.zeros((config.max_num_seqs + 1, config.max_model_len), dtype=torch.int64).to(k.device)
        self.wrong_rows = torch.zeros(steps, dtype=torch.int64, device=indexer.device)
        self.counts = dict.fromkeys((*COUNTS, *SHARING_COUNTS), 0)
        if device_plans:
            self.kept_plan, self.counts["refreshed plans"] = self._refreshed_plan([], [], np.zeros((0, 0)), None), 0

    def run(self):
        indexer = self.indexer
        warm_up(indexer, self.cache, progress=False)
        if indexer.device.type == "cuda":  # freed at once: the judge's own temporaries are cut from it
            torch.empty(1 << 30, dtype=torch.uint8, device=indexer.device)
        compiled, steps = indexer.runtime.traits.compilations(), self.scheduler.steps()
        usages = []
        for part in (range(self.steps // 4), range(self.steps // 4, self.steps)):
            for number in part:
                self._serve(number, next(steps))
            wrong = self.wrong_rows.nonzero().flatten().tolist()
            assert not wrong, f"{len(wrong)} steps have wrong rows, from step {wrong[0]}"
            usages.append(self._usage())
        compiled = indexer.runtime.traits.compilations() - compiled
        growth = Usage(*np.subtract(usages[1], usages[0]).tolist())
        self.counts["evictions"] = self.scheduler.evictions
        print(f"\n{indexer.reason}\n{self.steps} steps over {self.pages} pages: {self.counts}")
        print(f"no wrong row, {compiled} compilations; growth over the last three quarters: {growth._asdict()}")
        if indexer.runtime.traits.compiles:
            assert compiled == 0, "something was compiled after warmup"
        assert growth.tensor_bytes <= 0, "tensors are leaking"
        assert growth.reserved_bytes <= 64 << 20, "the allocator's pool is growing"
        assert growth.python_blocks <= MOST_CACHED_BLOCKS, "Python objects are leaking"

    def _requests(self):
        """A text is a list of passages, each from a document. Texts branch from one another, and prompts begin as
        one of the few that are in vogue."""
        rng, longest = random.Random(0), self.config.max_model_len
        texts = [()]
        for _ in range(TEXTS):  # a fixed number, since the scheduler remembers every prefix
            stem = rng.choice(texts)[: rng.randrange(PASSAGES // 2)]
            texts.append((*stem, *(rng.randrange(DOCUMENTS) for _ in range(PASSAGES - len(stem)))))
        in_vogue = texts[1 : 1 + TEXTS_IN_VOGUE]
        while True:
            output = rng.randint(1, max(longest // 50, 8))
            prompt = rng.randint(1, (longest - output) >> rng.choice((0, 0, 0, 1, 2, 5)))
            if rng.random() < 0.25:
                in_vogue[rng.randrange(TEXTS_IN_VOGUE)] = rng.choice(texts[1:])
            passages = rng.choice(in_vogue)[: max(prompt // self.passage + rng.randint(-2, 1), 0)]
            yield Request(prompt, output, passages, self.passage)

    def _refreshed_plan(self, query_lens, seq_lens, block_table, out):
        """Of decodes, padded to fixed bounds as for a graph."""
        config, requests = self.config, self.config.max_num_seqs
        counts, lengths = (np.array([*own, *[0] * (requests - len(own))]) for own in (query_lens, seq_lens))
        table = np.zeros((requests, config.max_model_len // config.block_size), dtype=np.int32)
        table[: block_table.shape[0], : block_table.shape[1]] = block_table
        tensors = map(self._upload, (np.cumsum([0, *counts]), lengths, table))
        bounds = requests * decode_tokens(config), decode_tokens(config), config.max_model_len
        return self.indexer.plan_from_device(*tensors, *bounds, out=out)

    def _count_sharing(self, step):
        """Among the step's decodes."""
        table = step.block_table[[chunk.decoding for chunk in step.chunks]]
        shared = ((table[:, None] == table) & (table >= 0)).sum(2)
        np.fill_diagonal(shared, 0)
        first, second = shared.nonzero()
        apart = (shared[first, first + np.sign(second - first)] == 0).any()
        nested = any(len({*row} - {0}) > 1 for row in shared.tolist())
        for name, found in zip(SHARING_COUNTS, (shared.any(), apart, nested), strict=True):
            self.counts[name] += bool(found)

    def _serve(self, number, step):
        indexer, tokens = self.indexer, sum(step.query_lens)
        table = self._upload(step.block_table)
        self._count_sharing(step)
        only_decodes = max(step.query_lens) <= decode_tokens(self.config)
        if self.device_plans and number % DEVICE_PLAN_PERIOD == 0:
            starts, lengths = self._upload(np.cumsum([0, *step.query_lens])), self._upload(np.array(step.seq_lens))
            bounds = tokens + number % 3, max(step.query_lens), max(step.seq_lens)
            plan = indexer.plan_from_device(starts, lengths, table, *bounds)
        elif self.device_plans and only_decodes and number % 2:
            plan = self._refreshed_plan(step.query_lens, step.seq_lens, step.block_table, self.kept_plan)
            self.counts["refreshed plans"] += 1
        else:
            plan = indexer.plan(step.query_lens, step.seq_lens, torch.from_numpy(step.block_table))
        lines, seats, positions, visible, entries = self._upload(self._rows(step, plan.padded_tokens))
        self.entries[seats, positions] = entries
        first = int(self.random.integers(QUERY_OFFSETS))
        rows = slice(first, first + plan.padded_tokens)

        indexer.store(plan, self.k[entries], self.cache)
        # Copies, since Gaudi would compile for each offset into the pools.
        indices = indexer.select(plan, self.q[rows].clone(), self.weights[rows].clone(), self.cache)
        slots = indexer.to_slots(plan, indices)

        ratio = self.config.compress_ratio
        key_entries = self.entries[:, ratio - 1 : max(*step.seq_lens, ratio) : ratio][seats]
        wrong = self._wrong_selections(self.merits[rows].gather(1, key_entries), visible[:, None], indices)
        self.wrong_rows[number] = (wrong | self._wrong_slots(table[lines], indices, slots)).sum()

    def _rows(self, step, padded):
        """Each row's line in the block table, seat, position, visible keys and pool entry."""
        rows, first = np.zeros((5, padded), dtype=np.int64), 0
        rows[4] = self.random.integers(KEY_POOL, size=padded)  # so a rejected draft differs from its successor
        for line, chunk in enumerate(step.chunks):
            request, own = self.requests[chunk.request], rows[:, first : first + chunk.tokens]
            shared = min(request.prompt_tokens, len(request.hash_ids) * self.passage)
            if chunk.request not in self.seats:
                self.seats[chunk.request] = self.free_seats.pop()
                if chunk.prefix_hit:
                    self.entries[self.seats[chunk.request], :shared] = self._upload(self._text(request, 0, shared))
                self.counts["prefix hits"] += chunk.prefix_hit > 0
                self.counts["pages taken"] += (request.fed_tokens - chunk.prefix_hit) // self.config.block_size
            own[0], own[1], own[2] = line, self.seats[chunk.request], np.arange(chunk.start, chunk.stop)
            own[4, : max(shared - chunk.start, 0)] = self._text(request, chunk.start, min(chunk.stop, shared))
            self.counts["rejected drafts"] += chunk.stop - chunk.kept
            first += chunk.tokens
        for chunk in step.chunks:
            if chunk.kept == self.requests[chunk.request].fed_tokens:
                self.free_seats.append(self.seats.pop(chunk.request))
        rows[3, :first] = (rows[2, :first] + 1) // self.config.compress_ratio
        self.counts["rows"] += first
        self.counts["scored rows"] += int((rows[3] > self.config.topk).sum())
        return rows

    def _text(self, request, start, stop):
        """The pool entries of those tokens of a prompt's passages."""
        positions = np.arange(start, stop)
        return self.documents[np.array(request.hash_ids, dtype=int)[positions // self.passage], positions]

    def _wrong_selections(self, merits, visible, indices):
        """Distinct keys are the best if, and only if, no other key ranks as high as the worst of them."""
        positions, count = self.positions[: merits.shape[1]], visible.clamp(max=self.config.topk)
        merits = (merits - positions).masked_fill_(positions >= visible, LOWEST)
        listed = self.positions[: self.config.topk] < count
        chosen = merits.gather(1, indices.clamp(0, len(positions) - 1).long())
        worst = chosen.masked_fill_(~listed, HIGHEST).amin(1, keepdim=True)
        before = torch.nn.functional.pad(indices[:, :-1], (1, 0), value=-1)
        well_formed = torch.where(listed, (before < indices) & (indices < visible), indices == -1)
        return ~well_formed.all(1) | ((merits >= worst).sum(1) != count[:, 0])

    def _wrong_slots(self, tables, indices, slots):
        page_keys = self.config.page_keys
        blocks = tables.gather(1, (indices // page_keys).clamp(0, tables.shape[1] - 1).long())
        return (slots != torch.where(indices < 0, -1, blocks * page_keys + indices % page_keys)).any(1)

    def _upload(self, array):
        """Without waiting, so that the host runs ahead of the device as a server's does."""
        tensor, device = torch.from_numpy(array), self.indexer.device
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

    def _usage(self):
        for each in gc.get_objects():  # a bounded cache may still be filling
            if type(each) is functools._lru_cache_wrapper and each.cache_info().maxsize:
                each.cache_clear()
        gc.collect()
        blocks, device = sys.getallocatedblocks(), self.indexer.device
        if device.type == "cuda":
            return Usage(torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device), blocks)
        storages = [each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor]
        return Usage(sum({id(storage): storage.nbytes() for storage in storages}.values()), 0, blocks)


def soak(fields, default_steps, device, device_plans=True):
    steps = int(os.environ.get("DSA_SOAK_STEPS", default_steps))
    run = Soak(Indexer(IndexerConfig(**fields, num_speculative_tokens=2), device), steps, device_plans)
    run.run()
    if steps >= default_steps:
        assert run.counts["pages taken"] > 2 * run.pages
        assert run.counts["scored rows"] > run.counts["rows"] / 2
        assert run.counts["rejected drafts"]
        assert run.counts["steps sharing"]
        assert steps < 100 or all(run.counts.values())  # a shorter run may miss the rarer kinds of step


@pytest.mark.gpu
def test_soak_on_a_gpu(monkeypatch):
    monkeypatch.setattr("dsa_indexer.cuda.pipeline.MOST_SPACES", 16)  # a bounded cache, which is then soon full
    soak(FULL, 10000, "cuda")


def test_soak_on_the_cpu():
    soak({**SMALL, "compress_ratio": 4}, 100, "cpu")


def test_soak_on_a_stand_in_for_gaudi():
    """Of the CPU's runs, only this one compiles. Device plans are left out: their graphs are a caller's."""
    limits = {"topk": 8, "block_size": 8, "max_model_len": 96, "max_num_batched_tokens": 16}
    with gaudi_stand_in():
        soak({**SMALL, **limits}, 60, "cpu", device_plans=False)


@pytest.mark.parametrize("fault", ["wrong rows", "tensors are leaking"])
def test_the_soak_notices(fault, monkeypatch):
    calls, store = [], Indexer.store

    def faulty(indexer, plan, k, cache):
        calls.append(k if fault == "tensors are leaking" else None)
        if fault != "wrong rows" or len(calls) != 10:  # one step's keys are lost
            store(indexer, plan, k, cache)

    monkeypatch.setattr(sys.modules[__name__], "warm_up", lambda *args, **kwargs: None)
    monkeypatch.setattr(Indexer, "store", faulty)
    with pytest.raises(AssertionError, match=fault):
        Soak(Indexer(IndexerConfig(**SMALL), "cpu"), 12, device_plans=False).run()


def test_the_soak_notices_a_compilation(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "warm_up", lambda *args, **kwargs: None)
    with gaudi_stand_in(), pytest.raises(AssertionError, match="compiled after warmup"):
        Soak(Indexer(IndexerConfig(**SMALL), "cpu"), 4, device_plans=False).run()
