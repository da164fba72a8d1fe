"""Which of a step's tokens each rank holds under prefill context parallelism, as in vLLM."""

from typing import Any, NamedTuple

import numpy as np

from dsa_indexer.config import IndexerConfig, decode_tokens
from dsa_indexer.intmath import ceil_div
from dsa_indexer.planning.plan import HostStep
from dsa_indexer.sharding.substeps import Piece


class Layout(NamedTuple):
    pieces: list[list[Piece]]  # for each rank, in the order of its rows
    tokens: list[np.ndarray]  # for each rank, which of the step's tokens each row is
    replicated: np.ndarray  # for each request, whether every rank holds all of it


def checked_flags(prefilling: Any, step: HostStep) -> np.ndarray:
    flags, requests = np.asarray(prefilling), len(step.seq_lens)
    if flags.shape != (requests,) or (requests and flags.dtype != bool):
        raise ValueError(f"prefilling must hold a bool for each of the {requests} requests, got {prefilling!r}")
    return flags.astype(bool)


def lay_out(
    config: IndexerConfig, step: HostStep, prefilling: np.ndarray | None, ranks: int, sharded_keys: bool
) -> Layout:
    """A prefill is cut into two pieces a rank, and rank r takes the r-th from each end, which evens out the work.

    Decodes go first, dealt out in turn. With sharded keys every rank holds them, and prefills too short to go round.
    """
    decoding = step.query_lens <= decode_tokens(config)
    prefilling = ~decoding if prefilling is None else prefilling
    replicated = np.zeros(len(decoding), dtype=bool)
    pieces: list[list[Piece]] = [[] for _ in range(ranks)]
    tokens: list[list[int]] = [[] for _ in range(ranks)]
    order = [request for request in np.argsort(prefilling, kind="stable").tolist() if step.query_lens[request]]
    for turn, request in enumerate(order):
        first_token, count, seq_len = (int(values[request]) for values in step)
        size = ceil_div(count, 2 * ranks)
        if sharded_keys and (not prefilling[request] or (2 * ranks - 1) * size >= count):
            replicated[request] = True
            spans = [(rank, 0, count) for rank in range(ranks)]
        elif prefilling[request]:
            spans = [(min(n, 2 * ranks - 1 - n), n * size, min((n + 1) * size, count)) for n in range(2 * ranks)]
        else:
            spans = [(turn % ranks, 0, count)]
        for rank, start, stop in spans:
            if start < stop:
                if seq_len:  # else its tokens are padding
                    seen = seq_len - count + stop
                    pieces[rank].append(Piece(request, len(tokens[rank]), stop - start, seen, bool(decoding[request])))
                tokens[rank] += range(first_token + start, first_token + stop)
    return Layout(pieces, [np.array(own, dtype=np.int32) for own in tokens], replicated)
