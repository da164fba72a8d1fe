"""Runs vllm-gaudi's own engine on the CPU, and prints what a tiny model generates and what each worker saw.

    python -m tests.integrations.vllm.gaudi.real_server CHECKOUT MODEL MODE OPTIONS

OPTIONS are further arguments of `vllm.LLM` as JSON, and perhaps a `chip`, `hints` for drafts, `forget`, which
empties the card's prefix cache after each round, and `trouble`, for the requests of `troubled`. With torchrun's
variables set, this is one of several ranks.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.integrations.vllm.gaudi import observer, real_host
from tests.support.gaudi.stand_in import gaudi_stand_in

SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # which keeps the stand-in
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_BUILD": "1.24.0.0",
    "VLLM_PROMPT_BS_BUCKET_MAX": "2",
    "VLLM_PROMPT_USE_FUSEDSDPA": "false",
    "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB": "8",  # so that a prefill loops
    "DSA_INDEXER_MIN_SAVED_PAIRS": "1",  # and is divided among ranks
    "DSA_INDEXER_CROSSOVER": "256",
}
TOPK = 128  # one block, so that some buckets are dense
BUCKETS = "([1, 2], 128, 0)\n(1, 256, [0, 4])\n(1, 128, [1, 4])\n(1, 1, 1)\n(4, 1, [4, 16])\n"
NEW_TOKENS = 8


def prompts():
    """Rounds of them. Chunks leave unaligned contexts, short prompts share a batch, and two hit a prefix.

    Several open a new block as they decode. The last is sampled, and not greedy.
    """
    rng = random.Random(0)
    first = [[rng.randrange(256) for _ in range(length)] for length in (70, 45, 508, 333)]
    return first, [first[2][::-1][:124]], [first[2][:310] + first[0]], [first[3][:140] + first[1] * 2]


def troubled(scheduler, greedy):
    """For 7 blocks: a preemption and a prefix hit, a grammar beside a chunked prefill, and `prompt_logprobs`."""
    from vllm.v1.core.sched.output import GrammarOutput

    def grammar(step):
        requests = [name for name in step.num_scheduled_tokens if scheduler.requests[name].num_prompt_tokens == 20]
        rows = sum(1 + len(step.scheduled_spec_decode_tokens.get(name, ())) for name in requests)
        return GrammarOutput(requests, np.full((rows, 10), -1, np.int32)) if requests else None

    rng, scored, scheduler.get_grammar_bitmask = random.Random(1), greedy.clone(), grammar
    observer.before(scheduler, "_preempt_request", lambda *_, **__: print("PREEMPTED"))
    scored.prompt_logprobs, scored.skip_reading_prefix_cache = 0, True
    rounds = ((378, 380), greedy), ((20, 500), greedy), ((60,), scored)
    return [([[rng.randrange(256) for _ in range(length)] for length in lengths], each) for lengths, each in rounds]


def serve(model, mode, options):
    from vllm import LLM, SamplingParams

    ranks, hints, forget = int(os.environ.get("WORLD_SIZE", 1)), options.pop("hints", None), options.pop("forget", None)
    trouble = options.pop("trouble", None)
    defaults = {
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "enforce_eager": mode == "eager",
        "max_model_len": 640,
        "max_num_batched_tokens": 256,
        "max_num_seqs": 4,
        "tensor_parallel_size": ranks // options.get("data_parallel_size", 1),
        "distributed_executor_backend": "uni" if ranks == 1 else "external_launcher",
    }
    if options.get("data_parallel_size", 1) > 1:  # `LLM`, unlike a server, would let the ranks' queues drift apart
        defaults["async_scheduling"] = False
    observer.note_selections()
    observer.note_routes()
    llm = LLM(model, **defaults | options)
    llm.collective_rpc(observer.start, args=(hints,))
    common = {"max_tokens": NEW_TOKENS, "logprobs": 0, "ignore_eos": True, "detokenize": False}
    greedy, sampled = SamplingParams(temperature=0, **common), SamplingParams(seed=1, presence_penalty=1, **common)
    rounds, requests = list(zip(prompts(), (greedy, greedy, greedy, sampled), strict=True)), []
    if options.get("data_parallel_size", 1) > 1 and int(os.environ["RANK"]):  # so that the ranks' steps differ
        rounds.reverse()
    if trouble:
        rounds = troubled(llm.llm_engine.engine_core.engine_core.scheduler, greedy)
    for batch, sampling in rounds:
        for result in llm.generate([{"prompt_token_ids": tokens} for tokens in batch], sampling, use_tqdm=False):
            (output,) = result.outputs
            logprobs = [step[token].logprob for step, token in zip(output.logprobs, output.token_ids, strict=True)]
            tokens, cached = [*result.prompt_token_ids, *output.token_ids], result.num_cached_tokens
            requests.append(
                {
                    "prompt logprobs": result.prompt_logprobs
                    and result.prompt_logprobs[-1][tokens[-NEW_TOKENS - 1]].logprob,
                    "tokens": tokens,
                    "logprobs": logprobs,
                    "cached": cached,
                    "greedy": sampling is greedy,
                }
            )
        assert not forget or llm.reset_prefix_cache()
    print("RESULT", json.dumps({"requests": requests, "workers": llm.collective_rpc(observer.report)}), flush=True)
    llm.llm_engine.engine_core.shutdown()


def main(checkout, model, mode, options):
    options = json.loads(options)
    card = options.pop("chip", "GAUDI3"), "lazy" if mode == "lazy" else "compile"
    with tempfile.TemporaryDirectory() as folder, gaudi_stand_in(*card):
        Path(folder, "buckets").write_text(BUCKETS)
        os.environ.update(SETTINGS, VLLM_CACHE_ROOT=folder)
        if "VLLM_BUCKETING_STRATEGY" not in os.environ:
            os.environ["VLLM_BUCKETING_FROM_FILE"] = f"{folder}/buckets"
        real_host.install(checkout, folder)
        serve(model, mode, options)


if __name__ == "__main__":
    main(*sys.argv[1:])
