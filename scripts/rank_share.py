"""Times one rank's share of `select` on one device, beside a single card's. Nothing is sent: a rank's own tensor
stands in for the others'. So the speedups are projections, from a link speed that you give."""

import argparse
import functools
import json
from collections.abc import Sequence
from typing import Any

import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.config import MAX_STEP_TOKENS, max_blocks
from dsa_indexer.scripts.support import options, timing
from dsa_indexer.scripts.support.sizes import size
from dsa_indexer.sharding.lone_rank import LoneRank
from dsa_indexer.sharding.options import NEED_WHOLE_ROWS, SHARDS

COLLECTIVE_SECONDS = 20e-6


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m dsa_indexer.scripts.rank_share", description=__doc__)
    options.add_model_options(parser)
    parser.add_argument("--ranks", type=options.integer(2, 1024), default=8, metavar="N", help="default: 8")
    parser.add_argument("--context", type=size, default=131072, metavar="N", help="tokens in a request (default: 128K)")
    parser.add_argument(
        "--chunk-size", type=options.size_up_to(MAX_STEP_TOKENS), default=8192, metavar="N", help="default: 8192"
    )
    parser.add_argument("--decodes", type=options.integer(1, 1024), default=32, metavar="N", help="default: 32")
    parser.add_argument(
        "--link-gb-s", type=options.integer(1, 10**6), default=300, metavar="N", help="a rank's intake (default: 300)"
    )
    options.add_device_options(parser)
    args = parser.parse_args(argv)
    try:
        limits = {"max_model_len": args.context, "max_num_seqs": args.decodes}
        config = options.make_configs(args, max_num_batched_tokens=max(args.chunk_size, args.decodes), **limits)[0]
        results = _measure(args, config)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        parser.error(str(error))
    if args.json:
        print(json.dumps(results, indent=2))
        return
    print("| Step | Shard | One card, us | Slower of two ranks, us | Received, MB | Projected speedup |")
    print("|---|---|---|---|---|---|")
    for row in results:
        print("| {step} | {shard} | {one_card_us} | {rank_us} | {received_mb} | {projected_speedup} |".format(**row))


def _measure(args: argparse.Namespace, config: IndexerConfig) -> list[dict[str, Any]]:
    single = options.make_indexer(args, config)
    table = torch.randperm(args.decodes * max_blocks(config)).int().view(args.decodes, -1)
    cache = single.new_cache(table.numel())
    for tensor in cache.tensors:  # keys, then any scales
        for part in tensor.split(4096):
            values = torch.randn(part.shape, device=single.device)
            part.copy_(values if part.ndim == 3 else values.abs())
    rows = max(single.runtime.traits.padding.tokens(config.max_num_batched_tokens), config.max_num_batched_tokens)
    q = torch.randn((rows, config.num_heads, config.head_dim), dtype=torch.bfloat16, device=single.device)
    weights = torch.randn((rows, config.num_heads), device=single.device)

    def seconds(indexer: Indexer, query_lens: list[int], ranks: LoneRank) -> float:
        plan = indexer.plan(query_lens, [args.context] * len(query_lens), table)
        select = functools.partial(indexer.select, plan, q[: plan.padded_tokens], weights[: plan.padded_tokens], cache)
        taken = timing.median_seconds(indexer, select)
        ranks.collectives = ranks.received_bytes = 0
        select()
        return taken

    needs_whole_rows = any(getattr(config, name) for name in NEED_WHOLE_ROWS)
    results = []
    for step, query_lens, shards in (
        (f"prefill {args.chunk_size} at {args.context}", [args.chunk_size], SHARDS),
        (f"decode {args.decodes} at {args.context}", [1] * args.decodes, ("keys", "prefill")),
    ):
        whole = seconds(single, query_lens, LoneRank(0, 1))
        for shard in shards:
            if needs_whole_rows and shard.endswith("keys"):
                continue
            times = []
            for rank in (0, args.ranks - 1):
                ranks = LoneRank(rank, args.ranks)
                settings = {"compile": args.compile, "emulate_fp8": args.emulate_fp8, "share_scratch_with": single}
                indexer = Indexer(config, args.device, args.backend, group=ranks, shard=shard, **settings)
                times.append(seconds(indexer, query_lens, ranks))
            link = ranks.received_bytes / (args.link_gb_s * 1e9) + ranks.collectives * COLLECTIVE_SECONDS
            results.append(
                {
                    "step": step,
                    "shard": shard,
                    "one_card_us": round(whole * 1e6),
                    "rank_us": round(max(times) * 1e6),
                    "received_mb": round(ranks.received_bytes / 1e6, 1),
                    "projected_speedup": round(whole / (max(times) + link), 2),
                }
            )
    return results


if __name__ == "__main__":
    main()
