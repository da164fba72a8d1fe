"""Runs a layer's indexer on vLLM's step, cache and index buffer. Nothing here imports vLLM."""

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from dsa_indexer import Cache, Indexer, Plan
from dsa_indexer.integrations.vllm.cut_prefills import CutPrefills
from dsa_indexer.integrations.vllm.step import Plans, Step
from dsa_indexer.warmup import warm_up


class Adapter:
    """Serves every layer that has its indexer's config."""

    def __init__(self, indexer: Indexer, cut_prefills: CutPrefills | None = None) -> None:
        self.indexer = indexer
        self._cut_prefills = cut_prefills
        self._prepared = False
        # Weak, since vLLM frees the cache on which it profiles graphs before it takes the real one.
        self._caches = WeakTensorKeyDictionary()

    def prepare(self) -> None:
        """Compiles the kernels."""
        if self._prepared:
            return
        if self._capturing():
            raise RuntimeError("the indexer must run once before a CUDA graph captures it")
        if self.indexer.backend == "cuda":
            warm_up(self.indexer, self._spare_cache(), progress=False)
            if self._cut_prefills is not None:  # it selects from a cache of our own layout
                warm_up(self._cut_prefills.indexer, self.indexer.new_cache(2), progress=False)
        self._prepared = True

    def profile(self) -> None:
        """Takes a layer's most memory, so that vLLM sizes its cache around it.

        The room for exchanges is given back at once. vLLM may size the cache after it has run steps, and by then
        it counts only what is still held and what was a passing peak.
        """
        self.prepare()
        if self.indexer.backend == "cuda":
            self.indexer.reserve()
            self._spare_cache()  # any use of a cache ends that part of the reservation

    def plan(self, step: Step, plans: Plans) -> Plan:
        if (self, step) not in plans:
            plans[self, step] = step.plan(self.indexer, replayed=self._capturing())
        return plans[self, step]

    def store(self, step: Step, plans: Plans, k: torch.Tensor, pages: torch.Tensor) -> None:
        if step.num_tokens:
            self.indexer.store(self.plan(step, plans), k, self._cache(pages))

    def store_at(self, step: Step, plans: Plans, slots: torch.Tensor, k: torch.Tensor, pages: torch.Tensor) -> None:
        """Stores keys that are not all the step's own. Slot -1 stores nothing."""
        if len(slots):
            if (self, step, "slots") not in plans:
                plans[self, step, "slots"] = self.indexer.plan_from_slots(slots)
            self.indexer.store(plans[self, step, "slots"], k, self._cache(pages))

    def select(
        self, step: Step, plans: Plans, q: torch.Tensor, weights: torch.Tensor, pages: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Writes a row of `out` for each row of `q`: -1 where the step has none to select for."""
        if step.cut is not None:
            assert self._cut_prefills is not None
            self.select(step.cut.decodes, plans, q, weights, pages, out)  # which blanks all other rows
            for request in step.cut.prefills:
                self._cut_prefills.select(request, plans, q, weights, self._cache(pages), out)
            return
        if step.share is not None:
            out[step.share.step.num_tokens : len(q)].fill_(-1)
            q, weights = (values.index_select(0, step.share.rows) for values in (q, weights))
            step = step.share.step
        if step.num_tokens:
            self.indexer.select(self.plan(step, plans), q, weights, self._cache(pages), out=out)
        else:
            out[: len(q)].fill_(-1)

    def _capturing(self) -> bool:
        return self.indexer.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _spare_cache(self) -> Cache:
        config = self.indexer.config
        pages = torch.zeros(
            (2, config.page_keys, config.key_format.key_bytes(config.head_dim)),
            dtype=torch.uint8,
            device=self.indexer.device,
        )
        return self.indexer.wrap_cache(pages)

    def _cache(self, pages: torch.Tensor) -> Cache:
        cache = self._caches.get(pages)
        if cache is None:
            if self.indexer.backend == "hpu":  # its programs need keys and scales apart, as they are on Gaudi
                cache = self.indexer.new_cache(len(pages))
            else:
                cache = self.indexer.wrap_cache(pages.detach())  # an alias, which does not keep the key alive
            self._caches[pages] = cache
        return cache
