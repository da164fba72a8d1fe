"""The public API: checks arguments, then hands them to planning or the back end."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from dsa_indexer import cache as caches
from dsa_indexer import checks, dispatch, validation
from dsa_indexer.arguments import LayerArguments
from dsa_indexer.backend import Backend, Scratch
from dsa_indexer.cache import Cache
from dsa_indexer.checks import HostIntegers
from dsa_indexer.config import IndexerConfig
from dsa_indexer.device_planning import plan_from_block_list, plan_from_lengths
from dsa_indexer.host_planning import plan_from_host
from dsa_indexer.plan import Plan, refresh


class Indexer:
    """Selects each query token's best keys. It serves one stream. docs/api.md gives the whole contract.

    Args:
        device: "auto" takes Gaudi, else CUDA, else the CPU.
        backend: "hpu", "cuda" or "reference"; "auto" takes "cuda" on a GPU and "hpu" elsewhere.
        validate: also check values on the device, which waits for it.
        compile: whether the hpu back end makes graphs of its programs; by default it does on Gaudi alone.
        emulate_fp8: make the cuda back end decode FP8 in its kernels, as it does on GPUs without FP8.
        share_scratch_with: an indexer on the same device and stream whose scratch this one uses too.
    """

    def __init__(
        self,
        config: IndexerConfig,
        device: str | torch.device = "auto",
        backend: str = "auto",
        *,
        validate: bool = False,
        compile: bool | None = None,
        emulate_fp8: bool = False,
        share_scratch_with: "Indexer | None" = None,
    ) -> None:
        if not isinstance(config, IndexerConfig):
            raise TypeError(f"config must be an IndexerConfig, got {type(config).__name__}")
        checks.choice("validate", validate, (True, False))
        self.config = config
        chosen, why_device = dispatch.choose_device(device)
        self.device: torch.device = chosen
        scratch = Scratch(self.device)
        if share_scratch_with is not None:
            if not isinstance(share_scratch_with, Indexer) or share_scratch_with.device != self.device:
                raise ValueError(f"share_scratch_with must be an Indexer on {self.device}, got {share_scratch_with!r}")
            scratch = share_scratch_with._backend.scratch
        created, why_backend = dispatch.create_backend(backend, config, self.device, scratch, compile, emulate_fp8)
        self._backend: Backend = created
        self.backend: str = self._backend.name
        self.reason: str = f"{why_device}; {why_backend}: {self._backend.detail}"
        self.fp8_max: float = self._backend.fp8_max
        self._validate = validate
        self._identity = f"{self!r} ({self._backend.detail})"
        self._arguments = LayerArguments(self._backend, self._identity, validate)

    def __repr__(self) -> str:
        return f"Indexer({self.config}, device='{self.device}', backend='{self.backend}')"

    def reserve(self) -> None:
        """Takes the scratch now, so that a server sizes its caches around it."""
        self._backend.reserve()

    def new_cache(self, num_blocks: int) -> Cache:
        """One layer's zeroed cache, with a pad block beyond `num_blocks` where the back end wants one."""
        cache = caches.allocate(self.config, self.device, num_blocks, self._backend.wants_pad_block)
        self._backend.adopt(cache)
        return cache

    def wrap_cache(self, keys: torch.Tensor, scales: torch.Tensor | None = None, pad_block: int | None = None) -> Cache:
        """Uses a server's tensors in place: keys with their scales, BF16 keys, or vLLM's uint8 pages."""
        cache = caches.wrap(self.config, self.device, keys, scales, pad_block)
        self._backend.adopt(cache)
        return cache

    def plan(
        self,
        query_lens: HostIntegers,
        seq_lens: HostIntegers,
        block_table: torch.Tensor,
        num_tokens: int | None = None,
        slot_mapping: HostIntegers | None = None,
    ) -> Plan:
        """Plans a step from the host's lengths, one per request. `seq_lens` includes this step's tokens."""
        with _inference():
            plan = plan_from_host(
                self._backend, self._identity, query_lens, seq_lens, block_table, num_tokens, slot_mapping
            )
        if self._validate and isinstance(slot_mapping, torch.Tensor):
            validation.check_slot_mapping(slot_mapping, plan.min_tokens)
        return plan

    def plan_from_device(
        self,
        query_start_loc: torch.Tensor,
        seq_lens: torch.Tensor,
        block_table: torch.Tensor,
        num_tokens: int,
        max_query_len: int,
        max_seq_len: int,
        slot_mapping: torch.Tensor | None = None,
        out: Plan | None = None,
    ) -> Plan:
        """Plans a step from device tensors, within static bounds. `out` is refreshed in place and returned."""
        bounds = num_tokens, max_query_len, max_seq_len
        with _inference():
            plan = plan_from_lengths(
                self._backend, self._identity, query_start_loc, seq_lens, block_table, *bounds, slot_mapping
            )
            if self._validate:
                validation.check_lengths(query_start_loc, seq_lens, *bounds)
                if slot_mapping is not None:
                    validation.check_slot_mapping(slot_mapping, num_tokens)
            return plan if out is None else refresh(out, plan)

    def plan_from_blocks(
        self,
        block_list: torch.Tensor,
        block_groups: torch.Tensor,
        block_usage: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> Plan:
        """Plans a decode step from vllm-gaudi's flat block list: one token for each slot of `slot_mapping`."""
        with _inference():
            plan = plan_from_block_list(
                self._backend, self._identity, block_list, block_groups, block_usage, slot_mapping
            )
        if self._validate:
            validation.check_block_list(self.config, plan.min_tokens, block_list, block_groups, block_usage)
            validation.check_slot_mapping(slot_mapping, plan.min_tokens)
        return plan

    def store(self, plan: Plan, k: torch.Tensor, cache: Cache) -> None:
        """Quantises `k`, [tokens, head_dim], into the cache."""
        tokens, rows = self._arguments.keys(plan, k, cache)
        if rows < tokens:
            k = k[:rows]
        if rows and self._backend.needs_inference_mode:
            with _inference():
                self._backend.store(plan, k, cache)
        elif rows:
            self._backend.store(plan, k, cache)

    def select(
        self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """int32 [tokens, topk]: each token's best key positions within its request, ascending, then -1."""
        tokens, rows = self._arguments.queries(plan, q, weights, cache)
        out = self._arguments.result(out, tokens, self.config.topk)
        if rows == tokens > 0 and not self._backend.needs_inference_mode:
            self._backend.select(plan, q, weights, cache, out)
            return out
        with _inference():
            if rows:
                self._backend.select(plan, _first(rows, q), _first(rows, weights), cache, _first(rows, out))
            if rows < tokens:
                out[rows:].fill_(-1)
        return out

    def scores(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache) -> torch.Tensor:
        """FP32 [tokens, at least the longest row], -inf past a row's end. For inspection: it ignores the budget."""
        tokens, rows = self._arguments.queries(plan, q, weights, cache)
        out = torch.full((tokens, plan.max_keys), -torch.inf, dtype=torch.float32, device=self.device)
        if rows and plan.max_keys:
            with _inference():
                self._backend.scores(plan, _first(rows, q), _first(rows, weights), cache, _first(rows, out))
        return out

    def to_slots(
        self, plan: Plan, indices: torch.Tensor, block_stride: int | None = None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Turns positions into slots, `block * block_stride + offset`. -1 stays -1."""
        checks.tensor("indices", indices, ("tokens", "topk"), (torch.int32,), self.device)
        rows = self._arguments.planned_rows(plan, "indices", indices.shape[0])
        page_keys = self.config.page_keys
        widest = (checks.INT32_MAX - page_keys + 1) // max(self._arguments.highest(plan).block, 1)  # slots are int32
        stride = page_keys if block_stride is None else checks.integer("block_stride", block_stride, page_keys, widest)
        out = self._arguments.result(out, *indices.shape)
        if self._validate:
            validation.check_indices(plan, _first(rows, indices))
        with _inference():
            if rows and indices.shape[1]:
                self._backend.to_slots(plan, _first(rows, indices), stride, _first(rows, out))
            if rows < out.shape[0]:
                out[rows:].fill_(-1)
        return out


def _first(rows: int, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.shape[0] == rows else tensor[:rows]


def _inference() -> AbstractContextManager[Any]:
    """One autograd mode for every call, since compiled programs are keyed by it. A caller's trace keeps its own."""
    return torch.no_grad() if torch.compiler.is_compiling() else torch.inference_mode()
