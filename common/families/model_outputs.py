"""The `Indexer`'s methods for a model's own output: their checks, around the arithmetic of `pools_and_regions`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dsa_indexer import checks
from dsa_indexer.backend import Backend
from dsa_indexer.config import IndexerConfig
from dsa_indexer.families import pools_and_regions
from dsa_indexer.layer_inputs import LayerArguments
from dsa_indexer.planning.plan import Plan
from dsa_indexer.planning.rows import first_rows
from dsa_indexer.platforms import inference


class Formatter:
    def __init__(self, backend: Backend, arguments: LayerArguments) -> None:
        self._config, self._backend, self._arguments = backend.config, backend, arguments

    def expand_pools(self, plan: Plan, indices: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        config = self._selecting("pools", "expand_pools")
        self._arguments.indices(plan, indices, config.topk, False)
        width = config.topk * config.compress_ratio + (config.compress_ratio - 1) * config.select_tail
        out = self._arguments.result(out, (indices.shape[0], width))
        with self._formatting(plan):
            seen = _seen_tokens(plan, indices.shape[0])
            pools = torch.where(seen[:, None] > 0, indices, -1)
            out.copy_(pools_and_regions.expand_pools(pools, seen, config.compress_ratio, width))
        return out

    def format_regions(
        self, plan: Plan, indices: torch.Tensor, history_only: bool, num_regions: int | None, dtype: torch.dtype
    ) -> torch.Tensor:
        config = self._selecting("regions", "format_regions")
        self._arguments.indices(plan, indices, config.topk, config.head_groups is not None)
        checks.choice("history_only", history_only, (True, False))
        checks.choice("dtype", dtype, checks.INTEGERS)
        width = config.topk
        if num_regions is not None:
            width = min(width, checks.integer("num_regions", num_regions, max(min(plan.max_keys, width), 1)))
        self._backend.platform.end_graph(plan)  # and no inference mode, whose tensors a caller could not edit
        current = pools_and_regions.current_regions(_seen_tokens(plan, indices.shape[0]), config.compress_ratio)
        current = current.view(-1, *(1,) * (indices.ndim - 1)).expand(*indices.shape[:-1], 1)
        regions = torch.where(current >= 0, indices[..., :width], -1)
        if not history_only:
            padded = pools_and_regions.left_padded(regions.flatten(0, -2), current.flatten())
            regions = padded.view(*indices.shape[:-1], width + 1)
        regions = regions.to(dtype)
        self._backend.platform.end_graph(plan)
        return regions

    def list_pages(
        self, plan: Plan, indices: torch.Tensor | None, block_stride: int | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        config = self._selecting("regions", "list_pages")
        if indices is None:
            self._arguments.planned_rows(plan, "indices", checks.INT32_MAX)
            if plan.max_keys > config.topk:
                raise ValueError(
                    f"indices must be given for a step with more than topk ({config.topk}) regions, "
                    f"got None for one with up to {plan.max_keys}"
                )
        rows = plan.padded_tokens if indices is None else self._arguments.indices(plan, indices, config.topk, False)
        stride = self._arguments.block_stride(plan, block_stride)
        tokens = rows if indices is None else indices.shape[0]
        pages = torch.empty((rows, config.topk + 1), dtype=torch.int32, device=self._backend.device)
        if not rows:
            return pages.new_zeros(tokens + 1), pages.view(0)
        # Made outside inference mode, so that the caller can edit them.
        starts_out, pages_out = (
            torch.empty(size, dtype=pages.dtype, device=pages.device) for size in (tokens + 1, pages.numel())
        )
        with self._formatting(plan):
            current = pools_and_regions.current_regions(_seen_tokens(plan, rows), config.compress_ratio)
            if indices is None:
                regions = pools_and_regions.all_regions(current, config.topk + 1)
            else:
                history = torch.where(current[:, None] >= 0, first_rows(rows, indices), -1)
                regions = pools_and_regions.right_padded(history, current)
            self._backend.to_slots(plan, regions, stride, pages)
            starts, pages = pools_and_regions.compact(regions, pages)
            starts_out.copy_(starts if rows == tokens else torch.cat((starts, starts[-1:].expand(tokens - rows))))
            pages_out.copy_(pages)
        return starts_out, pages_out

    def _selecting(self, unit: str, method: str) -> IndexerConfig:
        if self._config.selects != unit:
            raise ValueError(f"{method} needs a config with selects={unit!r}, got selects={self._config.selects!r}")
        return self._config

    @contextmanager
    def _formatting(self, plan: Plan) -> Iterator[None]:
        with inference():
            self._backend.platform.end_graph(plan)
            yield
            self._backend.platform.end_graph(plan)


def _seen_tokens(plan: Plan, rows: int) -> torch.Tensor:
    assert plan.seen_tokens is not None
    return torch.nn.functional.pad(plan.seen_tokens, (0, rows - plan.padded_tokens))
