"""Prefills one prompt whole and in chunks, on the CPU: the steps get smaller, and every token keeps its keys."""

import sys

import torch

from dsa_indexer import Indexer, IndexerConfig

PROMPT_TOKENS, HEADS, HEAD_DIM, TOPK, BLOCK_SIZE = 2048, 8, 64, 64, 128
CHUNK_SIZES = (PROMPT_TOKENS, 512, 300)


def prefill(q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor, chunk_size: int) -> list[torch.Tensor]:
    """Each step's selected keys."""
    config = IndexerConfig(
        num_heads=HEADS,
        head_dim=HEAD_DIM,
        topk=TOPK,
        block_size=BLOCK_SIZE,
        max_model_len=PROMPT_TOKENS,
        max_num_batched_tokens=chunk_size,  # the launcher's -k
        max_num_seqs=1,
    )
    indexer = Indexer(config, device="cpu")
    cache = indexer.new_cache(PROMPT_TOKENS // BLOCK_SIZE)
    block_table = torch.arange(PROMPT_TOKENS // BLOCK_SIZE, dtype=torch.int32)[None]
    steps = []
    for start in range(0, PROMPT_TOKENS, chunk_size):
        stop = min(start + chunk_size, PROMPT_TOKENS)
        plan = indexer.plan(query_lens=[stop - start], seq_lens=[stop], block_table=block_table)
        indexer.store(plan, k[start:stop], cache)
        steps.append(indexer.select(plan, q[start:stop], weights[start:stop], cache))
    return steps


def main() -> int:
    # Small whole numbers add up exactly, so that rounding cannot reorder two nearly equal scores.
    generator = torch.Generator().manual_seed(0)
    shapes = (PROMPT_TOKENS, HEADS, HEAD_DIM), (PROMPT_TOKENS, HEAD_DIM), (PROMPT_TOKENS, HEADS)
    q, k, weights = (torch.randint(-2, 3, shape, generator=generator).float() for shape in shapes)
    runs = {chunk_size: prefill(q, k, weights, chunk_size) for chunk_size in CHUNK_SIZES}
    whole = runs[PROMPT_TOKENS][0]
    print("chunk  steps  pairs in the largest step  tokens whose keys changed")
    changed = {}
    for chunk_size, steps in runs.items():
        visible_keys = torch.arange(1, PROMPT_TOKENS + 1).split(chunk_size)
        pairs = max(int(step.sum()) for step in visible_keys)
        changed[chunk_size] = int((torch.cat(steps) != whole).any(dim=1).sum())
        print(f"{chunk_size:5}  {len(steps):5}  {pairs:25,}  {changed[chunk_size]:25}")
    return int(any(changed.values()))


if __name__ == "__main__":
    sys.exit(main())
