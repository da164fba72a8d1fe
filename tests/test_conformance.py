"""The cases of `dsa-indexer check`, on every back end."""

import backends
import pytest

from dsa_indexer import Indexer
from dsa_indexer.scripts.check.command import CASES
from dsa_indexer.scripts.check.subject import NotApplicable, Subject


@pytest.mark.parametrize("where", backends.ALL)
@pytest.mark.parametrize("case", CASES)
def test_case(case, where):
    try:
        CASES[case](Subject(lambda config: Indexer(config, **where)))
    except NotApplicable as reason:
        pytest.skip(str(reason))
