"""Mends three faults of vllm-gaudi's runner, which would give these models wrong tokens or stop the server."""

from typing import Any

import torch

from dsa_indexer.integrations.vllm.gaudi import support


class Repairs:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        support.intercept(runner, "_update_states", self._resume_as_prompts, "scheduler_output")
        support.intercept(runner, "sample_tokens", self._sample_finished_prompts, "grammar_output")
        support.intercept(runner, "_execute_model_generic", self._give_rows_by_request, "token_ids")

    def _resume_as_prompts(self, host: Any, step: Any) -> Any:
        """A preempted request recomputes its outputs. After a prefix hit, the runner would sample them all again."""
        changed, batch, cached = host(step), self._runner.input_batch, step.scheduled_cached_reqs
        for request, computed, outputs in zip(
            cached.req_ids, cached.num_computed_tokens, cached.num_output_tokens, strict=True
        ):
            known = len(self._runner.requests[request].prompt_token_ids) + outputs
            if computed < known - 1:
                batch.num_prompt_tokens[batch.req_id_to_index[request]] = known
        return changed

    def _sample_finished_prompts(self, host: Any, grammar: Any) -> Any:
        """Beside a grammar the runner samples unfinished prefills too, and only asynchronous scheduling drops those."""
        runner, step, batch = self._runner, self._runner.scheduler_output, self._runner.input_batch
        runner.use_structured_output = grammar is not None  # it would prepare its inputs by the last step's
        counts = {request: len(state.output_token_ids) for request, state in runner.requests.items()} if grammar else {}
        output = host(grammar)
        if not counts or output is None or runner.use_async_scheduling:
            return output
        for request, row in batch.req_id_to_index.items():
            if batch.num_computed_tokens_cpu[row] + step.num_scheduled_tokens[request] < batch.num_prompt_tokens[row]:
                state, output.sampled_token_ids[row] = runner.requests[request], []
                batch.num_tokens[row] = batch.num_tokens_no_spec[row] = batch.num_prompt_tokens[row]
                del state.output_token_ids[counts[request] :]
        return output

    def _give_rows_by_request(self, host: Any, token_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """These models' hidden states are flat, and `prompt_logprobs` indexes them by request."""
        hidden, *others = host(token_ids, *args, **kwargs)
        return hidden.view(*token_ids.shape, hidden.shape[-1]), *others
