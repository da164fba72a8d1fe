"""Scores follow the formula, within the contract's error."""

import torch

from dsa_indexer.checks import FP8
from dsa_indexer.scripts.check.subject import Subject
from dsa_indexer.scripts.support.scene import Scene, require_row
from dsa_indexer.scripts.support.verify import require


def _score_by_hand(subject: Subject, keys: list[list[float]], weights: list[float]) -> tuple[list[float], torch.Tensor]:
    """Scores and the best position when head h's query is the h-th unit vector: its product is a key's h-th value."""
    indexer = subject.indexer(topk=1)
    heads, dim = indexer.config.num_heads, indexer.config.head_dim
    k = torch.nn.functional.pad(torch.tensor(keys), (0, dim - len(keys[0])))
    scene = Scene(indexer, [len(keys)]).fill([k])
    q = torch.eye(heads, dim)[None].to(subject.device)
    padded_weights = torch.tensor([weights + [0.0] * (heads - len(weights))]).to(subject.device)
    inputs = scene.plan("host", [1]), q, padded_weights, scene.cache
    return indexer.scores(*inputs).cpu()[0, : len(keys)].tolist(), indexer.select(*inputs).cpu()[0]


def relu_comes_before_the_sum(subject: Subject) -> None:
    scores, best = _score_by_hand(subject, [[3.0, -4.0], [1.0, 1.0]], [1.0, 1.0])
    require(scores == [3, 2], f"expected scores [3, 2], got {scores}")
    require_row(best, [0], "the best key")


def padding_never_beats_negative_scores(subject: Subject) -> None:
    scores, best = _score_by_hand(subject, [[3.0, -4.0], [1.0, 1.0]], [-1.0, -1.0])
    require(scores == [-3, -2], f"expected scores [-3, -2], got {scores}")
    require_row(best, [1], "the best key")


def fp8_range(subject: Subject) -> None:
    values = [448.0, 0.0, 240.0, 256.0, 60000.0]
    scores, _ = _score_by_hand(subject, [[value] for value in values], [1.0])
    close = all(abs(score - value) <= value / 16 for score, value in zip(scores, values, strict=True))
    require(close, f"expected scores near {values}, got {scores}")


def broken_keys_are_never_selected(subject: Subject) -> None:
    scores, best = _score_by_hand(subject, [[torch.nan, 9.0], [9.0, torch.inf], [1.0, 0.0]], [1.0, 1.0])
    require_row(best, [2], f"the best of keys that score {scores}")


def head_counts(subject: Subject) -> None:
    for heads in (8, 16, 24, 32, 64):
        scene = Scene(subject.indexer(num_heads=heads, head_dim=128, topk=32), [1024, 300]).fill()
        scene.check_step("host", [3, 1])


def cache_and_query_formats(subject: Subject) -> None:
    for fields in ({}, {"scale_format": "fp32"}, {"cache_dtype": "bf16"}):
        scene = Scene(subject.indexer(topk=32, **fields), [1024]).fill()
        # Under inexact scales, 16-bit queries often fall halfway between two codes, where devices may differ.
        for dtype in (torch.float32, FP8) if "scale_format" in fields else (torch.float32, torch.float16, FP8):
            scene.check_step("host", [2], dtype=dtype)


CASES = (
    relu_comes_before_the_sum,
    padding_never_beats_negative_scores,
    fp8_range,
    broken_keys_are_never_selected,
    head_counts,
    cache_and_query_formats,
)
