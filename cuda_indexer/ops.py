"""The pipeline as custom operators: each call is one node of a caller's compiled graph, and compiles nothing there."""

import itertools
import weakref
from typing import Any

import torch

from dsa_indexer.cache import split_views
from dsa_indexer.cuda.pipeline import Operands
from dsa_indexer.cuda.scheduling import Launch

_pipelines: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(pipeline: object) -> str:
    """A name by which the operators find a pipeline, a family or attention, since they cannot take objects."""
    name = f"indexer{next(_numbers)}"
    _pipelines[name] = pipeline
    return name


# The cache goes in as its own tensors, since compilers mishandle writes through two views of one.
@torch.library.custom_op("dsa_indexer::store", mutates_args=("cache",))
def store(name: str, k: torch.Tensor, slots: torch.Tensor, cache: list[torch.Tensor]) -> None:
    pipeline = _pipelines[name]
    pipeline.store(k, slots, *split_views(pipeline.config, tuple(cache)))


@torch.library.custom_op("dsa_indexer::select", mutates_args=("out", "scores_out"))
def select(
    name: str,
    launches: list[int],
    inputs: list[torch.Tensor],
    cache: list[torch.Tensor],
    out: torch.Tensor,
    scores_out: torch.Tensor | None,
) -> None:
    pipeline = _pipelines[name]
    pipeline.select(*_unflattened(pipeline, launches, inputs, cache), out, scores_out)


@torch.library.custom_op("dsa_indexer::scores", mutates_args=("out",))
def scores(
    name: str, launches: list[int], inputs: list[torch.Tensor], cache: list[torch.Tensor], out: torch.Tensor
) -> None:
    pipeline = _pipelines[name]
    pipeline.scores(*_unflattened(pipeline, launches, inputs, cache), out)


@torch.library.custom_op("dsa_indexer::select_as_source", mutates_args=("out", "scores_out", "candidates_out"))
def select_as_source(
    name: str,
    launches: list[int],
    inputs: list[torch.Tensor],
    cache: list[torch.Tensor],
    out: torch.Tensor,
    scores_out: torch.Tensor | None,
    candidates_out: torch.Tensor,
) -> None:
    source = _pipelines[name]
    source.select(*_unflattened(source, launches, inputs, cache), out, scores_out, candidates_out)


@torch.library.custom_op("dsa_indexer::select_among", mutates_args=("out", "scores_out"))
def select_among(
    name: str,
    launches: list[int],
    inputs: list[torch.Tensor],
    cache: list[torch.Tensor],
    out: torch.Tensor,
    scores_out: torch.Tensor | None,
    candidates: torch.Tensor,
) -> None:
    layers = _pipelines[name]
    layers.select(*_unflattened(layers, launches, inputs, cache), out, scores_out, candidates)


@torch.library.custom_op("dsa_indexer::scores_among", mutates_args=("out",))
def scores_among(
    name: str,
    launches: list[int],
    inputs: list[torch.Tensor],
    cache: list[torch.Tensor],
    out: torch.Tensor,
    candidates: torch.Tensor,
) -> None:
    layers = _pipelines[name]
    layers.scores(*_unflattened(layers, launches, inputs, cache), out, candidates)


def _unflattened(
    pipeline: Any, launches: list[int], inputs: list[torch.Tensor], cache: list[torch.Tensor]
) -> tuple[list[Launch], Operands]:
    """`inputs` are the `Operands` but for the cache's."""
    before = Operands._fields.index("keys")
    views = split_views(pipeline.config, tuple(cache))
    return _launches(launches), Operands._make((*inputs[:before], *views, inputs[before:]))


def _launches(numbers: list[int]) -> list[Launch]:
    size = len(Launch._fields)
    return [Launch(*numbers[first : first + size]) for first in range(0, len(numbers), size)]


@torch.library.custom_op("dsa_indexer::list_jobs", mutates_args=("jobs",))
def list_jobs(name: str, launches: list[int], rows: list[torch.Tensor], jobs: list[torch.Tensor]) -> None:
    _pipelines[name].list_jobs(_launches(launches), tuple(rows), jobs)


@torch.library.custom_op("dsa_indexer::to_slots", mutates_args=())
def to_slots(
    name: str,
    indices: torch.Tensor,
    request_ids: torch.Tensor,
    block_table: torch.Tensor,
    table_blocks: torch.Tensor,
    block_stride: int,
) -> torch.Tensor:
    out = indices.new_empty(indices.shape)
    _pipelines[name].to_slots(indices, request_ids, block_table, table_blocks, block_stride, out)
    return out


@to_slots.register_fake
def _to_slots_shape(name: str, indices: torch.Tensor, *_: object) -> torch.Tensor:
    return indices.new_empty(indices.shape)


@torch.library.custom_op("dsa_indexer::attend", mutates_args=("out", "lse_out"))
def attend(
    name: str,
    q: torch.Tensor,
    latents: torch.Tensor,
    slots: torch.Tensor,
    out: torch.Tensor,
    lse_out: torch.Tensor | None,
) -> None:
    _pipelines[name].attend(q, latents, slots, out, lse_out)
