"""Steps as vLLM's runner hands them to its metadata builder, with what that builder made of them."""

import json
from pathlib import Path
from typing import NamedTuple

import torch

from dsa_indexer import IndexerConfig
from dsa_indexer.scripts.support import verify

RECORDING = Path(__file__).with_name("recorded_steps.json")
PAGE_KEYS, HEADS, SIZE, TOPK = 64, 32, 128, 32
REQUESTS, WIDTH = 4, 4
MAX_TOKENS = 64


class Scenario(NamedTuple):
    """Steps are (query lengths, sequence lengths). Those of a graph are padded to its tokens and requests."""

    ratio: int
    drafts: int
    steps: list
    graph_tokens: int | None = None
    rank: int | None = None  # of two, under ShardQ

    @property
    def max_model_len(self):
        return WIDTH * PAGE_KEYS * self.ratio

    @property
    def config(self):
        return IndexerConfig(
            num_heads=HEADS,
            topk=TOPK,
            block_size=PAGE_KEYS * self.ratio,
            compress_ratio=self.ratio,
            max_model_len=self.max_model_len,
            max_num_batched_tokens=MAX_TOKENS,
            max_num_seqs=2 * REQUESTS,
            num_speculative_tokens=self.drafts,
        )


SCENARIOS = {
    "decode-graph": Scenario(1, 0, [([1, 1, 1, 1], [65, 20, 256, 128]), ([1, 1], [200, 33])], graph_tokens=4),
    "draft-graph": Scenario(1, 1, [([2, 2, 2, 2], [65, 33, 256, 2]), ([2], [130])], graph_tokens=8),
    "compressed-uneven-draft-graph": Scenario(4, 3, [([3, 1, 4], [1024, 3, 258]), ([2], [133])], graph_tokens=8),
    "mixed": Scenario(1, 0, [([1, 1, 9, 3], [200, 64, 69, 3]), ([6], [35])]),
    "mixed-uneven-drafts": Scenario(1, 1, [([2, 1, 2, 5], [90, 40, 130, 256])]),
    "compressed-mixed": Scenario(4, 3, [([1, 4, 9], [300, 512, 261]), ([7], [7])]),
    "first-rank": Scenario(1, 0, [([1, 9, 5], [100, 70, 200])], rank=0),
    "second-rank-drafts": Scenario(1, 1, [([2, 1, 9, 3], [100, 50, 70, 200])], rank=1),
}
BLOCK_TABLE = 1 + (torch.arange(REQUESTS * WIDTH, dtype=torch.int32).view(REQUESTS, WIDTH) * 7 + 5) % (REQUESTS * WIDTH)


def load():
    return json.loads(RECORDING.read_text())


def as_bits(tensor):
    """Not every release of PyTorch indexes FP8."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


class Layer:
    """A cache in vLLM's layout, full of keys, with another layer's pages between its own as in DeepSeek V4."""

    def __init__(self, indexer, seed):
        self.indexer, self.generator = indexer, torch.Generator().manual_seed(seed)
        blocks, key_bytes = REQUESTS * WIDTH + 1, PAGE_KEYS * SIZE
        self.keys = verify.quantized_keys(indexer, self.random(blocks, PAGE_KEYS, SIZE))
        self.memory = torch.full((blocks, 2 * 8640), 0xAB, dtype=torch.uint8, device=indexer.device)
        self.memory.copy_(self.expected_memory())
        self.pages = self.memory[:, : key_bytes + 4 * PAGE_KEYS].view(blocks, PAGE_KEYS, SIZE + 4)
        self.buffer = torch.zeros((MAX_TOKENS, TOPK), dtype=torch.int32, device=indexer.device)

    def random(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def inputs(self, rows):
        """q, k and weights, as vLLM's layer hands them over."""
        q = self.random(rows, HEADS, SIZE).to(torch.float8_e4m3fn)
        return [
            each.to(self.indexer.device) for each in (q, self.random(rows, SIZE).bfloat16(), self.random(rows, HEADS))
        ]

    def expected_memory(self):
        pages = torch.cat([part.view(torch.uint8).flatten(1) for part in self.keys], dim=1)
        return torch.nn.functional.pad(pages, (0, self.memory.shape[1] - pages.shape[1]), value=0xAB)

    def check(self, record, q, k, weights):
        """Holds the cache and the buffer against vLLM's own slots, lengths and tables."""
        if k is not None:
            slots = torch.tensor(record["key_slots"])
            for stored, new in zip(self.keys, verify.quantized_keys(self.indexer, k[: len(slots)]), strict=True):
                as_bits(stored).flatten(0, 1)[slots[slots >= 0]] = as_bits(new)[slots >= 0]
        assert torch.equal(self.memory.cpu(), self.expected_memory())
        buffer = self.buffer.cpu()
        for row, (token, visible, first_block) in enumerate(record["rows"]):
            blocks = BLOCK_TABLE[(BLOCK_TABLE[:, 0] == first_block).int().argmax()].long()
            keys = verify.Keys(*(as_bits(part)[blocks].view(part.dtype).flatten(0, 1) for part in self.keys)).first(
                visible
            )
            verify.check_random_row(self.indexer, q[token], weights[token], keys, buffer[row])
        assert (buffer[len(record["rows"]) : len(q)] == -1).all()
        assert (buffer[len(q) :] == 0).all()
        self.buffer.zero_()


def common_fields(record, device="cpu"):
    """Those of vLLM's `CommonAttentionMetadata`."""

    def tensor(name, where=device, dtype=torch.int32):
        return torch.tensor(record[name], dtype=dtype, device=where)

    return {
        "query_start_loc": tensor("query_start_loc"),
        "query_start_loc_cpu": tensor("query_start_loc", "cpu"),
        "seq_lens": tensor("seq_lens"),
        "seq_lens_cpu_upper_bound": tensor("seq_lens_upper_bound", "cpu"),
        "num_reqs": len(record["seq_lens"]),
        "num_actual_tokens": len(record["slot_mapping"]),
        "max_query_len": int(tensor("query_start_loc", "cpu").diff().max()),
        "max_seq_len": max(record["seq_lens_upper_bound"]),
        "block_table_tensor": BLOCK_TABLE[: len(record["seq_lens"])].to(device, copy=True),
        "slot_mapping": tensor("slot_mapping", dtype=torch.int64),
    }
