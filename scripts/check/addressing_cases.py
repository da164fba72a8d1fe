"""Keys are written to, and read from, the right places."""

import torch

from dsa_indexer import Cache, Indexer, reference
from dsa_indexer.checks import FP8
from dsa_indexer.scripts.check import sharing
from dsa_indexer.scripts.check.subject import Subject
from dsa_indexer.scripts.support import verify
from dsa_indexer.scripts.support.scene import PLAN_KINDS, Scene, require_row
from dsa_indexer.scripts.support.verify import require

MIB = 1 << 20


def _table(*blocks: int) -> torch.Tensor:
    return torch.tensor([blocks], dtype=torch.int32)


def _cache_of_mib_pages(subject: Subject, pages: int) -> tuple[Indexer, Cache]:
    """Left uninitialised, so that a CPU commits only the pages in use."""
    if subject.backend == "cuda":
        indexer = subject.indexer(topk=4)
        shape = (indexer.config.page_keys, indexer.config.head_dim + 4)
        memory = torch.empty((pages, MIB), dtype=torch.uint8, device=subject.device)
        return indexer, indexer.wrap_cache(memory[:, : indexer.config.page_bytes].unflatten(1, shape))
    dim = subject.default.config.head_dim
    indexer = subject.indexer(topk=4, block_size=MIB // dim, max_model_len=MIB // dim)
    keys = torch.empty((pages, MIB // dim, dim), dtype=FP8, device=subject.device)
    return indexer, indexer.wrap_cache(keys, torch.empty(keys.shape[:2], device=subject.device))


def pages_beyond_2_gib(subject: Subject) -> None:
    indexer, cache = _cache_of_mib_pages(subject, 2049)
    scene = Scene(indexer, [40, 40], cache=cache)
    scene.table = torch.tensor([[0], [2048]], dtype=torch.int32)
    scene.fill([scene.random(40, indexer.config.head_dim)] * 2).check_step("host", [1, 1])
    q, weights = (torch.cat((one, one)) for one in scene.queries(1))
    scores = indexer.scores(scene.plan("host", [1, 1]), q, weights, cache).cpu()
    require(torch.equal(scores[0], scores[1]), "identical keys in pages 0 and 2048 score differently")


def rows_beyond_2_gib(subject: Subject) -> None:
    indexer, rows = subject.indexer(topk=4), 513
    k = torch.randn(520, subject.dim, generator=torch.Generator().manual_seed(0))
    scene = Scene(indexer, [520, 520]).fill([k, k])
    q, weights = scene.queries(1, torch.float32)
    memory = torch.empty((rows, MIB), dtype=torch.float32, device=subject.device)
    far_q = memory[:, : q.numel()].unflatten(1, q.shape[1:]).copy_(q)
    far_out = memory.view(torch.int32)[:, -4:]
    # The rows between are padding, which is quick even in Triton's interpreter.
    table = scene.table[[0, 0, 1]]
    plan = indexer.plan([1, rows - 2, 1], [520, 0, 520], table)
    indices = indexer.select(plan, far_q, weights.repeat(rows, 1), scene.cache, out=far_out).cpu()
    verify.check_random_row(indexer, q[0], weights[0], scene.keys[0], indices[0])
    require_row(indices[-1], indices[0].tolist(), "the last of identical rows 4 MiB apart")


def page_sizes(subject: Subject) -> None:
    indexer = subject.indexer(topk=4, block_size=16)
    slots = indexer.to_slots(indexer.plan([1], [18], _table(2, 0)), torch.tensor([[17, 0]]).int().to(subject.device))
    require_row(slots[0].cpu(), [1, 32], "the slots of positions 17 and 0 under table [2, 0]")
    # Small whole numbers score exactly in any order of summation, so the selections must be identical.
    random = torch.Generator().manual_seed(0)
    shapes = (700, subject.dim), (1, subject.heads, subject.dim), (1, subject.heads)
    k, q, weights = (torch.randint(-2, 3, shape, generator=random).float() for shape in shapes)
    expected = reference.top_positions(reference.score(q[0], weights[0], k, torch.ones(700)), 32).tolist()
    for size in (1, 16, 64, 128, 256):
        scene = Scene(subject.indexer(topk=32, block_size=size), [700]).fill([k])
        inputs = q.to(subject.device), weights.to(subject.device), scene.cache
        require_row(scene.indexer.select(scene.plan("host", [1]), *inputs)[0].cpu(), expected, f"pages of {size}")


def writer_and_reader_agree(subject: Subject) -> None:
    indexer = subject.indexer(topk=32)
    scene = Scene(indexer, [130])
    magnitudes = 2.0 ** (torch.arange(130) - 65)
    scene.fill([scene.random(130, subject.dim, dtype=torch.float32).cpu() * magnitudes[:, None]])
    stored, expected = verify.stored_keys(scene.cache, scene.table[0], 130), scene.keys[0]
    require(torch.equal(stored.scales, expected.scales), "the stored scales are not the reference's")
    require(torch.equal(stored.values.float(), expected.values.float()), "the stored keys are not the reference's")
    for kind in PLAN_KINDS:
        scene.check_step(kind, [1])
    scene.check_step("host", [subject.sized(130, 130, 9)])


def compressed_keys(subject: Subject) -> None:
    for ratio, block_size in ((2, 64), (4, 256), (32, 64), (128, 256)):
        indexer = subject.indexer(topk=4, compress_ratio=ratio, block_size=block_size)
        scene = Scene(indexer, [9 * ratio + 1, ratio - 1, 21 * ratio]).fill()
        for kind in PLAN_KINDS:
            scene.check_step(kind, [3, 1, 1])


def shared_pages(subject: Subject) -> None:
    """Sharing pages with other requests changes no bit of a row, on the back ends that promise this."""
    scenes = sharing.batches(subject)
    chunk = subject.sized(70, 9, 4)  # a prefill on the prefix that others decode on
    steps = [  # with the kinds of plan, of which a slow back end takes the first
        ("nested prefixes", (1,), ("blocks", "host", "device")),
        ("no prefixes", (1,), ("device", "host", "blocks")),
        ("nested prefixes", (2, 1, 0, 0, 1, 3, 1), PLAN_KINDS),
        ("one prompt", (1, 0, chunk, 0, 2, 0, 0), ("host", "device")),
        *subject.sized([("no prefixes", (3, 2), PLAN_KINDS), ("one prompt", (2,), PLAN_KINDS)], [], []),
    ]
    for name, tokens, kinds in steps:
        scene = scenes[name]
        query_lens = sharing.in_turn(scene, *tokens)
        q, weights = sharing.queries(scene, sum(query_lens))
        promised = subject.backend in sharing.PROMISE_THE_SAME_BITS
        alone = sharing.alone(scene, query_lens, q, weights) if promised else None
        for kind in subject.sized(kinds, kinds, kinds[:1]):
            plan, what = scene.plan(kind, query_lens), f"{name}, in a {kind} plan of {query_lens} tokens"
            indices = scene.indexer.select(plan, q, weights, scene.cache)
            if alone is None or kind == kinds[0]:
                scene.check(plan, query_lens, q, weights, indices)
            if alone is not None:
                sharing.require_same(indices, alone.indices, what)
                sharing.require_same(sharing.select(scene, plan, q, weights).scores, alone.scores, f"scores of {what}")


def padding_stays_padding(subject: Subject) -> None:
    indexer = subject.indexer(topk=4, block_size=16)
    scene = Scene(indexer, [96]).fill()
    plan = indexer.plan([1], [3], _table(5))
    indices = indexer.select(plan, *scene.queries(1), scene.cache)
    require_row(indexer.to_slots(plan, indices)[0].cpu(), [80, 81, 82], "three keys in block 5")

    for cache in (
        scene.cache,
        indexer.wrap_cache(scene.cache.keys, scene.cache.scales),
    ):  # with a pad block, and without
        for slots, changed in (([7, -1, -1, -1], [7]), ([-1] * 4, [])):
            before = cache.keys.cpu().float()
            indexer.store(indexer.plan([4], [4], _table(0), slot_mapping=slots), scene.random(6, subject.dim), cache)
            differs = (cache.keys.cpu().float() != before)[: cache.num_blocks].any(2).flatten().nonzero().flatten()
            require(differs.tolist() == changed, f"writing to slots {slots} changed slots {differs.tolist()}")


CASES = (
    pages_beyond_2_gib,
    rows_beyond_2_gib,
    page_sizes,
    writer_and_reader_agree,
    compressed_keys,
    shared_pages,
    padding_stays_padding,
)
