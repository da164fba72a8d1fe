"""The exact top-k of several ranks' candidates, in static shapes.

A candidate is its score and its negated position, both FP32, which holds positions below 2^24 exactly. `topk` gives
columns only for positions, which are distinct, so its order among ties does not matter.
"""

import torch

from dsa_indexer.intmath import pow2_ceil

NO_KEY = -float(1 << 24)


def candidates(scores: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """[2, rows, k], from a rank's selection: positions ascending, then -1."""
    return torch.stack((scores, positions.float().neg().masked_fill(positions < 0, NO_KEY)))


def best_of(gathered: torch.Tensor, short: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From two or more ranks' `candidates`, joined along the first axis: int32 positions [rows, k] and their scores.

    A key whose score is NaN is left out, except in the `short` rows, which list every key.
    """
    k = gathered.shape[2]
    depth = pow2_ceil(k)  # Gaudi's topk is reported not to compile for some other depths
    scores, keys = gathered.unflatten(0, (-1, 2)).permute(1, 2, 0, 3).flatten(2).unbind()
    ranks = scores.masked_fill(short[:, None], 0)
    absent = (keys == NO_KEY) | ranks.isnan()
    ranks, keys = ranks.masked_fill_(absent, -torch.inf), keys.masked_fill(absent, NO_KEY)
    del absent
    cutoff = ranks.topk(depth, 1).values[:, k - 1 : k]
    above, tied = ranks > cutoff, ranks == cutoff
    del ranks
    last_tie = (above.int().sum(1, keepdim=True, dtype=torch.int32) - (k - 1)).neg()
    limit = torch.where(tied, keys, NO_KEY).topk(depth, 1).values.gather(1, last_tie.long())
    best, columns = (each[:, :k] for each in torch.where(above | (tied & (keys >= limit)), keys, NO_KEY).topk(depth, 1))
    unused = best == NO_KEY
    return best.neg().int().masked_fill_(unused, -1), scores.gather(1, columns).masked_fill_(unused, -torch.inf)


def merge_bytes(k: int, ranks: int) -> int:
    """What both functions take for a row, with what is gathered."""
    return 36 * ranks * k + 56 * pow2_ceil(k)
