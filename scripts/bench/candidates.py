"""`bench --suite candidates`: times DeepSeek V4.1's source layer and a later layer beside an unrestricted one."""

import argparse
import dataclasses
import functools
import json

import torch

from dsa_indexer.scripts.bench import serving, shapes
from dsa_indexer.scripts.bench.contest import Call, Result
from dsa_indexer.scripts.bench.output import printer, table_row
from dsa_indexer.scripts.bench.shapes import K
from dsa_indexer.scripts.bench.workloads import Workload
from dsa_indexer.scripts.support import options, verify
from dsa_indexer.scripts.support.environment import describe_environment
from dsa_indexer.scripts.support.verify import require

HEADS, TOPK, BLOCK_KEYS, BLOCKS = (32,), 512, 8, 2048  # V4.1's
SHAPES = (shapes.decode(32, 1, 128 * K), shapes.prefill(4 * K, 128 * K))
CPU_SHAPES = (shapes.decode(2, 1, 32 * K), shapes.prefill(4, 32 * K))
LAYERS = {"unrestricted": None, "source": "candidates_out", "later": "candidates"}  # and their argument of `select`


def run(args: argparse.Namespace) -> int:
    probe = options.make_indexer(args, shapes.decode(1, 1, 1).config(max(args.heads or HEADS)))
    every = CPU_SHAPES if probe.device.type == "cpu" else SHAPES
    if not (chosen := [shape._replace(topk=TOPK) for shape in every if args.only in shape.name]):
        raise ValueError(
            f"--only must be part of a shape's name in --suite, such as {every[0].name!r}; got {args.only!r}"
        )
    environment, method = describe_environment(probe), serving.method(probe)
    show = printer(args)
    show(*(f"{key}: {value}" for key, value in environment.items()), f"method: {method}", sep="\n")
    show("", table_row("microseconds", "heads", LAYERS), sep="\n")
    results: list[Result] = []
    for heads in args.heads or HEADS:
        for shape in chosen:
            config = dataclasses.replace(
                shape.config(heads), candidate_block_size=BLOCK_KEYS, candidate_topk_blocks=BLOCKS
            )
            times = _measure(Workload(options.make_indexer(args, config), shape))
            results.append({"suite": "candidates", "shape": shape.name, "heads": heads, "microseconds": times})
            show(table_row(shape.name, heads, times.values()))
    if args.json:
        print(json.dumps({"environment": environment, "method": method, "results": results}, indent=2))
    return 0


def _measure(work: Workload) -> dict[str, float]:
    indexer, plan = work.indexer, work.scene.plan("host", work.shape.query_lens)
    blocks = torch.empty((work.rows, BLOCKS), dtype=torch.int32, device=indexer.device)

    def layers(argument: str | None) -> list[Call]:
        role, out = {argument: blocks} if argument else {}, work.new_out()
        return [
            functools.partial(indexer.select, plan, work.q, work.weights, each, out, **role) for each in work.caches
        ]

    calls = {name: layers(argument) for name, argument in LAYERS.items()}
    unrestricted, source, later = (own[-1]() for own in calls.values())
    work.check(unrestricted, ordered=True)
    require(torch.equal(source, unrestricted), "the source layer's selection is not the unrestricted one")
    for row in (0, work.rows - 1):
        _check_row(work, row, blocks[row].cpu().long(), later[row].cpu().long())
    seconds = serving.layer_seconds(indexer, list(calls.values()))
    return {name: round(1e6 * each, 1) for name, each in zip(calls, seconds, strict=True)}


def _check_row(work: Workload, row: int, blocks: torch.Tensor, selected: torch.Tensor) -> None:
    """Holds a full list, and the later layer's selection from it, against FP64."""
    request, seen = work.scene.rows(work.shape.query_lens)[row]
    inputs, keys = (work.indexer, work.q[row], work.weights[row]), work.scene.stored_keys(request).first(seen)
    scores = verify.true_scores(*inputs, keys)[0]
    best = torch.nn.functional.pad(scores, (0, -seen % BLOCK_KEYS), value=-torch.inf).view(-1, BLOCK_KEYS).amax(1)
    ordered = blocks[0] >= 0 and (blocks.diff() > 0).all() and blocks[-1] == len(best) - 1
    require(ordered, f"the list of row {row} does not ascend to its newest block")
    shortfall = best.index_fill(0, blocks, -torch.inf).max() - best[blocks[:-1]].min()
    require(shortfall <= 2 * verify.RANDOM_ROW_TOLERANCE * scores.abs().max(), f"row {row} leaves out a better block")

    positions = torch.isin(torch.arange(seen) // BLOCK_KEYS, blocks).nonzero().flatten()
    require(torch.isin(selected, positions).all(), f"row {row} selects a key that is no candidate")
    candidates = verify.Keys(keys.values[positions], keys.scales[positions])
    verify.check_random_row(*inputs, candidates, torch.searchsorted(positions, selected))
