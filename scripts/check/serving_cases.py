"""What a server relies on: any mix of requests, replay, a budget, and no compiles."""

import itertools

import torch

from dsa_indexer import Plan
from dsa_indexer.hpu import gaudi
from dsa_indexer.scripts.check import sharing
from dsa_indexer.scripts.check.subject import NotApplicable, Subject
from dsa_indexer.scripts.support import verify
from dsa_indexer.scripts.support.memory import peak_scratch
from dsa_indexer.scripts.support.scene import PLAN_KINDS, Scene
from dsa_indexer.scripts.support.verify import require
from dsa_indexer.warmup import warm_up


def mixed_steps(subject: Subject) -> None:
    scene = Scene(subject.indexer(topk=32), [700, 0, 2500, 40, 900, 31]).fill()
    chunk = subject.sized(300, 300, 7)
    for kind in ("host", "device"):
        scene.check_step(kind, [1, 0, chunk, subject.sized(40, 40, 10), 0, 1], spare=5)
    scene.check_step("blocks", [1, 0, 1, 1, 1, 1], spare=3)
    scene.check_step("host", [0] * 6, spare=2)


def speculative_decoding(subject: Subject) -> None:
    indexer = subject.indexer(topk=4, num_speculative_tokens=2)
    for seq_lens, query_lens, visible in (([10], [3], [8, 9, 10]), ([5, 0], [2, 2], [4, 5, 0, 0])):
        scene = Scene(indexer, seq_lens).fill()
        for kind in PLAN_KINDS:
            planned = scene.plan(kind, query_lens).visible.cpu()[: len(visible)].tolist()
            require(planned == visible, f"expected {visible} visible keys in a {kind} plan, got {planned}")
            scene.check_step(kind, query_lens)


def reruns_give_the_same_bits(subject: Subject) -> None:
    scene = Scene(subject.indexer(topk=32), [5000, 1200]).fill()
    plan = scene.plan("host", [subject.sized(200, 20, 2), 1])
    inputs = plan, *scene.queries(plan.padded_tokens), scene.cache
    for method in (scene.indexer.select, scene.indexer.scores):
        first = method(*inputs).cpu()
        for _ in range(subject.sized(20, 3, 1)):
            require(torch.equal(method(*inputs).cpu(), first), f"{method.__name__} gave other bits on a rerun")


def graph_replay(subject: Subject) -> None:
    """Four requests are captured and one longer request replayed: planned inside the graph, then refreshed outside."""
    indexer = subject.indexer(topk=32)
    scene = Scene(indexer, [3000, 400, 500, 600]).fill()
    q, weights = scene.queries(8)
    table, starts, lengths = scene.table.to(subject.device), scene.on_device([0] * 5), scene.on_device([0] * 4)

    def plan(out: Plan | None = None) -> Plan:
        return indexer.plan_from_device(
            starts, lengths, table, num_tokens=8, max_query_len=3, max_seq_len=3000, out=out
        )

    def set_lengths(query_lens: list[int], seq_lens: list[int]) -> None:
        starts.copy_(scene.on_device([0, *itertools.accumulate(query_lens)]))
        lengths.copy_(scene.on_device(seq_lens))
        plan(out=kept)

    kept = plan()
    for planner in (plan, lambda: kept):
        set_lengths([2, 2, 2, 2], [300, 400, 500, 600])
        replay = subject.captured(lambda: indexer.select(planner(), q, weights, scene.cache))  # noqa: B023
        clutter = [torch.full((size,), 7, device=subject.device) for size in (64, 4096, 1 << 20)]
        set_lengths([3, 0, 0, 0], [3000, 0, 0, 0])
        indices = replay()
        for row in range(3):
            verify.check_random_row(indexer, q[row], weights[row], scene.keys[0].first(2998 + row), indices[row])
        require((indices.cpu()[3:] == -1).all(), "the replay left old results in its padding rows")
        require(all((tensor.cpu() == 7).all() for tensor in clutter), "the replay wrote to memory it no longer owns")
        if not gaudi.drives(subject.device):  # there the caller's compiler may round otherwise
            scene.check(kept, [3, 0, 0, 0], q, weights, indices)


def replay_follows_the_sharing(subject: Subject) -> None:
    """A graph is captured while nothing is shared. Between its replays, requests come to share pages in other ways."""
    scenes = sharing.batches(subject)
    first = scenes["nothing shared"]
    indexer, requests = first.indexer, len(first.seq_lens)
    bounds = 2 * requests, sharing.DECODE_TOKENS, max(first.seq_lens)
    q, weights = sharing.queries(first, bounds[0])
    table, lengths = first.table.clone().to(subject.device), first.on_device(first.seq_lens)
    starts = first.on_device(range(requests + 1))
    kept = indexer.plan_from_device(starts, lengths, table, *bounds)

    def planned_inside() -> torch.Tensor:
        return indexer.select(indexer.plan_from_device(starts, lengths, table, *bounds), q, weights, first.cache)

    replays = {"a refreshed plan": subject.captured(lambda: indexer.select(kept, q, weights, first.cache))}
    if subject.device.type != "cpu":  # which has no graphs
        replays["a captured plan"] = subject.captured(planned_inside)
    steps = [("nested prefixes", (1,)), ("no prefixes", (2, 1, 0)), ("one prompt", (2,)), ("nothing shared", (1, 0, 3))]
    for name, tokens in subject.sized(steps, steps, steps[:2]):
        scene = scenes[name]
        query_lens = sharing.in_turn(scene, *tokens)
        table.copy_(scene.table)
        starts.copy_(scene.on_device([0, *itertools.accumulate(query_lens)]))
        indexer.plan_from_device(starts, lengths, table, *bounds, out=kept)
        promised = subject.backend in sharing.PROMISE_THE_SAME_BITS
        alone = sharing.alone(scene, query_lens, q, weights) if promised else None
        for what, replay in replays.items():
            indices = replay().cpu()
            require((indices[sum(query_lens) :] == -1).all(), f"{name}, in {what}: padding rows must be -1")
            if alone is not None:
                sharing.require_same(indices, alone.indices, f"{name}, in {what}")
                continue
            for row, (request, seen) in enumerate(scene.rows(query_lens)):
                verify.check_random_row(indexer, q[row], weights[row], scene.keys[request].first(seen), indices[row])


def memory_stays_in_budget(subject: Subject) -> None:
    if subject.backend == "reference":
        raise NotApplicable("the reference keeps no budget")
    rows, keys = subject.sized(256, 64, 4), 65536
    geometry = {"max_model_len": keys, **subject.sized({"num_heads": 64, "head_dim": 128}, {}, {})}
    roomy, tight = (subject.indexer(max_scratch_mb=size, **geometry) for size in (512, 8))
    # Small whole numbers score exactly whatever the tiles, so the two budgets must agree.
    scene = Scene(roomy, [keys])
    scene.fill([scene.random(keys, roomy.config.head_dim).round().clamp(-1, 1)])
    q, weights = (tensor.round().clamp(-1, 1) for tensor in scene.queries(rows))
    expected = roomy.select(scene.plan("host", [rows]), q, weights, scene.cache)
    out = torch.empty_like(expected)

    def select(context: int) -> None:
        tight.select(tight.plan([rows], [context], scene.table), q, weights, scene.cache, out=out)

    plan = tight.plan([rows], [keys], scene.table)
    select(keys)
    peak = peak_scratch(tight, lambda: tight.select(plan, q, weights, scene.cache, out=out))
    require(peak <= 8 << 20, f"select took {peak / 2**20:.2f} MiB of a budget of 8")
    require(torch.equal(out.cpu(), expected.cpu()), "the indices depend on the budget")
    if subject.device.type == "cuda":
        reserved = []
        for chunk in range(64):
            select((chunk + 1) * keys // 64)
            reserved.append(torch.cuda.memory_reserved(subject.device))
        require(reserved[-1] - reserved[0] <= 8 << 20, f"reserved memory grew from {reserved[0]} to {reserved[-1]}")


def cost_ignores_the_model_length(subject: Subject) -> None:
    costs = []
    for limit in (16384, 1 << 20):
        scene = Scene(subject.indexer(max_model_len=limit), [8000]).fill()
        scene.check_step("host", [1])
        plan = scene.plan("host", [1])
        if subject.backend == "cuda":  # its kernels score no padding, but their grids follow the launch's keys
            costs.append(sum(launch.keys for launch in plan.schedule.launches))
        else:
            costs.append(scene.indexer.runtime.scored_pairs(plan))
    require(costs[1] <= 1.5 * costs[0], f"a decode costs {costs[1] / costs[0]:.2f} times as much under a 1M limit")


def nothing_compiles_after_warmup(subject: Subject) -> None:
    indexer = subject.indexer(num_heads=2 * subject.heads, max_model_len=12288, max_num_seqs=2)
    if not indexer.runtime.traits.compiles:
        raise NotApplicable("nothing is compiled here")
    scene = Scene(indexer, [12288])
    warm_up(indexer, scene.cache, progress=False)
    steps = list(itertools.product((1, 16, 17, 5965), repeat=2))
    plans = [indexer.plan([rows], [offset + rows], scene.table) for rows, offset in steps]
    inputs = {
        rows: (scene.random(rows, subject.dim), *scene.queries(rows)) for rows in {plan.padded_tokens for plan in plans}
    }
    indexer.runtime.platform.synchronize()
    warmed = indexer.runtime.traits.compilations()
    for rows, offset in steps:
        plan = indexer.plan([rows], [offset + rows], scene.table)
        k, q, weights = inputs[plan.padded_tokens]
        indexer.store(plan, k, scene.cache)
        indexer.to_slots(plan, indexer.select(plan, q, weights, scene.cache))
        indexer.runtime.platform.synchronize()
        compiled = indexer.runtime.traits.compilations() - warmed
        require(compiled == 0, f"{rows} tokens at offset {offset} compiled {compiled} times")


CASES = (
    mixed_steps,
    speculative_decoding,
    reruns_give_the_same_bits,
    graph_replay,
    replay_follows_the_sharing,
    memory_stays_in_budget,
    cost_ignores_the_model_length,
    nothing_compiles_after_warmup,
)
