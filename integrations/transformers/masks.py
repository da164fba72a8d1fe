"""Reduces each way in which transformers says what a token sees to one: a run of adjacent keys.

Keys are numbered by *rank*, their order within a batch entry once padding is left out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from dsa_indexer.budget import Budget
from dsa_indexer.config import IndexerConfig

HIDDEN_BELOW = -1000.0  # an additive mask hides a key with its dtype's least value, -inf, or a number such as -1e4
BYTES_PER_MASK_ENTRY = 16  # counting a row's flags first widens each of them


class Shape(NamedTuple):
    batch: int
    tokens: int
    keys: int


class Visibility(NamedTuple):
    """What each token sees, and how the host numbers it."""

    first: np.ndarray
    """[batch, tokens]: the rank of the first key. It is above 0 where sequences are packed."""
    seen: np.ndarray
    """[batch, tokens]: the number of tokens from there, before compression."""
    stored_at: torch.Tensor | None = None
    """[batch, keys]: where each rank stands in the host's keys. None if they are in order of rank."""
    reported_as: torch.Tensor | None = None
    """int32 [batch, keys]: the index that the host expects for each rank. None if that is the rank."""
    filler: torch.Tensor | None = None
    """int32 [batch, tokens, 1]: what fills a short row. None for -1."""
    real: np.ndarray | None = None
    """bool [batch, keys so far], given with `stored_at`: which of the host's keys are no padding."""


Reader = Callable[[IndexerConfig, Any, Shape], Visibility]


def from_positions(config: IndexerConfig, position_ids: torch.Tensor, shape: Shape) -> Visibility:
    seen = np.broadcast_to(position_ids.cpu().numpy() + 1, shape[:2])
    seen = seen.clip(0, (shape.keys + 1) * config.compress_ratio - 1)  # positions may run ahead of the cache
    return Visibility(np.zeros_like(seen), seen)


def from_group_counts(config: IndexerConfig, counts: torch.Tensor, shape: Shape) -> Visibility:
    edges = np.broadcast_to(counts[..., -shape.tokens - 1 :].cpu().numpy(), (shape.batch, shape.tokens + 1))
    seen = np.where(np.diff(edges) > 0, edges[:, 1:], 0)
    return Visibility(np.zeros_like(seen), seen)


def from_token_counts(config: IndexerConfig, counts: torch.Tensor, shape: Shape) -> Visibility:
    """`counts` is the running count of real tokens. It stalls at padding and jumps where a packed sequence starts.

    Negative entries in front stand for room that a static cache has yet to use.
    """
    running = np.broadcast_to(counts.cpu().numpy(), (shape.batch, counts.shape[-1]))
    edges = running[:, -shape.tokens - 1 :]
    steps, stop = np.diff(edges), edges[:, 1:]
    first = np.maximum.accumulate(np.where(steps > 1, stop - 1, 0), axis=1)
    visibility = Visibility(first, np.where(steps > 0, stop - first, 0))
    if (np.diff(running) == 1).all():
        return visibility
    ranks = np.arange(shape.keys)
    columns = np.stack([row.searchsorted(ranks, "right") for row in running]) + (running[0, 0] - 1)
    return visibility._replace(reported_as=torch.from_numpy(columns).to(counts.device, torch.int32))


def from_dense(config: IndexerConfig, mask: torch.Tensor, shape: Shape) -> Visibility:
    """`mask` is [batch, tokens, keys], boolean or additive. Its host scatters the indices, so it takes no -1."""
    mask = mask.expand(shape)
    room = Budget.on(mask.device, config.max_scratch_mb).bytes
    rows = max(room // (BYTES_PER_MASK_ENTRY * shape.batch * shape.keys), 1)
    used = torch.zeros((shape.batch, shape.keys), dtype=torch.bool, device=mask.device)
    summary = torch.cat([_summarise(piece, used) for piece in mask.split(rows, 1)], 2)
    seen, first, last, _, biased = summary.cpu().numpy()
    _refuse(biased > 0, "attention_mask must hold 0 or hide a key, got another bias")

    real = used.cpu().numpy()
    ranks = real.cumsum(1) - 1
    first, last = (np.take_along_axis(ranks, columns, 1) for columns in (first, last))
    _refuse(
        (seen > 0) & (last - first + 1 != seen),
        "attention_mask must let each token see adjacent keys, padding apart; got a gap",
    )
    first = np.where(seen > 0, first, 0)
    # Keys are laid out once for each first key, which a sliding window would make quadratic.
    starts_here = np.zeros(real.shape, dtype=bool)
    starts_here[np.nonzero(seen)[0], first[seen > 0]] = True
    starts_so_far = starts_here.cumsum(1)
    _refuse(
        (seen > 0) & (np.take_along_axis(starts_so_far, first, 1) != np.take_along_axis(starts_so_far, last, 1)),
        "attention_mask must give tokens that share a key the same first key, got a moving window",
    )
    return skip_padding(Visibility(first, seen, filler=summary[3, ..., None].int()), real, used)


def skip_padding(visibility: Visibility, real: np.ndarray, on_device: torch.Tensor) -> Visibility:
    """For a host that keeps padding among its keys. `on_device` is `real`, with a column for every key."""
    if (real[:, :-1] >= real[:, 1:]).all():  # no padding comes before a key
        return visibility
    columns = torch.argsort((~on_device).view(torch.uint8), dim=1, stable=True)
    return visibility._replace(stored_at=columns, reported_as=columns.int(), real=real)


def _summarise(mask: torch.Tensor, used: torch.Tensor) -> torch.Tensor:
    """For each row: how many keys it sees, the first, the last, one that it does not see, and whether it has a bias."""
    allowed = mask if mask.dtype == torch.bool else mask == 0
    used |= allowed.any(1)
    flags, seen = allowed.view(torch.uint8), allowed.sum(2)
    biased = torch.zeros_like(seen) if mask is allowed else mask.shape[2] - seen - (mask < HIDDEN_BELOW).sum(2)
    return torch.stack((seen, flags.argmax(2), mask.shape[2] - 1 - flags.flip(2).argmax(2), flags.argmin(2), biased))


def _refuse(faults: np.ndarray, message: str) -> None:
    if faults.any():
        entry, token = np.argwhere(faults)[0]
        raise ValueError(f"{message} for token {token} of batch entry {entry}; disable(model) takes any mask")
