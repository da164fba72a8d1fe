"""Stand-ins for vllm-gaudi's model runner. They share no code with the product, and go step by step.

`PlainRunner` restates the runner. Where `vllm_gaudi` can be found, `UpstreamRunner` runs that package's own manager and
the runner's own methods, lifted from its source because the module itself imports only beside a Gaudi stack.
"""

import ast
import functools
import importlib.util
import itertools
import logging
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

needs_vllm_gaudi = pytest.mark.skipif(not importlib.util.find_spec("vllm_gaudi"), reason="needs vllm_gaudi's source")


def ceil_div(value, divisor):
    return -(-value // divisor)


class PlainRunner:
    def __init__(self, path, limits):
        self.limits = limits
        self.load(path)

    def load(self, path):
        limits = self.limits
        lines = [line for line in Path(path).read_text().splitlines() if line and not line.startswith("#")]
        listed = sorted(map(ast.literal_eval, lines))
        most_context = ceil_div(limits.max_model_len - 1, limits.block_size)
        self.prompt = [
            (batch, query, blocks)
            for batch, query, blocks in listed
            if 1 < query <= limits.max_model_len and batch * query <= limits.chunk_size and blocks <= most_context
        ]
        each = 10**9 if limits.contiguous_pa else ceil_div(limits.max_model_len, limits.block_size)
        self.seeds = [
            (batch, 1, min(blocks, batch * each))
            for batch, query, blocks in listed
            if query == 1 and (limits.contiguous_pa or batch <= blocks)
        ]
        tokens = 1 + limits.speculative_tokens
        wider = [(batch * tokens, 1, size) for batch, _, blocks in self.seeds for size in (blocks, blocks * tokens)]
        self.decode = sorted({*self.seeds, *(bucket for bucket in wider if bucket[0] <= bucket[2])})

    def find(self, buckets, *step):
        return next((each for each in buckets if all(a >= b for a, b in zip(each, step, strict=True))), None)

    def find_prompt(self, queries, blocks):
        return self.find(self.prompt, len(queries), max(queries), max(blocks))

    def find_decode(self, batch, blocks, seeds=False):
        return self.find(self.seeds if seeds else self.decode, batch, 1, blocks)

    def merges(self, batch, chunk):
        queries, contexts = zip(*batch, chunk, strict=True)
        if any(contexts) or len(queries) > self.limits.max_prefill_seqs:
            return False
        # After a miss the runner invents a bucket, at best of the step's own size, and merges if that fits.
        bucket = self.find_prompt(queries, [0]) or (len(queries), max(queries))
        return bucket[0] * bucket[1] <= self.limits.chunk_size

    def prompt_shapes(self, chunks):
        """The shape of each forward pass for these (query, context) chunks."""
        batches = [[chunks[0]]]
        for chunk in chunks[1:]:
            if self.merges(batches[-1], chunk):
                batches[-1].append(chunk)
            else:
                batches.append([chunk])
        block = self.limits.block_size
        return [
            self.find_prompt([query for query, _ in batch], [ceil_div(context, block) for _, context in batch])
            for batch in batches
        ]

    def decode_shape(self, batch, blocks, tokens=1, highest_id=None):
        first = self.find_decode(batch, blocks, seeds=tokens > 1)
        second = first and self.find_decode(
            first[0] * tokens, blocks * tokens if highest_id is None else highest_id + 1
        )
        return second and (first[0] * tokens, 1, second[2])

    def dummy_chunks(self, bucket):
        batch, query, blocks = bucket
        length, block = self.limits.max_model_len, self.limits.block_size
        return [(query - self.limits.speculative_tokens, min(blocks, (length - query) // block) * block)] * batch

    def dummy_decodes(self, bucket):
        """Each dummy sequence's cached tokens, and the block id that they all use."""
        (batch, _, blocks), limits = bucket, self.limits
        if limits.contiguous_pa:
            return [limits.block_size] * batch, min(blocks, limits.cache_blocks) - 1
        shares = [len(range(index, blocks, batch)) * limits.block_size for index in range(batch)]
        return [min(share, limits.max_model_len) - 1 - limits.speculative_tokens for share in shares], None

    def warm_up(self):
        """The prompt shapes and the decode shapes that are compiled."""
        prompts = {shape for bucket in self.prompt[::-1] for shape in self.prompt_shapes(self.dummy_chunks(bucket))}
        decodes = set()
        for lengths, block_id in map(self.dummy_decodes, self.decode[::-1]):
            blocks = sum(length // self.limits.block_size + 1 for length in lengths)
            if block_id is not None:  # the manager looks up no more blocks than its widest bucket has
                blocks = min(blocks, max(bucket[2] for bucket in self.decode))
            decodes.add(self.decode_shape(len(lengths), blocks, highest_id=block_id))
        return prompts - {None}, decodes - {None}


def upstream_manager(limits, environ):
    from vllm_gaudi.extension import runtime
    from vllm_gaudi.extension.bucketing.common import HPUBucketingManager
    from vllm_gaudi.extension.logger import logger

    logger().setLevel(logging.ERROR)
    with mock.patch.dict(os.environ, environ):
        runtime.clear_config()
        runtime.get_config(prefix_caching=not limits.contiguous_pa)
        manager = HPUBucketingManager()
        sizes = (limits.block_size, limits.chunk_size, limits.max_model_len, limits.speculative_tokens)
        manager.initialize(limits.max_num_seqs, limits.max_prefill_seqs, *sizes)
        manager.num_hpu_blocks = limits.cache_blocks
        manager.generate_prompt_buckets()
        manager.generate_decode_buckets()
    return manager


@functools.cache
def upstream_methods():
    source = Path(importlib.util.find_spec("vllm_gaudi").origin).parent / "v1/worker/hpu_model_runner.py"
    module = ast.parse(source.read_text())
    runner = next(node for node in module.body if getattr(node, "name", "") == "HPUModelRunner")
    wanted = "_prepare_dummy_scenario _generate_seq_lengths _can_merge_prefill_contents _bucketize_2d_prompt"
    wanted = [*wanted.split(), "_get_prompt_bucketing_fn"]
    methods = [node for node in runner.body if getattr(node, "name", "") in wanted]
    namespace = {"BucketingFailedException": LookupError}
    exec(compile(ast.Module(methods, []), source, "exec"), namespace)
    return type("Methods", (SimpleNamespace,), {name: namespace[name] for name in wanted})


class UpstreamRunner(PlainRunner):
    def load(self, path):
        limits = self.limits
        self.manager = upstream_manager(limits, {"VLLM_BUCKETING_FROM_FILE": str(path)})
        self.prompt, self.decode = list(self.manager.prompt_buckets), list(self.manager.decode_buckets)
        drafts = SimpleNamespace(use_eagle=lambda: True, num_speculative_tokens=limits.speculative_tokens)
        self.runner = upstream_methods()(
            bucketing_manager=self.manager,
            block_size=limits.block_size,
            attn_block_size=limits.block_size,
            max_model_len=limits.max_model_len,
            max_num_tokens=limits.chunk_size,
            max_prefill_batch_size=limits.max_prefill_seqs,
            kv_cache_config=SimpleNamespace(num_blocks=limits.cache_blocks),
            speculative_config=drafts if limits.speculative_tokens else None,
            use_contiguous_pa=limits.contiguous_pa,
            use_merged_prefill=False,
            is_pooling_model=False,
            interleaved_sliding_window=False,
            num_mamba_like_layers=0,
            _execute_dummy_scenario=lambda *_: None,
        )

    def find_prompt(self, queries, blocks):
        return self.runner._bucketize_2d_prompt(queries, blocks)

    def find_decode(self, batch, blocks, seeds=False):
        return self.manager.find_decode_bucket(batch, blocks, seeds)

    def merges(self, batch, chunk):
        def contents(chunks):
            queries, contexts = map(list, zip(*chunks, strict=True))
            return SimpleNamespace(context_lens=contexts, get_num_tokens=lambda: queries)

        return self.runner._can_merge_prefill_contents(contents(batch), contents([chunk]))

    def dummies(self, prompt, decode):
        requests = []
        self.runner._add_dummy_request = lambda *_, **fields: requests.append(SimpleNamespace(**fields))
        self.runner._prepare_dummy_scenario(prompt, decode)
        return requests

    def dummy_chunks(self, bucket):
        requests = self.dummies(bucket, None)
        return [(each.total_tokens - each.num_computed_tokens, each.num_computed_tokens) for each in requests]

    def dummy_decodes(self, bucket):
        requests = self.dummies(None, bucket)
        block_id = requests[0].block_id if self.limits.contiguous_pa else None
        return [each.num_computed_tokens for each in requests], block_id


RUNNERS = [pytest.param(PlainRunner, id="plain"), pytest.param(UpstreamRunner, id="upstream", marks=needs_vllm_gaudi)]


def every_chunk(limits):
    return (
        (query, context)
        for query, context in itertools.product(range(1, limits.max_query + 1), range(limits.max_model_len))
        if query + context <= limits.max_model_len
    )


def every_decode(limits, partial_drafts=False):
    """Batch, blocks, tokens a sequence, and under contiguous paged attention the highest block id."""
    each = ceil_div(limits.max_model_len, limits.block_size)
    lengths = range(1, 2 + limits.speculative_tokens) if partial_drafts else {1, 1 + limits.speculative_tokens}
    for batch, tokens in itertools.product(range(1, limits.max_num_seqs + 1), lengths):
        if limits.contiguous_pa:
            for blocks in range(batch, min(batch * each, limits.cache_blocks) + 1, 3):
                yield from ((batch, blocks, tokens, highest) for highest in range(blocks - 1, limits.cache_blocks))
        else:
            most = min(batch * each, 3 * limits.cache_blocks)
            yield from ((batch, blocks, tokens, None) for blocks in range(batch, most + 1))
