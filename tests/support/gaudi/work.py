"""Counts a layer's work at full size, on tensors that hold no data."""

import contextlib
import math

import torch
from torch._subclasses import FakeTensorMode

from dsa_indexer.config import max_blocks
from tests.support.gaudi.eager_rules import runs_eagerly
from tests.support.gaudi.watching import Watcher, is_view


class Work(Watcher):
    def __init__(self):
        super().__init__()
        self.operators = 0  # views aside
        self.eager_operators = []  # those that hpu_backend would run outside its recipes
        self.topk_calls = self.topk_elements = 0
        self.products = 0  # of one head's query with one key

    def see(self, func, args, kwargs):
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        self.operators += func.namespace != "prim" and not is_view(func)
        if runs_eagerly(name.removesuffix("_"), args):
            self.eager_operators.append(name)
        if name == "topk":
            self.topk_calls += 1
            self.topk_elements += math.prod(args[0].shape)
        elif name in ("bmm", "fp8_gemm_v2"):
            self.products += math.prod(result.shape)
        return result


@contextlib.contextmanager
def without_data(indexer, tokens):
    """Yields a cache, k, q and weights. Real tensors, such as a plan's, may be used beside them."""
    config = indexer.config
    with FakeTensorMode(allow_non_fake_inputs=True):
        shapes = (config.head_dim,), (config.num_heads, config.head_dim), (config.num_heads,)
        cache = indexer.new_cache(config.max_num_seqs * max_blocks(config))
        yield cache, *(torch.empty(tokens, *shape, dtype=torch.bfloat16) for shape in shapes)


def work_of_select(indexer, plan):
    with without_data(indexer, plan.padded_tokens) as (cache, _, q, weights), Work() as work:
        indexer.select(plan, q, weights, cache)
    return work
