"""Picks rows of a replay and holds them against the reference, on keys that come from the seed."""

import random
from collections.abc import Iterator, Sequence

import torch

from dsa_indexer import Cache, Indexer
from dsa_indexer.scripts.replay.activations import Activations, Inputs
from dsa_indexer.scripts.replay.scheduler import Chunk, Step
from dsa_indexer.scripts.replay.workload import first_scored_position
from dsa_indexer.scripts.support import verify
from dsa_indexer.scripts.support.traces import Request
from dsa_indexer.scripts.support.verify import Keys, Mismatch, require

LEAST_SAMPLED_REQUESTS = 12
REQUESTS_PER_SAMPLE = 50
STORED_TOLERANCE = 2**-3  # one FP8 step at a key's largest element: devices may round differently


class Checker:
    """In each sampled request: a random prompt position, the last position, and the first after a prefix hit."""

    def __init__(
        self, indexer: Indexer, cache: Cache, activations: Activations, requests: Sequence[Request], seed: int
    ) -> None:
        self.rows = 0
        self.scored_rows = 0
        self._indexer = indexer
        self._cache = cache
        self._activations = activations

        rng, first_scored = random.Random(seed), first_scored_position(indexer.config)
        order = rng.sample(range(len(requests)), len(requests))
        order.sort(key=lambda index: requests[index].fed_tokens <= first_scored)  # rows that need scoring first
        self._positions: dict[int, set[int]] = {}
        for index in order[: max(LEAST_SAMPLED_REQUESTS, len(requests) // REQUESTS_PER_SAMPLE)]:
            prompt = requests[index].prompt_tokens
            within_prompt = rng.randrange(first_scored if prompt > first_scored else 0, prompt)
            self._positions[index] = {within_prompt, requests[index].fed_tokens - 1}

    def check(self, number: int, step: Step, inputs: Inputs, indices: torch.Tensor, slots: torch.Tensor) -> None:
        """Raises `Mismatch` if a sampled row of the step is wrong. Call it before the next step stores anything."""
        samples = list(self._samples(step))
        if not samples:
            return
        indices, slots = indices.cpu(), slots.cpu()
        tokens = sum(step.query_lens)
        require((indices[tokens:] == -1).all(), f"step {number}: a padding row holds something other than -1")
        for line, row, position in samples:
            chunk, pages = step.chunks[line], torch.from_numpy(step.block_table[line])
            try:
                keys = self._expected_keys(chunk, position)
                self._check_stored(pages, keys)
                keys = keys.first(verify.visible_keys(self._indexer.config, position + 1))
                verify.check_random_row(self._indexer, inputs.q[row], inputs.weights[row], keys, indices[row])
                self._check_slots(pages, indices[row], slots[row])
            except Mismatch as error:
                raise Mismatch(f"step {number}, request {chunk.request}, position {position}: {error}") from None
            self.rows += 1
            self.scored_rows += len(keys.values) > self._indexer.config.topk

    def _samples(self, step: Step) -> Iterator[tuple[int, int, int]]:
        """Each sampled token's line in the block table, row in the step and position in its request."""
        first_row = 0
        for line, chunk in enumerate(step.chunks):
            if chunk.request in self._positions:
                after_hit = {chunk.start} if chunk.prefix_hit else set()
                for position in sorted(self._positions[chunk.request] | after_hit):
                    if chunk.start <= position < chunk.stop:
                        yield line, first_row + position - chunk.start, position
            first_row += chunk.tokens

    def _expected_keys(self, chunk: Chunk, position: int) -> Keys:
        ratio = self._indexer.config.compress_ratio
        group_ends = slice(ratio - 1, position + 1, ratio)
        return verify.quantized_keys(self._indexer, self._activations.context(chunk, group_ends))

    def _check_stored(self, pages: torch.Tensor, keys: Keys) -> None:
        """One wrong key among thousands seldom changes a selection, so the cache is compared as well."""
        if not len(keys.values):
            return
        stored = verify.stored_keys(self._cache, pages, len(keys.values))
        expected, found = (each.values.float().mul_(each.scales[:, None]) for each in (keys, stored))
        right = found.sub_(expected).abs_().amax(1) <= STORED_TOLERANCE * expected.abs_().amax(1)
        require(
            right.all(),
            f"the cache holds {int((~right).sum())} wrong keys of {len(right)}, from key {int(right.int().argmin())}",
        )

    def _check_slots(self, pages: torch.Tensor, selected: torch.Tensor, slots: torch.Tensor) -> None:
        page_keys = self._indexer.config.page_keys
        positions = selected.long().clamp(min=0)
        expected = torch.where(selected >= 0, pages[positions // page_keys] * page_keys + positions % page_keys, -1)
        require((slots == expected).all(), "to_slots disagrees with the block table")
