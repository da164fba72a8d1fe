"""Seeded activations. A key follows from the request and the position alone, never from the scheduler or the cache."""

import functools
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from dsa_indexer import Indexer
from dsa_indexer.scripts.replay.scheduler import Chunk, Step
from dsa_indexer.scripts.support.traces import Request

KEY_POOL_ROWS = 1 << 12  # a key is the sum of a row from each of two pools, so there are 2**24 different ones
QUERY_OFFSETS = 512


class Inputs(NamedTuple):
    k: torch.Tensor
    q: torch.Tensor
    weights: torch.Tensor


class Activations:
    def __init__(self, indexer: Indexer, requests: Sequence[Request], seed: int) -> None:
        config = indexer.config
        generator = torch.Generator().manual_seed(seed)
        self._device = indexer.device
        self._requests = requests
        self._rng = random.Random(seed)
        self._key_pools = torch.randn((2, KEY_POOL_ROWS, config.head_dim), generator=generator).bfloat16()

        most_tokens = min(config.max_num_batched_tokens, sum(request.length for request in requests))
        rows = indexer.runtime.traits.padding.tokens(most_tokens) + QUERY_OFFSETS
        # Gaudi would compile each new slice of a pool, so there the pools stay on the host.
        home = self._device if self._device.type == "cuda" else torch.device("cpu")
        self._q = torch.randn((rows, config.num_heads, config.head_dim), generator=generator).bfloat16().to(home)
        self._weights = torch.randn((rows, config.num_heads), generator=generator).to(home)
        self._token_codes = functools.lru_cache(2 * config.max_num_seqs)(self._make_token_codes)

    def for_step(self, step: Step, rows: int) -> Inputs:
        """The step's tokens and then padding, `rows` in all, on the device. Padding is as random as the rest."""
        codes = [self._chunk_codes(chunk, chunk.start) for chunk in step.chunks]
        padding = np.arange(rows - sum(map(len, codes)))
        k = self._keys(np.concatenate((*codes, padding)))
        first = self._rng.randrange(QUERY_OFFSETS)
        q, weights = self._q[first : first + rows], self._weights[first : first + rows]
        return Inputs(*(tensor.to(self._device, copy=not tensor.is_cuda) for tensor in (k, q, weights)))

    def context(self, chunk: Chunk, positions: slice) -> torch.Tensor:
        """On the host, the rows of `k` at these positions of the chunk's request, as they stand in its step."""
        return self._keys(self._chunk_codes(chunk, 0)[positions])

    def _chunk_codes(self, chunk: Chunk, start: int) -> np.ndarray:
        codes = self._token_codes(chunk.request)[start : chunk.stop]
        if chunk.kept < chunk.stop:  # a rejected draft differs from the token that later overwrites it
            codes = codes.copy()
            codes[chunk.kept - start :] += chunk.kept
        return codes

    def _make_token_codes(self, index: int) -> np.ndarray:
        """A number for each token, from its position and its hash id or, past the hashed prompt, its request."""
        request = self._requests[index]
        owners = np.full(request.fed_tokens, 2 * index + 1, dtype=np.uint64)
        hash_ids = np.array([2 * hash_id % 2**64 for hash_id in request.hash_ids], dtype=np.uint64)
        hashed = hash_ids.repeat(request.hash_block_size)[: request.prompt_tokens]
        owners[: len(hashed)] = hashed
        mixed = _scramble(_scramble(owners) + np.arange(len(owners), dtype=np.uint64))
        return (mixed % np.uint64(KEY_POOL_ROWS**2)).astype(np.int64)

    def _keys(self, codes: np.ndarray) -> torch.Tensor:
        low = torch.from_numpy(codes % KEY_POOL_ROWS)
        high = torch.from_numpy(codes // KEY_POOL_ROWS % KEY_POOL_ROWS)
        return self._key_pools[0].index_select(0, low).add_(self._key_pools[1].index_select(0, high))


def _scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
