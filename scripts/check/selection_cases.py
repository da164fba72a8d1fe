"""Selection is exact: planted scores, and no tolerance."""

import torch

from dsa_indexer.scripts.check.subject import Subject
from dsa_indexer.scripts.support.scene import PLAN_KINDS, Scene, require_row
from dsa_indexer.scripts.support.verify import require

NAN, INF = torch.nan, torch.inf
K = 2048


def clustered_scores(subject: Subject) -> None:
    for length in (20000, 4097, 16385):
        scores = 1 + torch.arange(length) * 2.0**-23
        subject.expect(scores, K, range(length - K, length))
        order = torch.randperm(length, generator=torch.Generator().manual_seed(length))
        subject.expect(scores[order], K, (order >= length - K).nonzero().flatten().tolist())


def ties_go_to_lower_positions(subject: Subject) -> None:
    for length in (8192, 24000):
        scores = torch.zeros(length)
        scores[-100:] = 1
        scores[1:-100:2] = -0.0
        expected = [*range(K - 100), *range(length - 100, length)]
        subject.expect(scores, K, expected)
        scene = subject.plant([torch.ones(5000), scores, -torch.arange(3000), scores], K)
        for kind in PLAN_KINDS:
            indices = scene.indexer.select(scene.plan(kind, [1] * 4), *subject.unit_queries(4), scene.cache).cpu()
            for row, wanted in enumerate((range(K), expected, range(K), expected)):
                require_row(indices[row], wanted, f"row {row} of a {kind} plan")


def output_ascends(subject: Subject) -> None:
    subject.expect(torch.tensor([5.0, 9, 1, 7]), 3, [0, 1, 3])


def a_sample_would_mislead(subject: Subject) -> None:
    position = torch.arange(32768)
    sampled = position % 16 == 0
    subject.expect(sampled * 1e6 + position, K, position[sampled].tolist())
    subject.expect(~sampled * 1e6 + position, K, position[~sampled][-K:].tolist())


def nan_and_infinity(subject: Subject) -> None:
    subject.expect(torch.tensor([NAN, 2, INF, NAN, -1]), 4, [1, 2, 4])
    subject.expect(torch.full((5,), NAN), 4, [])
    subject.expect(torch.tensor([NAN, 1, NAN]), 4, [0, 1, 2])  # a row of at most k keys is not scored
    subject.expect(torch.full((20000,), NAN), K, [])
    # Whole groups of NaN must not crowd out keys that score -inf.
    scores = torch.full((30000,), NAN)
    scores[20000::3] = -INF
    scores[7], scores[29999] = INF, -3e38
    subject.expect(scores, K, [7, *range(20000, 20000 + 3 * (K - 2), 3), 29999])
    subject.expect(scores[:20010], K, [7, 20000, 20003, 20006, 20009])


def stale_scores_stay_out(subject: Subject) -> None:
    earlier = subject.plant([torch.full((1024,), 1e30)] * 2, 4)
    earlier.indexer.select(earlier.plan("host", [1, 1]), *subject.unit_queries(2), earlier.cache)
    scene = subject.plant([torch.arange(1000), -torch.arange(1000)], 4)
    indices = scene.indexer.select(scene.plan("host", [1, 1]), *subject.unit_queries(2), scene.cache).cpu()
    require_row(indices[0], range(996, 1000), "rising scores")
    require_row(indices[1], range(4), "falling scores")


def strided_tensors(subject: Subject) -> None:
    indexer = subject.indexer(topk=4)
    scene = Scene(indexer, [1000, 1000]).fill()
    q, weights = scene.queries(2)
    expected = indexer.select(scene.plan("host", [1, 1]), q, weights, scene.cache).cpu()

    def spread(tensor: torch.Tensor, filler: float) -> torch.Tensor:
        buffer = tensor.new_full([2 * size + 1 for size in tensor.shape], filler)
        return buffer[(slice(1, None, 2),) * tensor.ndim].copy_(tensor)

    buffer = torch.full((5, 13), 7, dtype=torch.int32, device=subject.device)
    plan = indexer.plan([1, 1], [1000, 1000], spread(scene.table, -5))
    indexer.select(plan, spread(q, 1e30), spread(weights, 1e30), scene.cache, out=buffer[1:, 1::2])
    wanted = torch.full((5, 13), 7, dtype=torch.int32)
    wanted[1:3, 1:9:2] = expected
    require(torch.equal(buffer.cpu(), wanted), f"expected {wanted.tolist()} in `out`, got {buffer.tolist()}")


CASES = (
    clustered_scores,
    ties_go_to_lower_positions,
    output_ascends,
    a_sample_would_mislead,
    nan_and_infinity,
    stale_scores_stay_out,
    strided_tensors,
)
