"""Exact top-k in static shapes, in operators that stay within Gaudi's compiled graphs.

`topk` only ever supplies the k-th value. Which of its equals stay, and where each goes, follows from running counts,
so neither `topk`'s tie order nor a sort is involved. A mask tells which keys compete, since every float is a score.
"""

from typing import NamedTuple

import torch

from dsa_indexer.intmath import pow2_ceil
from dsa_indexer.planning.rows import iota, running_count, take

DIRECT_FACTOR = 8  # no row longer than this many times k goes to topk whole
TALL = 64  # from this many rows, topk's elements cost more than a further level's operators
EMPTY = 1 << 26  # the position of an unused place: beyond every row's end, and within int32 times a group's size


class Keys(NamedTuple):
    """Some of each row's keys, in order of position."""

    scores: torch.Tensor  # FP32 [rows, keys]
    positions: torch.Tensor  # int32, the same or one row for all


def best_positions(scores: torch.Tensor, visible: torch.Tensor, k: int) -> torch.Tensor:
    """int32 [rows, k]: the positions of the best k, ascending, then -1. `visible` is [rows, 1]."""
    short = visible <= k
    keys = _narrowed(scores, visible, k, short)
    return _compacted(keys.positions, _places(*_ranks(keys, visible, short), k), k, -1)


def merged(best: Keys, scores: torch.Tensor, first_key: torch.Tensor, visible: torch.Tensor) -> Keys:
    """The best k of those kept so far, [rows, k], and of `scores` from `first_key` on; then unused places."""
    (rows, k), short = best.scores.shape, visible <= best.scores.shape[1]
    keys = _narrowed(scores, (visible - first_key).clamp(max=scores.shape[1]), k, short)
    positions = (keys.positions + first_key).expand(keys.scores.shape)
    keys = Keys(torch.cat((best.scores, keys.scores), 1), torch.cat((best.positions, positions), 1))
    del positions
    places = _places(*_ranks(keys, visible, short), k)
    chosen = _compacted(iota(places.numel(), visible).view(rows, -1), places, k, -1)
    unused, chosen = chosen < 0, chosen.clamp(min=0)
    best = Keys(take(keys.scores, chosen), take(keys.positions, chosen))
    return Keys(best.scores.masked_fill_(unused, -torch.inf), best.positions.masked_fill_(unused, EMPTY))


def _narrowed(scores: torch.Tensor, visible: torch.Tensor, k: int, short: torch.Tensor) -> Keys:
    """Fewer keys that include the best k. They lie in the k groups of adjacent keys whose best members rank highest."""
    rows, width = scores.shape
    if not (size := _group_size(rows, width, k)):
        return Keys(scores, iota(width, scores))
    if width % size:
        scores = torch.nn.functional.pad(scores, (0, -width % size))
        visible = visible.clamp(max=width)
    ranks, competing = _ranks(Keys(scores, iota(scores.shape[1], scores)), visible, short)
    chosen = _best_groups(ranks, competing, size, k)
    del ranks, competing
    positions = _member_columns(chosen, size)
    if width % size:
        positions.masked_fill_(positions >= width, EMPTY)
    return Keys(_members(scores, chosen, size), positions)


def _group_size(rows: int, width: int, k: int) -> int:
    """0 if the rows go to topk whole. Otherwise it gets `width / size` maxima, and then `k * size` members."""
    ratio = width / pow2_ceil(k)
    if rows >= TALL:
        return 0 if ratio <= 5 else 2 if ratio <= 8 else 4
    return 0 if ratio <= DIRECT_FACTOR else 4 if ratio <= 4 * DIRECT_FACTOR else 8


def _best_groups(ranks: torch.Tensor, competing: torch.Tensor, size: int, k: int) -> torch.Tensor:
    """int32 [rows, k]: which groups of `size` columns rank highest, ascending, then EMPTY."""
    rows = ranks.shape[0]
    ranks, competing = ranks.view(rows, -1, size).amax(2), competing.view(rows, -1, size).any(2)
    count = ranks.shape[1]
    if not (size := _group_size(rows, count, k)):
        return _compacted(iota(count, ranks), _places(ranks, competing, k), k, EMPTY)
    ranks, competing = _widened(ranks, competing, count + -count % size)
    chosen = _best_groups(ranks, competing, size, k)
    columns = _member_columns(chosen, size)
    ranks, competing = _members(ranks, chosen, size), _members(competing, chosen, size) & (columns < count)
    return _compacted(columns, _places(ranks.masked_fill_(~competing, -torch.inf), competing, k), k, EMPTY)


def _members(values: torch.Tensor, chosen: torch.Tensor, size: int) -> torch.Tensor:
    rows, count = values.shape[0], values.shape[1] // size
    first = torch.arange(0, rows * count, count, dtype=torch.int32, device=values.device)
    groups = chosen.clamp(max=count - 1).add_(first[:, None])
    return values.view(-1, size).index_select(0, groups.view(-1)).view(rows, -1)


def _member_columns(chosen: torch.Tensor, size: int) -> torch.Tensor:
    return torch.add(iota(size, chosen), chosen[..., None], alpha=size).flatten(1)


def _ranks(keys: Keys, visible: torch.Tensor, short: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Scores with -inf for whatever is hidden or NaN, and which keys compete. A `short` row keeps its NaNs too."""
    seen = keys.positions < visible
    ranked = seen & (keys.scores == keys.scores)
    competing = seen.bitwise_and_(short).bitwise_or_(ranked)
    return keys.scores.masked_fill(ranked.bitwise_not_(), -torch.inf), competing


def _places(ranks: torch.Tensor, competing: torch.Tensor, k: int) -> torch.Tensor:
    """Numbers each row's best k from 1, from left to right, and the rest 0. Among equals the leftmost stay."""
    depth = pow2_ceil(k)  # Gaudi's topk is reported not to compile for some other depths
    missing = depth - ranks.shape[1]
    wide = torch.nn.functional.pad(ranks, (0, missing), value=-torch.inf) if missing > 0 else ranks
    cutoff = wide.topk(depth, 1).values[:, k - 1 : k]
    above, tied = ranks > cutoff, (ranks == cutoff).bitwise_and_(competing)
    kept = tied.bitwise_and_(running_count(tied).add_(above.sum(1, True, dtype=torch.int32)) <= k).bitwise_or_(above)
    return running_count(kept).masked_fill_(kept.bitwise_not_(), 0).long()


def _compacted(labels: torch.Tensor, places: torch.Tensor, k: int, unused: int) -> torch.Tensor:
    """Column 0 takes whatever is left out, and is dropped."""
    kept = labels.new_full((places.shape[0], k + 1), unused)
    return kept.scatter_(1, places, labels if labels.shape == places.shape else labels.expand(places.shape))[:, 1:]


def _widened(ranks: torch.Tensor, competing: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    missing = (0, width - ranks.shape[1])
    if not missing[1]:
        return ranks, competing
    return torch.nn.functional.pad(ranks, missing, value=-torch.inf), torch.nn.functional.pad(competing, missing)
