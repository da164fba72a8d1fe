"""The checks of `validate=True`. They read the device, so they cannot be captured or compiled."""

import numpy as np
import torch

from dsa_indexer import checks
from dsa_indexer.config import IndexerConfig
from dsa_indexer.families.candidate_blocks import candidate_blocks
from dsa_indexer.planning.host import check_queries_fit, highest_block
from dsa_indexer.planning.plan import HighestUsed, Plan


def check_lengths(
    query_start_loc: torch.Tensor, seq_lens: torch.Tensor, num_tokens: int, max_query_len: int, max_seq_len: int
) -> None:
    starts, lengths = _read(query_start_loc), _read(seq_lens)
    checks.within("query_start_loc", starts[:1], 0, 0)
    checks.within("query_start_loc", starts, 0, num_tokens)
    checks.within("diff(query_start_loc)", np.diff(starts), 0, max_query_len)
    checks.within("seq_lens", lengths, 0, max_seq_len)
    check_queries_fit(np.diff(starts), lengths)


def check_block_list(
    config: IndexerConfig, requests: int, block_list: torch.Tensor, block_groups: torch.Tensor, usage: torch.Tensor
) -> None:
    owners = _read(block_groups)
    checks.within("block_groups", owners, -1, requests - 1)
    owned = owners >= 0
    checks.within("block_list", np.where(owned, _read(block_list), 0), 0, checks.INT32_MAX)
    tokens = np.where(owned, _read(usage), 0)
    checks.within("block_usage", tokens, 0, config.block_size)
    totals = np.bincount(owners[owned], tokens[owned]).astype(np.int64)
    checks.within("the total block_usage of request", totals, 0, config.max_model_len)
    unfinished = np.bincount(owners[(tokens > 0) & (tokens < config.block_size)])
    checks.within("the number of unfinished blocks in block_usage of request", unfinished, 0, 1)


def check_slot_mapping(slot_mapping: torch.Tensor, tokens: int) -> None:
    checks.within("slot_mapping", _read(slot_mapping).ravel()[:tokens], -1, checks.INT32_MAX)


def read_highest(config: IndexerConfig, plan: Plan) -> HighestUsed:
    request_ids, visible = _read(plan.request_ids), _read(plan.visible)
    used_blocks = np.zeros(plan.block_table.shape[0], dtype=np.int64)
    np.maximum.at(used_blocks, request_ids.clip(min=0), -(-visible // config.page_keys))
    block = highest_block(plan.block_table.cpu().numpy(), used_blocks)
    return HighestUsed(block, int(_read(plan.slots).max(initial=-1)))


def check_indices(config: IndexerConfig, plan: Plan, indices: torch.Tensor) -> None:
    positions, visible = _read(indices.flatten(1)), _read(plan.visible)[: len(indices)]
    if plan.seen_tokens is not None:  # they may name another rank's key, or the current region
        seen = _read(plan.seen_tokens)[: len(indices)]
        visible = -(-seen // config.compress_ratio) if config.selects == "regions" else seen // config.compress_ratio
    for row in np.flatnonzero(((positions < -1) | (positions >= visible[:, None])).any(1))[:1]:
        checks.within(f"indices[{row}]", positions[row], -1, visible[row] - 1)


def check_candidates(config: IndexerConfig, plan: Plan, candidates: torch.Tensor) -> None:
    """Rows within topk, padding among them, ignore their lists."""
    visible = plan.visible[: len(candidates)]
    ranked, seen = _read(visible) > config.topk, _read(candidate_blocks(config).seen(visible))
    for lists in (candidates,) if candidates.ndim == 2 else candidates.unbind(1):
        blocks = _read(lists)
        for row in np.flatnonzero(ranked & ((blocks < -1) | (blocks >= seen[:, None])).any(1))[:1]:
            checks.within(f"candidates[{row}]", blocks[row], -1, seen[row] - 1)
        before, after = blocks[:, :-1], blocks[:, 1:]
        for row, column in np.argwhere(ranked[:, None] & (after >= 0) & ((after <= before) | (before < 0)))[:1]:
            raise ValueError(
                f"candidates[{row}] must ascend, and then hold only -1, "
                f"got {after[row, column]} after {before[row, column]} in column {column + 1}"
            )


def _read(tensor: torch.Tensor) -> np.ndarray:
    return tensor.cpu().long().numpy()
