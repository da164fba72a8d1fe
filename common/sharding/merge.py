"""The exact top-k of several ranks' candidates, in static shapes.

A candidate is its score and its negated position, both FP32, which holds positions below 2^24 exactly. `topk` only
supplies values, so its order among ties does not matter.
"""

import torch

from dsa_indexer.intmath import pow2_ceil
from dsa_indexer.planning.rows import iota
from dsa_indexer.sharding.key_shard import KeyShard

NO_KEY = -float(1 << 24)


def candidates(scores: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """[2, rows, k], from a rank's selection: positions ascending, then -1."""
    return torch.stack((scores, positions.float().neg().masked_fill(positions < 0, NO_KEY)))


def best_positions(gathered: torch.Tensor, short: torch.Tensor) -> torch.Tensor:
    """int32 [rows, k], ascending and then -1, from two or more ranks' `candidates` joined along the first axis.

    A key whose score is NaN is left out, except in the `short` rows, which list every key.
    """
    k = gathered.shape[2]
    depth = pow2_ceil(k)  # Gaudi's topk is reported not to compile for some other depths
    scores, keys = _by_row(gathered).flatten(2).unbind()
    scores = scores.masked_fill(short[:, None], 0)
    absent = (keys == NO_KEY) | scores.isnan()
    scores, keys = scores.masked_fill(absent, -torch.inf), keys.masked_fill(absent, NO_KEY)
    del absent
    cutoff = scores.topk(depth, 1).values[:, k - 1 : k]
    above, tied = scores > cutoff, scores == cutoff
    last_tie = (above.int().sum(1, keepdim=True, dtype=torch.int32) - (k - 1)).neg()
    limit = torch.where(tied, keys, NO_KEY).topk(depth, 1).values.gather(1, last_tie.long())
    best = torch.where(above | (tied & (keys >= limit)), keys, NO_KEY).topk(depth, 1).values[:, :k]
    return torch.where(best > NO_KEY, best.neg().int(), -1)


def scores_of(best: torch.Tensor, gathered: torch.Tensor, shard: KeyShard) -> torch.Tensor:
    """FP32 [rows, k]: the score that each of `best` came with, and -inf beside a -1."""
    scores, keys = _by_row(gathered).flatten(2).unbind()
    k, position = best.shape[1], best.clamp(min=0)
    # Each rank's positions ascend, so with its number in front of them a whole row does.
    rank = iota(shard.ranks * k, best) // k
    step = -int(NO_KEY) // shard.ranks + shard.interleave + 1  # beyond any position within a shard
    listed = shard.to_local(keys.neg().int()).masked_fill(keys == NO_KEY, step - 1) + rank * step
    wanted = shard.to_local(position) + shard.owner(position) * step
    column = torch.searchsorted(listed, wanted).clamp(max=listed.shape[1] - 1)
    return scores.gather(1, column).masked_fill(best < 0, -torch.inf)


def _by_row(gathered: torch.Tensor) -> torch.Tensor:
    """[2, rows, ranks, k]."""
    return gathered.unflatten(0, (-1, 2)).permute(1, 2, 0, 3)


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
