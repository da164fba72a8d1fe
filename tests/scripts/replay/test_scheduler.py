import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_indexer import IndexerConfig
from dsa_indexer.intmath import ceil_div
from dsa_indexer.scripts.replay.scheduler import Scheduler
from dsa_indexer.scripts.support.traces import HASH_BLOCK_TOKENS, Request


@st.composite
def requests(draw):
    prompt = draw(st.integers(1, 1600) | st.sampled_from([512, 513, 1024, 1536]))
    blocks = draw(st.sampled_from([ceil_div(prompt, HASH_BLOCK_TOKENS), prompt // HASH_BLOCK_TOKENS, 0]))
    # Few ids, so that they recur, also after different prefixes.
    hash_ids = draw(st.lists(st.integers(0, 1), min_size=blocks, max_size=blocks))
    return Request(prompt, draw(st.integers(0, 12)), tuple(hash_ids))


@st.composite
def cases(draw):
    config = IndexerConfig(
        block_size=draw(st.sampled_from([48, 128, 512, 768])),
        max_num_batched_tokens=draw(st.sampled_from([7, 100, 512, 4096])),
        max_num_seqs=draw(st.integers(1, 6)),
        num_speculative_tokens=draw(st.sampled_from([0, 1, 5])),
    )
    offered = draw(st.lists(requests(), min_size=1, max_size=8))
    pages = ceil_div(max(request.length for request in offered), config.block_size) + draw(st.integers(0, 30))
    return config, offered, pages, list(Scheduler(config, offered, pages, draw(st.integers(0, 3))).steps())


def schedule(offered, pages=64, seed=0, **fields):
    scheduler = Scheduler(IndexerConfig(**fields), offered, pages, seed)
    return scheduler, list(scheduler.steps())


def prefix_hits(steps):
    return {chunk.request: chunk.prefix_hit for step in steps for chunk in step.chunks if chunk.prefix_hit}


@settings(max_examples=80)
@given(cases())
def test_steps_keep_the_limits_and_put_decodes_first(case):
    config, offered, pages, steps = case
    decoding = set()
    for step in steps:
        assert 0 < len(step.chunks) <= config.max_num_seqs
        assert min(step.query_lens) > 0
        assert sum(step.query_lens) <= config.max_num_batched_tokens
        kinds = [chunk.decoding for chunk in step.chunks]
        assert kinds == sorted(kinds, reverse=True)
        if not all(kinds) or sum(step.query_lens) < config.max_num_batched_tokens:
            assert decoding == {chunk.request for chunk in step.chunks if chunk.decoding}
        for chunk, line in zip(step.chunks, step.block_table, strict=True):
            used = line[: ceil_div(chunk.stop, config.block_size)].tolist()
            assert len(set(used)) == len(used)
            assert set(used) <= set(range(pages))
            assert not chunk.decoding or chunk.tokens <= 1 + config.num_speculative_tokens
            request = offered[chunk.request]
            decoding.discard(chunk.request)
            if request.prompt_tokens <= chunk.kept < request.fed_tokens:
                decoding.add(chunk.request)


@settings(max_examples=80)
@given(cases())
def test_every_token_is_kept_once_and_requests_start_in_order(case):
    _, offered, _, steps = case
    done = {}
    for chunk in (chunk for step in steps for chunk in step.chunks):
        assert chunk.start == done.get(chunk.request, 0) + chunk.prefix_hit
        assert chunk.prefix_hit < offered[chunk.request].prompt_tokens
        assert chunk.start < chunk.kept <= chunk.stop <= offered[chunk.request].fed_tokens
        done[chunk.request] = chunk.kept
    assert list(done.items()) == [(index, request.fed_tokens) for index, request in enumerate(offered)]


@settings(max_examples=80)
@given(cases())
def test_each_request_reads_its_own_tokens_from_its_pages(case):
    config, offered, pages, steps = case

    def tokens_of(index, request):
        hashed = min(request.prompt_tokens, len(request.hash_ids) * HASH_BLOCK_TOKENS)
        return [
            (request.hash_ids[: position // HASH_BLOCK_TOKENS + 1] if position < hashed else index, position)
            for position in range(request.fed_tokens)
        ]

    tokens = [tokens_of(index, request) for index, request in enumerate(offered)]
    size = config.block_size
    cache = [[None] * size for _ in range(pages)]
    for step in steps:
        for chunk, line in zip(step.chunks, step.block_table.tolist(), strict=True):
            for position in range(chunk.start, chunk.stop):
                token = tokens[chunk.request][position] if position < chunk.kept else "rejected"
                cache[line[position // size]][position % size] = token
        for chunk, line in zip(step.chunks, step.block_table.tolist(), strict=True):
            seen = [token for page in line[: ceil_div(chunk.kept, size)] for token in cache[page]]
            assert seen[: chunk.kept] == tokens[chunk.request][: chunk.kept]


def test_a_prefix_hit_shares_whole_pages_and_leaves_a_token_to_compute():
    offered = [
        Request(1024, 1, (7, 8)),
        Request(1024, 1, (7, 8)),
        Request(1100, 1, (7, 9, 10)),
        Request(1024, 1, (6, 8)),
        Request(1024, 1),
    ]
    _, steps = schedule(offered, max_num_seqs=1)
    assert prefix_hits(steps) == {1: 896, 2: 512}
    assert (steps[1].block_table[0] == steps[0].block_table[0]).tolist() == [True] * 7 + [False]


def test_a_running_request_shares_only_what_it_has_computed():
    _, steps = schedule([Request(1024, 4, (1, 2))] * 2, max_num_batched_tokens=700)
    assert prefix_hits(steps) == {1: 640}


def test_a_full_cache_evicts_the_oldest_prefix_from_its_end():
    first, second, third = Request(512, 0, (1,)), Request(512, 0, (2,)), Request(128, 0, (3,))
    scheduler, steps = schedule([first, second, third, first], pages=8, max_num_seqs=1)
    assert prefix_hits(steps) == {3: 384}
    assert scheduler.evictions == 2


def test_a_request_waits_for_pages():
    _, steps = schedule([Request(500, 3)] * 2, pages=7)
    assert [[chunk.request for chunk in step.chunks] for step in steps] == [[0]] * 3 + [[1]] * 3


def test_the_seed_decides_pages_and_drafts():
    def outcome(seed):
        _, steps = schedule([Request(2000, 60)], seed=seed, num_speculative_tokens=3)
        return steps[0].block_table[0].tolist(), [step.chunks[0].stop - step.chunks[0].kept for step in steps]

    pages, rejected = outcome(0)
    assert (pages, rejected) == outcome(0)
    assert pages not in (sorted(pages), outcome(1)[0])
    assert set(rejected) == {0, 1, 2, 3}


@pytest.mark.parametrize(("pages", "max_model_len"), [(2, 4096), (64, 256)])
def test_a_request_that_can_never_run_is_refused(pages, max_model_len):
    with pytest.raises(ValueError, match=r"requests\[1\] .* 256 tokens .* got 250 \+ 7"):
        schedule([Request(250, 6), Request(250, 7)], pages, max_model_len=max_model_len)
