"""The exact top-k of several ranks' candidates, in static shapes.

A candidate is its score and its negated position, both FP32, which holds positions below 2^24 exactly. `topk` only
supplies values, so its order among ties does not matter.
"""

import torch

from dsa_indexer.intmath import pow2_ceil
from dsa_indexer.planning.rows import iota

NO_KEY = -float(1 << 24)


def candidates(scores: torch.Tensor, positions: torch.Tensor, unscored: torch.Tensor) -> torch.Tensor:
    """[2, rows, k]. A position of -1 is no key, nor is NaN, except in `unscored` rows: those list every key."""
    scores = scores.masked_fill(unscored[:, None], 0)
    absent = (positions < 0) | scores.isnan()
    return torch.stack((scores.masked_fill(absent, -torch.inf), positions.float().neg().masked_fill(absent, NO_KEY)))


def best_positions(gathered: torch.Tensor) -> torch.Tensor:
    """int32 [rows, k], ascending and then -1, from two or more ranks' `candidates` joined along the first axis."""
    k = gathered.shape[2]
    depth = pow2_ceil(k)  # Gaudi's topk is reported not to compile for some other depths
    scores, keys = gathered.unflatten(0, (-1, 2)).permute(1, 2, 0, 3).flatten(2).unbind()
    cutoff = scores.topk(depth, 1).values[:, k - 1 : k]
    above, tied = scores > cutoff, scores == cutoff
    last_tie = (above.int().sum(1, keepdim=True, dtype=torch.int32) - (k - 1)).neg()
    limit = torch.where(tied, keys, NO_KEY).topk(depth, 1).values.gather(1, last_tie.long())
    best = torch.where(above | (tied & (keys >= limit)), keys, NO_KEY).topk(depth, 1).values[:, :k]
    return torch.where(best > NO_KEY, best.neg().int(), -1)


def as_ranked(scores: torch.Tensor, chosen: torch.Tensor, merged_scores: torch.Tensor) -> torch.Tensor:
    """A rank's scores [rows, keys] as the two stages rank them, where the second rounds differently from the first.

    Its candidates, `chosen`, take the scores that are merged. A key that lost to them all stays behind them all.
    """
    limits = torch.finfo(scores.dtype)
    ranked = merged_scores.masked_fill((chosen < 0) | merged_scores.isnan(), torch.inf)
    worst = ranked.amin(1, keepdim=True)
    last = torch.where(ranked == worst, chosen, -1).amax(1, keepdim=True)
    finite = worst.clamp(max=limits.max)
    just_below = finite - (finite.abs() * limits.eps).clamp(min=limits.tiny)
    losers = torch.minimum(scores, torch.where(iota(scores.shape[1], chosen)[None, :] > last, worst, just_below))
    columns = torch.where(chosen < 0, scores.shape[1], chosen).long()  # no key goes to a spare column
    return torch.nn.functional.pad(losers, (0, 1)).scatter(1, columns, merged_scores)[:, :-1]


def merge_bytes(k: int, ranks: int) -> int:
    """What both functions take for a row, with what is gathered."""
    return 28 * ranks * k + 56 * pow2_ceil(k)
