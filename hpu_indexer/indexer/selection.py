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


class Forced(NamedTuple):
    """How many of a row's first and last keys outrank every score. Together they are at most k."""

    first: int = 0
    recent: int = 0


UNFORCED = Forced()

Flags = tuple[torch.Tensor, ...]
"""Masks of the keys that compete and, if any are forced, of those."""

Between = tuple[torch.Tensor, torch.Tensor] | None
"""If any keys are forced, the start and the end of each row's others."""


def best_positions(scores: torch.Tensor, visible: torch.Tensor, k: int, forced: Forced = UNFORCED) -> torch.Tensor:
    """int32 [rows, k]: the positions of the best k, ascending, then -1. `visible` is [rows, 1]."""
    short, between = visible <= k, _between(forced, visible)
    keys = _narrowed(scores, visible, k, short, between)
    return _compacted(keys.positions, _places(*_ranks(keys, visible, short, between), k), k, -1)


def merged(
    best: Keys, scores: torch.Tensor, first_key: torch.Tensor, visible: torch.Tensor, forced: Forced = UNFORCED
) -> Keys:
    """The best k of those kept so far, [rows, k], and of `scores` from `first_key` on; then unused places."""
    (rows, k), short, between = best.scores.shape, visible <= best.scores.shape[1], _between(forced, visible)
    in_span = None if between is None else (between[0] - first_key, between[1] - first_key)
    keys = _narrowed(scores, (visible - first_key).clamp(max=scores.shape[1]), k, short, in_span)
    positions = (keys.positions + first_key).expand(keys.scores.shape)
    keys = Keys(torch.cat((best.scores, keys.scores), 1), torch.cat((best.positions, positions), 1))
    del positions
    places = _places(*_ranks(keys, visible, short, between), k)
    chosen = _compacted(iota(places.numel(), visible).view(rows, -1), places, k, -1)
    unused, chosen = chosen < 0, chosen.clamp(min=0)
    best = Keys(take(keys.scores, chosen), take(keys.positions, chosen))
    return Keys(best.scores.masked_fill_(unused, -torch.inf), best.positions.masked_fill_(unused, EMPTY))


def members(values: torch.Tensor, chosen: torch.Tensor, size: int) -> torch.Tensor:
    """The columns of each row's `chosen` groups of `size`. A group beyond the last reads the last."""
    rows, count = values.shape[0], values.shape[1] // size
    first = torch.arange(0, rows * count, count, dtype=torch.int32, device=values.device)
    groups = chosen.clamp(max=count - 1).add_(first[:, None])
    return values.view(-1, size).index_select(0, groups.view(-1)).view(rows, -1)


def _between(forced: Forced, visible: torch.Tensor) -> Between:
    return (torch.full_like(visible, forced.first), visible - forced.recent) if forced.first + forced.recent else None


def _narrowed(scores: torch.Tensor, visible: torch.Tensor, k: int, short: torch.Tensor, between: Between) -> Keys:
    """Fewer keys that include the best k. They lie in the k groups of adjacent keys whose best members rank highest."""
    rows, width = scores.shape
    if not (size := _group_size(rows, width, k)):
        return Keys(scores, iota(width, scores))
    if width % size:
        scores = torch.nn.functional.pad(scores, (0, -width % size))
        visible = visible.clamp(max=width)
    ranks, flags = _ranks(Keys(scores, iota(scores.shape[1], scores)), visible, short, between)
    chosen = _best_groups(ranks, flags, size, k)
    del ranks, flags
    positions = _member_columns(chosen, size)
    if width % size:
        positions.masked_fill_(positions >= width, EMPTY)
    return Keys(members(scores, chosen, size), positions)


def _group_size(rows: int, width: int, k: int) -> int:
    """0 if the rows go to topk whole. Otherwise it gets `width / size` maxima, and then `k * size` members."""
    ratio = width / pow2_ceil(k)
    if rows >= TALL:
        return 0 if ratio <= 5 else 2 if ratio <= 8 else 4
    return 0 if ratio <= DIRECT_FACTOR else 4 if ratio <= 4 * DIRECT_FACTOR else 8


def _best_groups(ranks: torch.Tensor, flags: Flags, size: int, k: int) -> torch.Tensor:
    """int32 [rows, k]: which groups of `size` columns rank highest, ascending, then EMPTY."""
    rows = ranks.shape[0]
    ranks, flags = ranks.view(rows, -1, size).amax(2), tuple(mask.view(rows, -1, size).any(2) for mask in flags)
    count = ranks.shape[1]
    if not (size := _group_size(rows, count, k)):
        return _compacted(iota(count, ranks), _places(ranks, flags, k), k, EMPTY)
    ranks, flags = _widened(ranks, flags, count + -count % size)
    chosen = _best_groups(ranks, flags, size, k)
    columns = _member_columns(chosen, size)
    ranks, flags = (
        members(ranks, chosen, size),
        tuple(members(mask, chosen, size) & (columns < count) for mask in flags),
    )
    return _compacted(columns, _places(ranks.masked_fill_(~flags[0], -torch.inf), flags, k), k, EMPTY)


def _member_columns(chosen: torch.Tensor, size: int) -> torch.Tensor:
    return torch.add(iota(size, chosen), chosen[..., None], alpha=size).flatten(1)


def _ranks(keys: Keys, visible: torch.Tensor, short: torch.Tensor, between: Between) -> tuple[torch.Tensor, Flags]:
    """Scores with -inf for whatever is hidden or NaN, and +inf for forced keys. A `short` row's NaNs compete too."""
    seen = keys.positions < visible
    ranked = seen & (keys.scores == keys.scores)
    forced = None
    if between is not None:
        forced = (keys.positions < between[0]).bitwise_or_(keys.positions >= between[1]).bitwise_and_(seen)
    competing = seen.bitwise_and_(short).bitwise_or_(ranked)
    ranks = keys.scores.masked_fill(ranked.bitwise_not_(), -torch.inf)
    if forced is None:
        return ranks, (competing,)
    return ranks.masked_fill_(forced, torch.inf), (competing.bitwise_or_(forced), forced)


def _places(ranks: torch.Tensor, flags: Flags, k: int) -> torch.Tensor:
    """Numbers each row's best k from 1, from left to right, and the rest 0. Among equals the leftmost stay."""
    depth = pow2_ceil(k)  # Gaudi's topk is reported not to compile for some other depths
    missing = depth - ranks.shape[1]
    wide = torch.nn.functional.pad(ranks, (0, missing), value=-torch.inf) if missing > 0 else ranks
    cutoff = wide.topk(depth, 1).values[:, k - 1 : k]
    above, tied = ranks > cutoff, (ranks == cutoff).bitwise_and_(flags[0])
    for forced in flags[1:]:  # they must not tie with scores of +inf
        above, tied = above.bitwise_or_(forced), tied.bitwise_and_(~forced)
    kept = tied.bitwise_and_(running_count(tied).add_(above.sum(1, True, dtype=torch.int32)) <= k).bitwise_or_(above)
    return running_count(kept).masked_fill_(kept.bitwise_not_(), 0).long()


def _compacted(labels: torch.Tensor, places: torch.Tensor, k: int, unused: int) -> torch.Tensor:
    """Column 0 takes whatever is left out, and is dropped."""
    kept = labels.new_full((places.shape[0], k + 1), unused)
    return kept.scatter_(1, places, labels if labels.shape == places.shape else labels.expand(places.shape))[:, 1:]


def _widened(ranks: torch.Tensor, flags: Flags, width: int) -> tuple[torch.Tensor, Flags]:
    missing, pad = (0, width - ranks.shape[1]), torch.nn.functional.pad
    if not missing[1]:
        return ranks, flags
    return pad(ranks, missing, value=-torch.inf), tuple(pad(mask, missing) for mask in flags)
