"""Exact top-k in static shapes. NaN marks an empty place throughout.

`topk` only ever supplies the k-th value. Which of its equals stay, and in what order, follows from running counts,
so neither `topk`'s tie order nor a sort is involved.
"""

import torch

from dsa_indexer.intmath import pow2_ceil
from dsa_indexer.planning.rows import iota, running_count, take

DIRECT_FACTOR = 8  # a row of up to this many times k goes to topk whole


def merge(
    best_scores: torch.Tensor, best_positions: torch.Tensor, scores: torch.Tensor, first_key: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The best k of those kept so far, [rows, k], and of later keys' `scores`; in order of position."""
    k = best_scores.shape[1]
    scores, columns = _candidates(scores, k)
    return _keep_best(torch.cat((best_scores, scores), 1), torch.cat((best_positions, columns + first_key), 1), k)


def _candidates(scores: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Fewer scores, in order, that include the best k; and their columns.

    The best k keys lie in the k groups of adjacent keys whose best members rank highest.
    """
    rows, width = scores.shape
    direct = DIRECT_FACTOR * pow2_ceil(k)
    if width <= direct:
        return scores, iota(width, scores).expand(rows, width)
    size = 4 if width <= 4 * direct else 8
    groups = _widened(scores, width + -width % size).view(rows, -1, size)
    count = groups.shape[1]
    maxima, chosen = _keep_best(*_candidates(_group_maxima(groups), k), k)
    chosen = chosen.clamp(max=count - 1)
    members = groups.view(-1, size).index_select(0, (chosen + iota(rows, scores)[:, None] * count).view(-1))
    members = members.view(rows, k, size).masked_fill_(maxima.isnan()[..., None], torch.nan)
    return members.view(rows, -1), (chosen[..., None] * size + iota(size, scores)).view(rows, -1)


def _group_maxima(groups: torch.Tensor) -> torch.Tensor:
    empty = groups.isnan()
    return groups.masked_fill(empty, -torch.inf).amax(2).masked_fill_(empty.all(2), torch.nan)


def _keep_best(scores: torch.Tensor, labels: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The best k scores of each row in their original order, the leftmost among equals; and their labels."""
    rows, width = scores.shape
    columns = torch.searchsorted(
        _kept_so_far(scores, k), iota(k, scores).expand(rows, k).contiguous(), right=True, out_int32=True
    )
    index = columns.clamp(max=width - 1) + iota(rows, scores)[:, None] * width
    return take(scores, index).masked_fill_(columns >= width, torch.nan), take(labels, index)


def _kept_so_far(scores: torch.Tensor, k: int) -> torch.Tensor:
    cutoff = _kth_best(scores, k)
    above = running_count(scores > cutoff)
    tied = running_count(scores == cutoff)
    return above.add_(torch.minimum(tied, (above[:, -1:] - k).neg()))  # Gaudi documents no int32 `k - tensor`


def _kth_best(scores: torch.Tensor, k: int) -> torch.Tensor:
    depth = pow2_ceil(k)  # Gaudi's topk is reported not to compile for some other depths
    scores = _widened(scores, depth)
    return scores.masked_fill(scores.isnan(), -torch.inf).topk(depth, 1).values[:, k - 1 : k]


def _widened(scores: torch.Tensor, width: int) -> torch.Tensor:
    missing = width - scores.shape[1]
    return torch.nn.functional.pad(scores, (0, missing), value=torch.nan) if missing > 0 else scores
