"""The cases of `dsa-indexer check`, on every back end."""

import pytest

from dsa_indexer import Indexer
from dsa_indexer.scripts.check.command import CASES
from dsa_indexer.scripts.check.subject import NotApplicable, Subject
from tests.support import backends
from tests.support.gaudi.audit import gaudi_audit
from tests.support.gaudi.stand_in import gaudi_stand_in

ON_THE_STAND_IN = [
    pytest.param(case, marks=pytest.mark.slow) if case == "serving.nothing_compiles_after_warmup" else case
    for case in CASES
]


SLOW_WHEN_INTERPRETED = (
    "addressing.compressed_keys",
    "addressing.shared_pages",
    "family.blocks_rank_by_their_best_key",
    "family.steps_with_candidates",
    "selection.a_sample_would_mislead",
    "selection.clustered_scores",
    "selection.nan_and_infinity",
    "selection.ties_go_to_lower_positions",
    "serving.memory_stays_in_budget",
    "serving.mixed_steps",
    "serving.replay_follows_the_sharing",
)


def on(case, where):
    slow = [pytest.mark.slow] if where is backends.INTERPRETER and case in SLOW_WHEN_INTERPRETED else []
    return pytest.param(case, *where.values, id=f"{case}-{where.id}", marks=[*where.marks, *slow])


@pytest.mark.parametrize(("case", "where"), [on(case, where) for case in CASES for where in backends.ALL])
def test_case(case, where):
    run(case, where)


@pytest.mark.parametrize("case", ON_THE_STAND_IN)
def test_case_on_a_stand_in_for_gaudi_2(case):
    with gaudi_stand_in("GAUDI2"), gaudi_audit():
        run(case, {})


def run(case, where):
    try:
        CASES[case](Subject(lambda config: Indexer(config, **where)))
    except NotApplicable as reason:
        pytest.skip(str(reason))
