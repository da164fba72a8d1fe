"""Fills a folder with everything the indexer compiles (Gaudi's recipes, Triton's kernels or Inductor's graphs), so
that later processes start without compiling. With --verify it compiles nothing, and exits 1 if the folder is stale."""

import argparse
import json
import os
import shlex
import time
from typing import Any

from dsa_indexer import Indexer, IndexerConfig, checks
from dsa_indexer.scripts.support import options
from dsa_indexer.scripts.support.sizes import size
from dsa_indexer.sharding.lone_rank import LoneRank
from dsa_indexer.warmup import warm_up
from dsa_indexer.warmup.cache_dir import INDUCTOR_VARIABLE, DamagedManifest, WarmupCache, cache_environment
from dsa_indexer.warmup.facts import indexer_facts
from dsa_indexer.warmup.totals import totals_to_warm

PART = "indexer"
MAX_RANKS = 1024
CONFIG_FLAGS = {
    "--max-model-len": "max_model_len",
    "--chunk-size": "max_num_batched_tokens",
    "--max-num-seqs": "max_num_seqs",
    "--block-size": "block_size",
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache-dir", required=True, metavar="DIR", help="created if missing, and never wiped")
    parser.add_argument("--verify", action="store_true", help="name what makes the folder stale, if anything")
    options.add_model_options(parser)
    for flag, field in CONFIG_FLAGS.items():
        parser.add_argument(flag, dest=field, type=size, metavar="N", help=f"IndexerConfig's {field}")
    parser.add_argument(
        "--num-blocks", type=size, default=1, metavar="N", help="the cache's size, on which Gaudi's copies depend"
    )
    parser.add_argument(
        "--buckets", metavar="FILE|installed", help="also warm a bucket file's totals, or the installed vllm-gaudi's"
    )
    parser.add_argument(
        "--tensor-parallel-size",
        type=options.integer(1, MAX_RANKS),
        default=1,
        metavar="N",
        help="warm the shapes of one of N ranks that divide a step's rows, as a server's do (default: 1)",
    )
    options.add_device_options(parser)


def run(args: argparse.Namespace) -> int:
    folder = WarmupCache(args.cache_dir)
    environment = cache_environment(folder.directory)
    os.environ.update(environment)  # before the device starts, which is when Gaudi reads it
    given = {field: getattr(args, field) for field in CONFIG_FLAGS.values() if getattr(args, field) is not None}
    indexers = [_indexer(args, config) for config in options.make_configs(args, **given)]
    indexer = indexers[0]
    if indexer.backend == "hpu" and indexer.device.type != "hpu" and INDUCTOR_VARIABLE not in environment:
        raise ValueError(
            f"--cache-dir must have no space, quote or backslash for Inductor, got {str(folder.directory)!r}"
        )
    num_blocks = checks.integer("--num-blocks", args.num_blocks, 1)
    totals = totals_to_warm(indexer.config, args.buckets)
    facts = [indexer_facts(each, num_blocks, totals, folder.directory) for each in indexers]
    if args.verify:
        return _verify(folder, facts, args.json)

    seconds, new_files = 0.0, 0
    for each, own_facts in zip(indexers, facts, strict=True):
        cache = each.new_cache(num_blocks)
        with folder.filling(own_facts, PART):
            files, start = folder.compiled_files(), time.perf_counter()
            warm_up(each, cache, totals)
            seconds += time.perf_counter() - start
            new_files += len(folder.compiled_files() - files)
    graphs = sum(each.runtime.warmup(totals).graphs for each in indexers)
    if args.json:
        report = {"graphs": graphs, "seconds": round(seconds, 2), "new_files": new_files, "environment": environment}
        print(json.dumps({"reason": indexer.reason, **report}, indent=2))
        return 0
    outcome = f"{new_files} new files" if new_files else "all from the cache"
    print(f"{indexer.reason}\n{graphs} graphs in {seconds:.1f} s, {outcome}. To start from this cache:")
    print("\n".join(f"  export {name}={shlex.quote(value)}" for name, value in environment.items()))
    return 0


def _indexer(args: argparse.Namespace, config: IndexerConfig) -> Indexer:
    if options.device_and_backend(args)[1] == "hpu" and args.compile is None:
        args.compile = True  # off Gaudi the default is eager, which has nothing to cache
    ranks = args.tensor_parallel_size
    sharding = {"group": LoneRank(0, ranks), "shard": "rows"} if ranks > 1 else {}
    indexer = options.make_indexer(args, config, **sharding)
    if not indexer.runtime.traits.compiles:
        raise ValueError(f"there is nothing to cache, since nothing is compiled: {indexer.reason}")
    return indexer


def _verify(folder: WarmupCache, facts: list[dict[str, Any]], as_json: bool) -> int:
    try:
        stale = list(dict.fromkeys(line for each in facts for line in folder.staleness(each, PART)))
    except DamagedManifest as error:
        stale = [f"manifest: {error}; a run without --verify writes a new one"]
    if as_json:
        print(json.dumps({"fresh": not stale, "stale": stale}, indent=2))
    else:
        print("\n  ".join([f"{folder.directory} is {'stale:' if stale else 'fresh'}", *stale]))
    return 1 if stale else 0
