"""Checks what each layer passes. A step makes a hundred such calls, so plain comparisons come first, and `checks`
only words the error."""

import torch

from dsa_indexer import checks
from dsa_indexer.backend import Backend
from dsa_indexer.cache import Cache
from dsa_indexer.checks import FLOATS, FP8
from dsa_indexer.planning import device_checks
from dsa_indexer.planning.plan import HighestUsed, Plan
from dsa_indexer.planning.rows import first_rows

QUERY_DTYPES = (*FLOATS, FP8)


class LayerArguments:
    def __init__(self, backend: Backend, owner: str, validate: bool) -> None:
        config = backend.config
        self._backend = backend
        self._owner = owner
        self._validate = validate
        self._device = backend.device
        self._heads, self._dim, self._page_keys = config.num_heads, config.head_dim, config.page_keys
        self._key_dtype, self._unscaled = config.key_format.dtype, not config.key_format.has_scales

    def keys(self, plan: Plan, k: torch.Tensor, cache: Cache) -> tuple[int, int]:
        """The rows of `k`, and how many of them the plan describes."""
        shape = k.shape if isinstance(k, torch.Tensor) else ()
        if len(shape) != 2 or shape[1] != self._dim or k.dtype not in FLOATS or k.device != self._device:
            checks.tensor("k", k, ("tokens", self._dim), FLOATS, self._device)
        rows = self.planned_rows(plan, "k", shape[0])
        self._cache(plan, cache)
        return shape[0], rows

    def queries(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache) -> tuple[int, int]:
        """The rows of `q`, and how many of them the plan describes."""
        heads, dim, device = self._heads, self._dim, self._device
        shape = q.shape if isinstance(q, torch.Tensor) else ()
        if len(shape) != 3 or shape[1] != heads or shape[2] != dim or q.dtype not in QUERY_DTYPES or q.device != device:
            checks.tensor("q", q, ("tokens", heads, dim), QUERY_DTYPES, device)
        tokens = shape[0]
        shape = weights.shape if isinstance(weights, torch.Tensor) else ()
        if shape != (tokens, heads) or weights.dtype not in FLOATS or weights.device != device:
            checks.tensor("weights", weights, (tokens, heads), FLOATS, device)
        rows = self.planned_rows(plan, "q", tokens)
        _refuse_slots_plan(plan)
        self._cache(plan, cache)
        return tokens, rows

    def planned_rows(self, plan: Plan, name: str, tokens: int) -> int:
        """How many of a tensor's rows the plan describes; the others are padding."""
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must be a Plan, got {type(plan).__name__}")
        if plan.owner != self._owner:
            raise ValueError(f"plan must come from {self._owner}, got one from {plan.owner}")
        if tokens == plan.min_tokens:
            return tokens
        if tokens < plan.min_tokens:
            raise ValueError(f"{name} must have at least the plan's {plan.min_tokens} rows, got {tokens}")
        return min(tokens, plan.padded_tokens)

    def indices(self, plan: Plan, indices: torch.Tensor, width: int | str, may_have_groups: bool) -> int:
        """How many of their rows the plan describes."""
        grouped = may_have_groups and isinstance(indices, torch.Tensor) and indices.ndim == 3
        shape = ("tokens", self._backend.config.head_groups or 0, width) if grouped else ("tokens", width)
        checks.tensor("indices", indices, shape, (torch.int32,), self._device)
        rows = self.planned_rows(plan, "indices", indices.shape[0])
        _refuse_slots_plan(plan)
        if self._validate:
            device_checks.check_indices(self._backend.config, plan, first_rows(rows, indices))
        return rows

    def block_stride(self, plan: Plan, block_stride: int | None) -> int:
        page_keys = self._page_keys
        widest = (checks.INT32_MAX - page_keys + 1) // max(self._highest(plan).block, 1)  # slots are int32
        return page_keys if block_stride is None else checks.integer("block_stride", block_stride, page_keys, widest)

    def result(
        self, out: torch.Tensor | None, shape: tuple[int, ...], name: str = "out", dtype: torch.dtype = torch.int32
    ) -> torch.Tensor:
        """The corner of `out` that has this shape, [rows, columns] or [rows, groups, columns]; or a new tensor."""
        if out is None:
            return self._backend.platform.new_result(shape, dtype)
        given = out.shape if isinstance(out, torch.Tensor) else ()
        if given == shape and out.dtype == dtype and out.device == self._device and out.is_contiguous():
            return out
        out = self._corner(name, out, shape, dtype, "topk")
        if not out.is_contiguous():
            checks.no_overlap(name, out)
        return out

    def candidates(self, plan: Plan, candidates: torch.Tensor, tokens: int, rows: int) -> torch.Tensor:
        """Its corner of `tokens` rows, of which the plan describes `rows`."""
        candidates = self._block_lists("candidates", candidates, tokens)
        if self._validate:
            device_checks.check_candidates(self._backend.config, plan, first_rows(rows, candidates))
        return candidates

    def candidates_out(self, candidates_out: torch.Tensor, tokens: int) -> torch.Tensor:
        candidates_out = self._block_lists("candidates_out", candidates_out, tokens)
        if not candidates_out.is_contiguous():
            checks.no_overlap("candidates_out", candidates_out)
        return candidates_out

    def adopt(self, cache: Cache) -> None:
        self._backend.adopt(cache)
        self._backend.budget.release()  # the caches have been sized

    def _block_lists(self, name: str, lists: torch.Tensor, tokens: int) -> torch.Tensor:
        groups, blocks = self._backend.config.head_groups, self._backend.config.candidate_topk_blocks
        if blocks is None:
            raise ValueError(f"{name} needs a config with candidate_topk_blocks, got candidate_topk_blocks=None")
        shape = (tokens, blocks) if groups is None else (tokens, groups, blocks)
        return self._corner(name, lists, shape, torch.int32, "candidate_topk_blocks")

    def _corner(
        self, name: str, tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, width: str
    ) -> torch.Tensor:
        given = tensor.shape if isinstance(tensor, torch.Tensor) else ()
        if len(given) != 2 or len(shape) != 2 or tensor.dtype != dtype or tensor.device != self._device:
            checks.tensor(name, tensor, ("tokens", *shape[1:-1], width), (dtype,), self._device)
        rows, columns = shape[0], shape[-1]
        if given[0] < rows or given[-1] < columns:
            raise ValueError(f"{name} must be at least {list(shape)}, got {list(given)}")
        return tensor[:rows, ..., :columns] if given[-1] > columns else first_rows(rows, tensor)

    def _highest(self, plan: Plan) -> HighestUsed:
        return device_checks.read_highest(self._backend.config, plan) if self._validate else plan.highest

    def _cache(self, plan: Plan, cache: Cache) -> None:
        if not isinstance(cache, Cache):
            raise TypeError(f"cache must come from new_cache or wrap_cache, got {type(cache).__name__}")
        keys = cache.keys
        blocks, page_keys, dim = keys.shape
        fits = page_keys == self._page_keys and dim == self._dim
        if not fits or keys.dtype != self._key_dtype or keys.device != self._device:
            checks.tensor("cache.keys", keys, ("blocks", self._page_keys, self._dim), (self._key_dtype,), self._device)
        if (cache.scales is None) != self._unscaled:
            wanted, got = ("no scales", "some") if self._unscaled else ("scales", "none")
            scale_format = self._backend.config.scale_format
            raise ValueError(f"cache must have {wanted} for scale_format={scale_format!r}, got one with {got}")
        self.adopt(cache)
        block, slot = self._highest(plan) if self._validate else plan.highest
        if block >= cache.num_blocks:
            raise ValueError(f"block_table must name blocks below the cache's {cache.num_blocks}, got {block}")
        if slot >= blocks * page_keys:
            raise ValueError(f"slot_mapping must name slots below the cache's {blocks * page_keys}, got {slot}")


def _refuse_slots_plan(plan: Plan) -> None:
    if plan.kind == "slots":
        raise ValueError("plan must describe requests, got one from plan_from_slots, which serves store alone")
