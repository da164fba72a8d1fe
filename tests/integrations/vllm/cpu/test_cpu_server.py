"""Official vLLM with the plugin, started by the launcher's -R, against transformers."""

import json
import random
from typing import NamedTuple

import pytest
import torch

from tests.integrations.vllm.cpu.server import rehearse
from tests.integrations.vllm.cpu.stock_model import log_probabilities

pytestmark = pytest.mark.vllm

TOLERANCE = 2e-3
MOST_NEAR_TIES = 0.05
DRAFTS = json.dumps({"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2})


class Setup(NamedTuple):
    model: str
    chunk: int
    backend: str = "hpu"
    longest: int = 300
    new_tokens: int = 16
    block: int = 128
    extra: str = ""
    ranks: int = 1


SETUPS = {
    "glm-24": Setup("tiny-glm", 24),
    "glm-64": Setup("tiny-glm", 64),
    "glm-200-two-ranks": Setup("tiny-glm", 200, ranks=2),
    # The CUDA adapter whole, in Triton's interpreter: vLLM's own cache, and plans from the device's lengths.
    "deepseek-triton-drafts": Setup("tiny-deepseek", 24, "cuda", 66, 4, 64, f"--speculative-config {DRAFTS}"),
}


class Served(NamedTuple):
    prompts: list
    replies: list
    steps: list


@pytest.fixture(scope="module")
def user_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("user-cache")


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in SETUPS])
def setup(request):
    return SETUPS[request.param]


@pytest.fixture(scope="module")
def server(setup, user_cache, tmp_path_factory):
    extra = f"--dtype float32 --block-size {setup.block} --enable-prompt-tokens-details {setup.extra}"
    flags = "-w", setup.model, "-k", setup.chunk, "-t", setup.ranks, "-x", 512, "-b", 4, "-M", 16, "-e", extra
    with rehearse(tmp_path_factory.mktemp("server"), user_cache, setup.backend, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def served(server, setup):
    """Concurrent prompts past top-k, then one that begins with cached blocks."""
    prompts = random_prompts(0, 36, setup.longest, setup.longest // 2 + 1)
    replies = server.complete(prompts, max_tokens=setup.new_tokens, prompt_logprobs=0)
    cached = prompts[1][: setup.longest // setup.block * setup.block]
    prompts.append([*cached, (prompts[1][len(cached)] + 1) % 256, *random_prompts(1, 6)[0]])
    replies += server.complete(
        prompts[-1:], max_tokens=setup.new_tokens
    )  # asking for a prompt's scores would skip the cache
    return Served(prompts, replies, server.steps)


def random_prompts(seed, *lengths):
    generator = random.Random(seed)
    return [[generator.randrange(256) for _ in range(length)] for length in lengths]


def assert_matches_transformers(served, setup, user_cache):
    (folder,) = user_cache.glob(f"dsa-indexer/{setup.model}-*")
    choices = [reply["choices"][0] for reply in served.replies]
    sequences = [prompt + choice["token_ids"] for prompt, choice in zip(served.prompts, choices, strict=True)]
    selections = [row for step in served.steps for row in step["selections"]]
    expected, near_ties = log_probabilities(folder, [tokens[:-1] for tokens in sequences], selections)
    worst = 0.0
    for tokens, choice, table in zip(sequences, choices, expected, strict=True):
        of_prompt = zip(tokens[1:], (choice["prompt_logprobs"] or [None])[1:], strict=False)
        got = torch.tensor(
            [top[str(token)]["logprob"] for token, top in of_prompt] + choice["logprobs"]["token_logprobs"]
        )
        wanted = table.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
        worst = max(worst, float((got - wanted[-len(got) :]).abs().max()))
        assert worst < TOLERANCE, "log-probabilities differ"
        assert len(choice["token_ids"]) == setup.new_tokens
        assert (table.amax(1) - wanted)[-setup.new_tokens :].max() < TOLERANCE, "greedy tokens differ"
    print(f"{setup.model}, -k {setup.chunk}: worst error {worst:.1e}, near-ties in {near_ties:.2%} of rows")
    assert near_ties < MOST_NEAR_TIES


def test_tokens_and_log_probabilities_match_transformers(served, setup, user_cache):
    assert_matches_transformers(served, setup, user_cache)


def test_the_launchers_flags_reach_the_scheduler_and_the_indexer(server, served, setup):
    assert max(sum(step["query_lens"]) for step in served.steps) == setup.chunk
    assert f"is active: {setup.backend} back end" in server.log
    assert f"{setup.chunk} tokens a step, 16 MiB of scratch" in server.log
    assert any(step["divided"] for step in served.steps) == (setup.ranks > 1)


def test_steps_were_chunked_and_mixed_and_hit_the_prefix_cache(served, setup):
    decode = 3 if setup.extra else 1
    steps = [list(zip(step["query_lens"], step["seq_lens"], strict=True)) for step in served.steps]
    assert any(decode < rows < length for step in steps for rows, length in step)
    assert any(min(step)[0] <= decode < max(step)[0] for step in steps)
    assert any(rows == decode and length > 36 for step in steps for rows, length in step)
    assert (
        served.replies[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]
        == setup.longest // setup.block * setup.block
    )


def test_a_layer_shares_indices_in_glm_alone(served, setup):
    first = {key: served.steps[0][key] for key in ("query_lens", "seq_lens")}
    selects = sum(first.items() <= step.items() for step in served.steps[:3])
    assert selects == (2 if setup.model == "tiny-glm" else 3)


def test_a_wrong_indexer_fails_the_comparison(server, served, setup, user_cache):
    prompts = random_prompts(2, 36)
    (server.folder / "be-wrong").touch()
    try:
        replies = server.complete(prompts, max_tokens=setup.new_tokens, prompt_logprobs=0)
    finally:
        (server.folder / "be-wrong").unlink()
    with pytest.raises(AssertionError, match="log-probabilities differ"):
        assert_matches_transformers(Served(prompts, replies, server.steps[len(served.steps) :]), setup, user_cache)


def test_chat_takes_text(server, served, setup):
    if setup.model != "tiny-glm":
        pytest.skip("vLLM has a chat format of its own for DeepSeek")
    body = {"messages": [{"role": "user", "content": "héllo"}], "max_tokens": 2, "ignore_eos": True}
    usage = server.request("/v1/chat/completions", body)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len("user: héllo\nassistant: ".encode()), 2)


SAMPLING = (
    {"top_p": 0.95},
    {"top_k": 5},
    {"min_p": 0.1},
    {"top_p": 0.5, "top_k": 20, "n": 2, "seed": 1},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"logit_bias": {"7": 5}, "min_tokens": 2, "stop": ["x"]},
    {"logprobs": 3, "prompt_logprobs": 2},
    {"allowed_token_ids": [5, 6], "bad_words": ["a"]},
)


def test_every_ordinary_sampling_option_is_served(server, served, setup):
    if setup.backend != "hpu":
        pytest.skip("the sampler is the same, and Triton's interpreter is slow")
    for options in SAMPLING:
        (reply,) = server.complete([[1, 2, 3]], max_tokens=3, **{"temperature": 0.8, **options})
        assert reply["choices"][0]["token_ids"], options
    narrowest = {"temperature": 0.8, "top_p": 1e-6}
    greedy, narrowed = (server.complete([[1, 2, 3]], max_tokens=3, **options)[0] for options in ({}, narrowest))
    assert narrowed["choices"][0]["token_ids"] == greedy["choices"][0]["token_ids"]
