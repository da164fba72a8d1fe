import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dsa_indexer import IndexerConfig
from dsa_indexer.budget import Budget
from dsa_indexer.cuda.hopper.selection.grids import HopperSelector
from dsa_indexer.cuda.scheduling import Scheduler
from dsa_indexer.cuda.triton.tiling import Selector
from dsa_indexer.planning.host import checked_step

requests = st.lists(
    st.tuples(
        st.sampled_from([0, 1, 2, 3, 40, 300]), st.integers(0, 20).flatmap(lambda bits: st.integers(0, 1 << bits))
    ),
    max_size=20,
)


def extent(rows):
    return (rows[0], rows[-1] + 1) if rows else (0, 0)


@pytest.mark.parametrize("selector", [Selector, HopperSelector])
@given(requests, st.sampled_from([1, 4]), st.sampled_from([2, 16, 512]), st.sampled_from([16, 2048]))
def test_launches_fit_the_scratch_and_know_their_rows(selector, lengths, ratio, budget, topk):
    config = IndexerConfig(
        topk=topk, compress_ratio=ratio, max_scratch_mb=budget, max_model_len=1 << 21, num_speculative_tokens=1
    )
    scheduler = Scheduler(config, selector(topk), Budget.on(torch.device("cpu"), budget))
    launches = scheduler.for_lengths(checked_step(config, [rows for rows, _ in lengths], [*map(sum, lengths)]))

    visible = [(context + row + 1) // ratio for rows, context in lengths for row in range(rows)]
    decoding = [rows <= 2 for rows, _ in lengths for _ in range(rows)]
    assert [row for each in launches for row in range(*each[:2])] == list(range(len(visible)))
    for first, stop, keys, window, *kinds in launches:
        assert keys == max(visible[first:stop])
        assert (stop - first) * sum(scheduler.row_bytes(keys, window)) <= scheduler.capacity
        decodes, prefills = ([row for row in range(stop - first) if decoding[first + row] == kind] for kind in (1, 0))
        assert kinds == [*extent(decodes), *extent(prefills)]
