"""LongCat's first and recent keys, and DeepSeek V4.1's candidate blocks: planted scores first, then random steps."""

from collections.abc import Sequence
from typing import Any

import torch

from dsa_indexer import Indexer, Plan, reference
from dsa_indexer.families.candidate_blocks import candidate_blocks
from dsa_indexer.scripts.check.subject import NotApplicable, Subject
from dsa_indexer.scripts.support.memory import peak_scratch
from dsa_indexer.scripts.support.scene import PLAN_KINDS, Scene, require_row
from dsa_indexer.scripts.support.verify import RANDOM_ROW_TOLERANCE, require
from dsa_indexer.warmup import warm_up

NAN, INF = torch.nan, torch.inf
Fields = dict[str, Any]
LONGCAT: Fields = {"topk": 2048, "first_keys": 16, "recent_keys": 1024}
SMALL_LONGCAT: Fields = {"topk": 6, "first_keys": 2, "recent_keys": 2}
V41: Fields = {"topk": 512, "candidate_block_size": 8, "candidate_topk_blocks": 2048}
SMALL_V41: Fields = {"topk": 6, "candidate_block_size": 4, "candidate_topk_blocks": 3}


def first_and_recent_keys_always_count(subject: Subject) -> None:
    length = subject.sized(20000, 20000, 300)
    ends = [length - 2, length - 1]
    rows = [
        (_row(length, 1, {0: -INF, 1: NAN, 70: 2, 200: 3, length - 2: NAN, length - 1: -5}), [0, 1, 70, 200, *ends]),
        (_row(length, INF, {0: 0, length - 1: 0}), [0, 1, 2, 3, *ends]),
        (_row(length, NAN, {99: -INF}), [0, 1, 99, *ends]),
        (_row(7, 0, {2: -1}), [0, 1, 3, 4, 5, 6]),
        (_row(3, NAN, {}), [0, 1, 2]),
    ]
    scene = _plant(subject, [scores for scores, _ in rows], SMALL_LONGCAT)
    for kind in PLAN_KINDS:
        _expect(subject, scene, kind, rows)


def blocks_rank_by_their_best_key(subject: Subject) -> None:
    length = subject.sized(20001, 20001, 301)
    newest = length // 4
    rows = [
        (_row(length, 5, {40: -9, 41: -9, 42: -9, 43: 6, 203: 7, length - 1: -INF}), [10, 50, newest]),
        (_row(length, -0.0, {100: 0.0, 250: 1}), [0, 62, newest]),
        (_row(length - 1, INF, {length - 2: 0}), [0, 1, newest - 1]),
        (_row(length, NAN, {81: -1}), [0, 20, newest]),
        (_row(12, NAN, {}), [0, 1, 2]),
        (_row(5, 0, {}), [0, 1]),
    ]
    scene = _plant(subject, [scores for scores, _ in rows], SMALL_V41)
    unrestricted = [(scores, reference.top_positions(scores, 6).tolist()) for scores, _ in rows]
    for kind in PLAN_KINDS:
        blocks = scene.on_device([7] * 3 * (len(rows) + 2)).view(-1, 3)
        _expect(subject, scene, kind, unrestricted, candidates_out=blocks)
        for row, expected in enumerate([*(listed for _, listed in rows), [], [7] * 3]):
            require_row(blocks[row].cpu(), expected, f"the blocks of row {row} of a {kind} plan")


def later_layers_see_only_candidates(subject: Subject) -> None:
    length = subject.sized(20001, 20001, 301)
    newest, rising = length // 4, torch.arange(length).float()
    rows = [
        (rising, [3, 50, newest], [15, 200, 201, 202, 203, length - 1]),
        (torch.zeros(length), [1, 16, 17], [4, 5, 6, 7, 64, 65]),
        (_row(length, INF, {8: NAN, 9: -INF, 10: NAN, 80: NAN}), [2, 20, -1], [9, 11, 81, 82, 83]),
        (_row(length, NAN, {}), [9, newest, -1], [36, 37, 38, 39, length - 1]),  # too few to be scored
        (rising, [-1, -1, -1], []),
        (rising[:11], [0, 2, -1], [1, 2, 3, 8, 9, 10]),
        (rising[:6], [1, -1, -1], [0, 1, 2, 3, 4, 5]),  # a row within topk ignores its list
    ]
    scene = _plant(subject, [scores for scores, _, _ in rows], SMALL_V41)
    blocks = scene.on_device([block for _, listed, _ in rows for block in listed] + [0, 1, 2]).view(-1, 3)
    for kind in PLAN_KINDS:
        _expect(subject, scene, kind, [(scores, expected) for scores, _, expected in rows], candidates=blocks)


def a_bad_list_spoils_only_its_own_row(subject: Subject) -> None:
    bad = [[2**31 - 1, -(2**31), 2**29], [70, 5, 5], [-1, 74, 75], [2**24, 2**26, 2**28]]
    scene = _plant(subject, [torch.arange(298)] * (len(bad) + 1), SMALL_V41)
    blocks = scene.on_device([block for listed in (*bad, [0, 1, 2]) for block in listed]).view(-1, 3)
    for kind in PLAN_KINDS:
        plan = scene.plan(kind, [1] * len(blocks))
        queries = subject.unit_queries(len(blocks))
        indices = scene.indexer.select(plan, *queries, scene.cache, candidates=blocks).cpu()
        require_row(indices[-1], range(6, 12), f"the row with a sound list, in a {kind} plan")


def steps_with_first_and_recent_keys(subject: Subject) -> None:
    fields, lengths = subject.sized((LONGCAT, [30000, 2060]), (LONGCAT, [20000, 2060]), (SMALL_LONGCAT, [150, 8]))
    scene = Scene(subject.indexer(**fields), [*lengths, 1]).fill()
    for kind in PLAN_KINDS:
        check_rules(scene, kind, [1, 1, 1] if kind == "blocks" else [subject.sized(300, 5, 2), lengths[1] % 32, 1])


def steps_with_candidates(subject: Subject) -> None:
    medium = {**V41, "candidate_topk_blocks": 128}
    fields, lengths = subject.sized((V41, [32001, 16390, 520]), (medium, [5001, 1030, 520]), (SMALL_V41, [151, 14, 8]))
    scene = Scene(subject.indexer(**fields), [*lengths, 1]).fill()
    rows = subject.sized([300, 20, 20, 1], [5, 9, 12, 1], [2, 3, 3, 1])
    for kind in PLAN_KINDS:
        check_rules(scene, kind, [1] * 4 if kind == "blocks" else rows)


def candidates_with_compression_and_head_groups(subject: Subject) -> None:
    scene = Scene(subject.indexer(**SMALL_V41, compress_ratio=2, head_groups=2), [151, 27, 1]).fill()
    check_rules(scene, "host", [3, 1, 1])


def candidates_stay_in_budget(subject: Subject) -> None:
    if subject.backend == "reference":
        raise NotApplicable("the reference keeps no budget")
    fields, rows, length = subject.sized((V41, 512, 32768), (V41, 8, 32768), (SMALL_V41, 3, 300))
    indexer = subject.indexer(**fields, max_scratch_mb=8)
    scene = Scene(indexer, [length])
    plan, (q, weights) = scene.plan("host", [rows]), scene.queries(rows)
    blocks = _new_lists(indexer, rows)
    out = indexer.select(plan, q, weights, scene.cache)

    def both() -> None:
        indexer.select(plan, q, weights, scene.cache, out, candidates_out=blocks)
        indexer.select(plan, q, weights, scene.cache, out, candidates=blocks)

    peak = peak_scratch(indexer, both)
    require(peak <= 8 << 20, f"select took {peak / 2**20:.2f} MiB of a budget of 8")


def candidates_compile_nothing_after_warmup(subject: Subject) -> None:
    fields, length = subject.sized((V41, 32768), (SMALL_V41, 2048), (SMALL_V41, 2048))
    limits = {"max_model_len": length, "max_num_batched_tokens": 2, "max_num_seqs": 1}
    indexer = subject.indexer(**fields, **limits)
    traits = indexer.runtime.traits
    if not traits.compiles:
        raise NotApplicable("nothing is compiled here")
    scene = Scene(indexer, [length])
    inputs = [(*scene.queries(rows), _new_lists(indexer, rows)) for rows in (1, 2)]
    warm_up(indexer, scene.cache, progress=False)
    warmed = traits.compilations()
    for q, weights, blocks in inputs:
        for context in (5, 700, length // 2 + 1, length):
            plan = indexer.plan([len(q)], [context], scene.table)
            indexer.select(plan, q, weights, scene.cache, candidates_out=blocks)
            indexer.select(plan, q, weights, scene.cache, candidates=blocks)
    indexer.runtime.platform.synchronize()
    require(traits.compilations() == warmed, f"{traits.compilations() - warmed} compilations after warmup")


def check_rules(scene: Scene, kind: str, query_lens: Sequence[int], spare: int = 1) -> None:
    """Each kind of layer must give exactly what the reference's rules make of the back end's own scores."""
    indexer, plan = scene.indexer, scene.plan(kind, query_lens, spare)
    rows = plan.padded_tokens
    if indexer.config.candidate_topk_blocks is None:
        _check_layer(scene, plan, *scene.queries(rows))
        return
    blocks = _new_lists(indexer, rows)
    scores = _check_layer(scene, plan, *scene.queries(rows), candidates_out=blocks)
    for row, visible, (own_scores, listed) in _each_row(plan, scores, blocks):
        expected = reference.top_blocks(indexer.config, own_scores[:visible])
        require_row(listed, expected.tolist(), f"the blocks of row {row} of {visible} keys")

    q, weights = scene.queries(rows)
    among = _check_layer(scene, plan, q, weights, candidates=blocks)
    whole = indexer.scores(plan, q, weights, scene.cache)
    block = torch.arange(whole.shape[-1]) // candidate_blocks(indexer.config).size
    for row, visible, (own_scores, expected, listed) in _each_row(plan, among, whole, blocks):
        if visible > indexer.config.topk:
            expected = expected.masked_fill(~torch.isin(block, listed), -INF)
        tolerance = 2 * RANDOM_ROW_TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max()) if visible else 0
        close = torch.allclose(own_scores, expected, 0, tolerance, equal_nan=True)
        require(close, f"row {row} of {visible} keys has other scores among its candidates than among all keys")


def _check_layer(
    scene: Scene, plan: Plan, q: torch.Tensor, weights: torch.Tensor, **role: torch.Tensor
) -> torch.Tensor:
    """Returns the scores that the layer ranks."""
    indexer, candidates = scene.indexer, role.get("candidates")
    scores = indexer.scores(plan, q, weights, scene.cache, candidates)
    indices = indexer.select(plan, q, weights, scene.cache, **role)
    kept = torch.zeros(indices.shape).to(indexer.device)
    again = indexer.select(plan, q, weights, scene.cache, scores_out=kept, **role)
    require(torch.equal(again.cpu(), indices.cpu()), "the indices depend on whether scores_out is given")
    lists = () if candidates is None else (candidates,)
    for row, visible, (own_scores, own, own_kept, *listed) in _each_row(plan, scores, indices, kept, *lists):
        expected = reference.selected_keys(indexer.config, own_scores[:visible], *listed)
        require_row(own, expected.tolist(), f"row {row} of {visible} keys")
        _require_scores(own_kept, own_scores[expected], f"row {row} of {visible} keys")
    return scores


def _each_row(plan: Plan, *tensors: torch.Tensor) -> list[tuple[int, int, list[torch.Tensor]]]:
    """Each row's number, its visible keys and its part of the tensors, once for each head group."""
    grouped = [tensor.cpu() if tensor.ndim == 3 else tensor.cpu()[:, None] for tensor in tensors]
    return [
        (row, visible, [tensor[row, group] for tensor in grouped])
        for row, visible in enumerate(plan.visible.tolist())
        for group in range(grouped[0].shape[1])
    ]


def _require_scores(kept: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    padded = torch.nn.functional.pad(expected, (0, len(kept) - len(expected)), value=-INF)
    require(torch.allclose(kept, padded, 0, 0, equal_nan=True), f"{what}: scores_out is not the selected keys' scores")


def _expect(
    subject: Subject, scene: Scene, kind: str, rows: Sequence[tuple[torch.Tensor, list[int]]], **role: torch.Tensor
) -> None:
    """Each request's planted scores must select its positions, with and without `scores_out`. A padding row follows."""
    plan, queries = scene.plan(kind, [1] * len(rows), spare=1), subject.unit_queries(len(rows) + 1)
    kept = torch.zeros((len(rows) + 1, scene.config.topk)).to(subject.device)
    for scores_out in (None, kept):
        indices = scene.indexer.select(plan, *queries, scene.cache, None, scores_out, **role).cpu()
        for row, (_, expected) in enumerate([*rows, (torch.zeros(0), [])]):
            require_row(indices[row], expected, f"row {row} of a {kind} plan")
    for row, (scores, expected) in enumerate([*rows, (torch.zeros(0), [])]):
        _require_scores(kept[row].cpu(), scores[expected], f"row {row} of a {kind} plan")


def _row(length: int, usual: float, others: dict[int, float]) -> torch.Tensor:
    scores = torch.full((length,), usual, dtype=torch.float32)
    for position, score in others.items():
        scores[position] = score
    return scores


def _new_lists(indexer: Indexer, rows: int) -> torch.Tensor:
    groups = () if indexer.config.head_groups is None else (indexer.config.head_groups,)
    return torch.zeros((rows, *groups, candidate_blocks(indexer.config).most), dtype=torch.int32).to(indexer.device)


def _plant(subject: Subject, rows: Sequence[torch.Tensor], fields: Fields) -> Scene:
    """As `Subject.plant`, under an indexer with these fields. Scenes of one seed have the same table."""
    indexer, planted = subject.indexer(**fields), subject.plant(rows, fields["topk"])
    return Scene(indexer, planted.seq_lens, cache=planted.cache)


CASES = (
    first_and_recent_keys_always_count,
    blocks_rank_by_their_best_key,
    later_layers_see_only_candidates,
    a_bad_list_spoils_only_its_own_row,
    steps_with_first_and_recent_keys,
    steps_with_candidates,
    candidates_with_compression_and_head_groups,
    candidates_stay_in_budget,
    candidates_compile_nothing_after_warmup,
)
