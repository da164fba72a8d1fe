"""Serves a set-up's requests through `vllm.LLM`. Run as a module, in the engine's folder, with the set-up as JSON."""

import faulthandler
import json
import signal
import sys
from pathlib import Path

import torch

from tests.integrations.vllm.engine.checkpoint import write_checkpoint
from tests.integrations.vllm.engine.setups import BATCHES, MODEL, NEW_TOKENS, RESULT, SCORED, Setup, tokens


def generate(llm, prompts, **options):
    from vllm import SamplingParams

    options |= {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True, "detokenize": False, "logprobs": 0}
    sampling = [SamplingParams(seed=len(prompt), **options) for prompt in prompts]  # it decides which drafts pass
    replies = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    return [_summary(reply) for reply in replies]


def _summary(reply):
    (output,) = reply.outputs
    summary = {"tokens": list(output.token_ids), "logprobs": _logprobs(output.token_ids, output.logprobs)}
    if reply.prompt_logprobs:
        summary["prompt_logprobs"] = _logprobs(reply.prompt_token_ids[1:], reply.prompt_logprobs[1:])
    return summary


def _logprobs(token_ids, steps):
    return [step[token].logprob for token, step in zip(token_ids, steps, strict=True)]


def run_batches(llm):
    assert llm.reset_prefix_cache()
    return [reply for prompts in BATCHES for reply in generate(llm, prompts)]


def serve(setup):
    from vllm import LLM
    from vllm.model_executor.models import registry

    # It only keeps CUDA out of a process that may fork, and would import vLLM again for the model and for its draft.
    registry._run_in_subprocess = lambda function: function()
    llm = LLM(MODEL, skip_tokenizer_init=True, **setup.arguments)
    result = {"alone": generate(llm, [SCORED], prompt_logprobs=0)[0]}
    if setup.stock:
        return result
    if setup.batch_invariant:
        assert llm.reset_prefix_cache()
        result["in_a_batch"] = generate(llm, [tokens(333, 6), SCORED, tokens(610, 7)], prompt_logprobs=0)[1]
    result["first"] = run_batches(llm)
    # Judging waits for the GPU after each step, which could hide a race.
    llm.collective_rpc("judge_steps", args=(False,))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result["second"] = run_batches(llm)
        torch.cuda.synchronize()
    result["kernels"] = sorted({event.name() for event in profile.profiler.kineto_results.events()})
    return result


def main():
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    setup = Setup(*json.loads(sys.argv[1]))
    write_checkpoint(setup.model, Path(MODEL), setup.fp8_weights, real_widths=setup.batch_invariant)
    if setup.as_a100:
        from tests.integrations.vllm.engine import a100_builds

        built = a100_builds.record()
    result = serve(setup)
    if setup.as_a100:
        result["a100_builds"] = a100_builds.rebuild(built)
    partial = Path(f"{RESULT}.partial")  # the test reads the result as soon as it appears
    partial.write_text(json.dumps(result))
    partial.rename(RESULT)


if __name__ == "__main__":
    main()
