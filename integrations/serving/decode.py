"""The three routes of a decode. A layer is one program, since a decode's time goes to launches."""

from typing import NamedTuple

import torch

from dsa_indexer import Indexer, Plan
from dsa_indexer.hpu.attention import masks
from dsa_indexer.hpu.attention.paged import attend_paged
from dsa_indexer.hpu.attention.programs import absorb, attend_rows, project_values
from dsa_indexer.integrations.serving import caches
from dsa_indexer.integrations.serving.operands import AttentionOperands, Decode, IndexOperands
from dsa_indexer.integrations.serving.route import DENSE, GATHERED, MASKED, Resources, Route
from dsa_indexer.latent_format import AttentionShape
from dsa_indexer.planning.rows import iota, narrowed


class Plans(NamedTuple):
    cached: Plan | None = None  # its slots are the cache's
    listed: Plan | None = None  # its slots count through the block list


class DecodeRoute(Route):
    """Dense and masked decodes read every listed block. A gathered one reads top-k latents for each request."""

    def __init__(self, resources: Resources, step: Decode, name: str) -> None:
        self.name, self._step, self._resources = name, step, resources
        indexer, shape, requests = resources.indexer, resources.shape, step.bucket.requests
        self._plans, self._selection = resources.runner.run(_plan, step, indexer=indexer, route=name)
        self._tile_rows = resources.tile_rows(shape.num_heads, requests)

    def attend(self, attention: AttentionOperands, index: IndexOperands | None) -> torch.Tensor:
        selects = index is not None and self.name != DENSE
        out, selection = self._resources.runner.run(
            _layer,
            *(self._step, attention, index),
            *((self._plans, None) if selects else (Plans(), self._selection)),
            indexer=self._resources.indexer,
            shape=self._resources.shape.absorbed,
            tile_rows=self._tile_rows if self.name == GATHERED else None,
        )
        self._selection = selection if selects else self._selection
        return out


def _plan(step: Decode, *, indexer: Indexer, route: str) -> tuple[Plans, torch.Tensor | None]:
    """What all layers share: plans to select by or, if nothing is selected, the mask."""
    slot_mapping, blocks, owners, usage = step
    if route == DENSE:
        return Plans(), (iota(indexer.config.block_size, blocks) < usage.int()[:, None]) & (owners >= 0)[:, None]
    cached = indexer.plan_from_blocks(blocks, owners, usage, slot_mapping)
    if route == MASKED:
        return Plans(cached, indexer.plan_from_blocks(iota(blocks.shape[0], blocks), owners, usage, slot_mapping)), None
    return Plans(cached), None


def _layer(
    step: Decode,
    attention: AttentionOperands,
    index: IndexOperands | None,
    plans: Plans,
    selection: torch.Tensor | None,
    *,
    indexer: Indexer,
    shape: AttentionShape,
    tile_rows: int | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Also gives the selection, if it made one: slots to gather in tiles of `tile_rows`, or else a mask."""
    caches.write(step.slot_mapping, attention, index, indexer=indexer)
    made = None
    if selection is None:
        assert index is not None  # a step's first layer selects
        selection = made = _select(indexer, step, plans, index)
    q = absorb(attention.q, attention.w_uk)
    if tile_rows is None:
        blocks, owners = narrowed(step.block_list), narrowed(step.block_groups)
        attended = attend_paged(q, attention.latents, blocks, owners, selection, shape)
    else:
        (attended,) = attend_rows(q, attention.latents, selection, shape=shape, tile_rows=tile_rows)
    return project_values(attended, attention.w_uv), made


def _select(indexer: Indexer, step: Decode, plans: Plans, index: IndexOperands) -> torch.Tensor:
    assert plans.cached is not None
    indices = indexer.select(plans.cached, index.q, index.weights, indexer.wrap_cache(index.keys, index.scales))
    if plans.listed is None:
        return indexer.to_slots(plans.cached, indices)
    # Requests with a common prefix list the same block, so the cache's slots would not tell them apart.
    listed, block_size = step.block_list.shape[0], indexer.config.block_size
    places = indexer.to_slots(plans.listed, indices).view(1, -1)
    return masks.marked(places, listed * block_size).view(listed, block_size) > 0
