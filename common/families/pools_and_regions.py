"""Turns selected pools and regions into what a model's attention reads, in static shapes.

`seen` is each row's position plus one, and 0 for padding.
"""

import torch

from dsa_indexer.planning.rows import count_reached, floor_div, iota, take


def expand_pools(pools: torch.Tensor, seen: torch.Tensor, pool_size: int, width: int) -> torch.Tensor:
    """Each row's tokens: those of its pools, then of its unfinished pool, then -1."""
    column = iota(width, pools)
    nth_pool = floor_div(column, pool_size)
    in_pools = pools.index_select(1, nth_pool.clamp(max=pools.shape[1] - 1)) * pool_size + column % pool_size
    past_pools = column[None, :] - _counts(pools)[:, None] * pool_size
    if width == pools.shape[1] * pool_size:
        return torch.where(past_pools < 0, in_pools, -1)
    in_tail = past_pools + (floor_div(seen, pool_size) * pool_size)[:, None]
    return torch.where(past_pools < 0, in_pools, torch.where(in_tail < seen[:, None], in_tail, -1))


def current_regions(seen: torch.Tensor, region_size: int) -> torch.Tensor:
    """Each row's own region, and -1 for padding."""
    return floor_div(seen + (region_size - 1), region_size) - 1


def left_padded(history: torch.Tensor, current: torch.Tensor) -> torch.Tensor:
    """-1, then each row's regions, then its current one in the last column."""
    rows, width = history.shape
    source = iota(width, history)[None, :] + (_counts(history) - width)[:, None]
    shifted = take(history, source.clamp(min=0) + iota(rows, history)[:, None] * width)
    return torch.cat((torch.where(source >= 0, shifted, -1), current[:, None]), 1)


def right_padded(history: torch.Tensor, current: torch.Tensor) -> torch.Tensor:
    """Each row's regions, then its current one, then -1."""
    is_current = iota(history.shape[1] + 1, history)[None, :] == _counts(history)[:, None]
    return torch.where(is_current, current[:, None], torch.nn.functional.pad(history, (0, 1), value=-1))


def all_regions(current: torch.Tensor, width: int) -> torch.Tensor:
    column = iota(width, current)[None, :]
    return torch.where(column <= current[:, None], column, -1)


def compact(regions: torch.Tensor, pages: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Where each row starts, and the pages of its right-padded regions with the rows back to back, then -1."""
    rows, width = pages.shape
    counts = _counts(regions)
    ends = counts.cumsum(0, dtype=torch.int32)
    entry = iota(rows * width, pages)
    row = count_reached(ends, rows * width)
    last = row.clamp(max=rows - 1)
    listed = take(pages, last * width + (entry - take(ends - counts, last)).clamp(max=width - 1))
    return torch.nn.functional.pad(ends, (1, 0)), torch.where(row < rows, listed, -1)


def _counts(indices: torch.Tensor) -> torch.Tensor:
    return (indices >= 0).int().sum(1, dtype=torch.int32)
