"""The engine tests' judges accept the reference and reject small faults. These need no GPU."""

from types import SimpleNamespace

import pytest
import torch

from dsa_indexer import reference
from dsa_indexer.latent_format import AttentionShape
from tests.integrations.vllm.engine import exact
from tests.integrations.vllm.engine.checkpoint import TOPK
from tests.integrations.vllm.engine.features import Piece, scheduling_features
from tests.integrations.vllm.engine.row_log import RowLog

KEYS, HEADS = 640, 8
SHAPE = AttentionShape(HEADS, 512, 64, 0.1)


@pytest.fixture
def rows():
    torch.manual_seed(0)
    positions = torch.tensor([3, TOPK - 1, 400, KEYS - 1])
    q, weights = torch.randn(len(positions), 32, 128).to(exact.FP8), torch.randn(len(positions), 32)
    values, scales = torch.randn(KEYS, 128).to(exact.FP8), torch.rand(KEYS) + 0.5
    pages = torch.cat([part.view(torch.uint8).view(KEYS // 64, -1) for part in (values, scales)], 1)
    selected = torch.full((len(positions), TOPK), -1, dtype=torch.int32)
    for row, position in enumerate(positions):
        scores = reference.score(q[row], weights[row], values, scales)
        best = reference.top_positions(scores[: position + 1], TOPK)
        selected[row, : len(best)] = best
    keys = exact.index_keys(pages.view(-1, 64, 132))
    return SimpleNamespace(
        positions=positions, selected=selected, scoring=(q.view(torch.uint8), weights, keys), last_scores=scores
    )


def test_one_wrong_key_is_not_the_top(rows):
    assert exact.is_top(rows.selected, rows.positions, *rows.scoring).all()
    rows.selected[-1] = rows.last_scores.argsort(descending=True)[[*range(TOPK - 1), TOPK + 20]]
    assert exact.is_top(rows.selected, rows.positions, *rows.scoring).tolist() == [True, True, True, False]


@pytest.mark.parametrize(("row", "column", "value"), [(0, 4, 4), (0, 3, -1), (1, 1, 0), (2, -1, 401)])
def test_a_malformed_row_is_found(rows, row, column, value):
    rows.selected[row, column] = value
    assert (~exact.is_well_formed(rows.selected, rows.positions)).nonzero().tolist() == [[row]]


@pytest.mark.parametrize("packed", [False, True])
def test_attention_that_misses_one_key_is_beyond_the_tolerance(rows, packed):
    cache = torch.randn(KEYS, SHAPE.width).bfloat16()
    if packed:
        parts = cache[:, :512].to(exact.FP8), torch.rand(KEYS, 4) + 0.5, cache[:, 512:].contiguous()
        cache = torch.cat([part.view(torch.uint8) for part in parts], 1)
    q, q_rotary = torch.randn(1, HEADS, 128), torch.randn(1, HEADS, 64)
    key_up, value_up = torch.randn(HEADS, 128, 512) / 512**0.5, torch.randn(HEADS, 512, 128)
    absorbed = torch.cat((torch.einsum("hn,hnl->hl", q[0], key_up), q_rotary[0]), 1).bfloat16()
    selected, latents = rows.selected[-1:], exact.latents(cache.view(KEYS // 64, 64, -1))

    def error(keys):
        mixed, _ = reference.attend(SHAPE, absorbed, SHAPE.widen(cache[keys], torch.bfloat16))
        out = torch.einsum("hl,hlv->hv", mixed.bfloat16().float(), value_up).bfloat16().view(1, -1)
        return exact.attention_error(out, selected, q, q_rotary, latents, key_up, value_up, SHAPE.scale)

    assert error(selected[0]) < exact.ATTENTION_TOLERANCE / 4
    assert error(selected[0, :-1]) > exact.ATTENTION_TOLERANCE


def test_the_log_keeps_a_steps_rows_in_order_after_wrapping():
    log = RowLog(4)
    for _ in range(3):
        log.append(values=torch.arange(3))
    log.clear()
    log.append(values=torch.tensor([7, 8]))
    log.append(values=torch.tensor([9]))
    assert log.take()["values"].tolist() == [7, 8, 9]


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([Piece("new", 0, 9, 9, 2)], set()),
        ([Piece("new", 64, 9, 99, 2)], {"prefix hit"}),
        (
            [Piece("cut", 9, 9, 18, 1), Piece("drafted", 24, 4, 9, 1)],
            {"chunked prefill", "mixed step", "accepted draft"},
        ),
        (
            [Piece("cut", 18, 4, 18, 1), Piece("drafted", 21, 4, 9, 1)],
            {"decodes that share a prefix", "rejected draft"},
        ),
    ],
)
def test_a_step_has_only_its_own_features(pieces, expected):
    previous = {"cut": Piece("cut", 0, 9, 18, 1), "drafted": Piece("drafted", 20, 4, 9, 1)}
    assert set(scheduling_features(pieces, previous)) == expected
