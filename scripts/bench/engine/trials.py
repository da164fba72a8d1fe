"""What one engine is asked to serve: first the requests that check it, then those that are timed."""

import math
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch

from dsa_indexer.scripts.bench.engine import kernels
from dsa_indexer.scripts.bench.shapes import K, size_name
from dsa_indexer.scripts.support.random_model import VOCABULARY, RandomModel
from dsa_indexer.scripts.support.verify import require

SHORT, MEDIUM, LONG = 8 * K, 32 * K, 128 * K
SHORT_PROMPTS, MEDIUM_PROMPTS, LONG_PROMPTS = 5, 16, 2
SHARERS, OWN_TAIL = 32, 2 * K
STEP_TOKENS = 8 * K
CACHED_TOKENS = MEDIUM_PROMPTS * MEDIUM * 21 // 20  # the largest batch, with room to decode

WITHIN_TOPK, BEYOND_TOPK = (300, 1100, 2000), (5000, 9000)
COMPARED_TOKENS, LISTED_LOGPROBS = 8, 20
EQUAL_RUNS, EQUAL_RUN_PROMPTS, EQUAL_RUN_TOKENS = 4, (300, 2500, 9000, 20000), 24
SETTLING_STEPS, PROFILED_STEPS, MOST_DECODED_TOKENS = 4, 20, 768
RECOMPUTED_TOKENS = 256  # at most, of a prompt that is cached

Prompt = list[int]


def engine_settings(model: RandomModel) -> dict[str, Any]:
    return {
        "max_num_seqs": SHARERS,
        "max_num_batched_tokens": STEP_TOKENS,
        # With its cache's size given, vLLM measures no memory, which engines that start beside it would upset.
        "kv_cache_memory_bytes": CACHED_TOKENS * model.cached_token_bytes,
        "gpu_memory_utilization": 0.05,  # then only the share that must be free as it starts
    }


class Trials:
    def __init__(self, llm: Any) -> None:
        self._llm, self._random = llm, random.Random(0)

    def check(self) -> dict[str, Any]:
        """Results to compare with another engine's. This also compiles what prefills and decodes need."""
        report: dict[str, Any] = {}
        for name, lengths in (("within_topk", WITHIN_TOPK), ("beyond_topk", BEYOND_TOPK)):
            replies = self._generate(self._prompts(lengths), COMPARED_TOKENS, LISTED_LOGPROBS)
            report[name] = [list(zip(reply.token_ids, _listed(reply), strict=True)) for reply in replies]
        prompts, results = self._prompts(EQUAL_RUN_PROMPTS), set()
        for run in range(EQUAL_RUNS):
            replies = self._generate(prompts, EQUAL_RUN_TOKENS, salt=f"run{run}")
            results.add(tuple(pair for reply in replies for listed in _listed(reply) for pair in listed))
        return {**report, "distinct_results": len(results)}

    def measure(self) -> dict[str, Any]:
        """Each prompt is computed once: a decode finds in the cache the prompts whose first tokens were timed."""
        first_token = {size_name(SHORT): self._first_token_ms(self._prompts([SHORT] * SHORT_PROMPTS))}
        medium = self._prompts([MEDIUM] * MEDIUM_PROMPTS)
        first_token[size_name(MEDIUM)] = self._first_token_ms(medium[:-1])
        prefill = {size_name(MEDIUM): kernels.profile(lambda: len(self._generate(medium[-1:], 1)))}
        medium_decodes = self._decode_step(medium)
        *earlier, long = self._prompts([LONG] * LONG_PROMPTS)
        first_token[size_name(LONG)] = self._first_token_ms([*earlier, long])
        sharers = [long[:-OWN_TAIL] + tail for tail in self._prompts([OWN_TAIL] * SHARERS)]
        decode = {
            f"1 x {size_name(LONG)}": self._decode_step([long]),
            f"{MEDIUM_PROMPTS} x {size_name(MEDIUM)}": medium_decodes,
            f"{SHARERS} x {size_name(LONG)} on one prefix": self._decode_step(sharers, new_tokens=OWN_TAIL),
        }
        return {"first_token_ms": first_token, "prefill": prefill, "decode_step": decode}

    def _prompts(self, lengths: Sequence[int]) -> list[Prompt]:
        return [self._random.choices(range(VOCABULARY), k=length) for length in lengths]

    def _generate(self, prompts: list[Prompt], tokens: int, logprobs: int = 0, salt: str | None = None) -> list[Any]:
        """Serves prompts that are not cached. Under another `salt`, vLLM takes the same prompts as new."""
        inputs = [{"prompt_token_ids": prompt, **({"cache_salt": salt} if salt else {})} for prompt in prompts]
        outputs = self._llm.generate(inputs, _greedy(tokens, logprobs), use_tqdm=False)
        require(not any(output.num_cached_tokens for output in outputs), "a new prompt was found in the cache")
        return [_finite(output.outputs[0]) for output in outputs]

    def _first_token_ms(self, prompts: list[Prompt]) -> float:
        """The lower median, since the first prompt of a length may compile kernels or grow the allocator's pool."""
        times = []
        for prompt in prompts:
            torch.cuda.synchronize()
            start = time.perf_counter()
            self._generate([prompt], 1)
            times.append(time.perf_counter() - start)
        return round(1e3 * statistics.median_low(times), 1)

    def _decode_step(self, prompts: list[Prompt], new_tokens: int = 0) -> dict[str, Any]:
        """Steps the engine itself, since with drafts a step is not a token.

        The wall time of so small a model's step would measure the host, so its kernels are timed instead.
        """
        from vllm.inputs import tokens_input

        engine = self._llm.llm_engine
        latest: dict[str, Any] = {}  # each request's output so far
        names = [f"decode{self._random.getrandbits(64)}" for _ in prompts]
        for name, prompt in zip(names, prompts, strict=True):
            engine.add_request(name, tokens_input(prompt), _greedy(MOST_DECODED_TOKENS))

        def step() -> int:
            require(engine.get_num_unfinished_requests() == len(prompts), "a decode ended before it was timed")
            outputs = engine.step()
            latest.update((output.request_id, output) for output in outputs)
            return len(outputs)

        def decode(steps: int) -> int:
            served = [count for _ in range(steps) if (count := step())]
            require({*served} == {len(prompts)}, f"steps served {served} of {len(prompts)} decodes")
            return len(served)

        while len(latest) < len(prompts):
            step()
        for _ in range(SETTLING_STEPS):
            step()
        figures = kernels.profile(lambda: decode(PROFILED_STEPS))
        engine.abort_request(names)
        for name, prompt in zip(names, prompts, strict=True):
            _finite(latest[name].outputs[0])
            computed = len(prompt) - latest[name].num_cached_tokens
            require(computed <= new_tokens + RECOMPUTED_TOKENS, f"{computed} tokens of a prompt were not in the cache")
        return figures


def _greedy(tokens: int, logprobs: int = 0) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, logprobs=logprobs)


def _listed(reply: Any) -> list[list[tuple[int, float]]]:
    """For each generated token, the likeliest tokens and their log-probabilities."""
    return [[(token, each.logprob) for token, each in listed.items()] for listed in reply.logprobs]


def _finite(reply: Any) -> Any:
    require(math.isfinite(reply.cumulative_logprob), f"a reply's log-probability is {reply.cumulative_logprob}")
    return reply
