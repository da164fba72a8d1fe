"""Verifies drafts around a runner that is told of none.

The runner samples one token for each request, as it always does. While that equals the request's next draft, the row
after it is sampled too, by the same sampler. The tokens are therefore those that would come without drafts, under any
sampling settings.
"""

import copy
import dataclasses
import itertools
from typing import Any

import numpy as np
import torch

from dsa_indexer import IndexerConfig
from dsa_indexer.hpu import gaudi
from dsa_indexer.integrations.serving.operands import Bucket
from dsa_indexer.integrations.vllm.gaudi import support
from dsa_indexer.integrations.vllm.gaudi.drafts.batch import Batch, Pass
from dsa_indexer.integrations.vllm.gaudi.drafts.drafters import Drafts, MtpDrafter, NgramDrafter
from dsa_indexer.integrations.vllm.gaudi.drafts.rows import by_row
from dsa_indexer.intmath import ceil_div

MODEL_ARGUMENTS = "token_ids", "position_ids", "attn_metadata", "logits_indices"


@dataclasses.dataclass
class Step:
    scheduled: Drafts
    prefilling: list[list[str]] = dataclasses.field(default_factory=list)  # the requests of each pass still to come
    lengths: dict[str, int] = dataclasses.field(default_factory=dict)
    decoding: list[str] = dataclasses.field(default_factory=list)
    passes: list[Pass] = dataclasses.field(default_factory=list)
    further: list[tuple[dict[str, int], Any]] = dataclasses.field(default_factory=list)  # tokens and logprobs, by depth

    def drafts(self, request: str) -> list[int]:
        """The scheduler pads them with -1."""
        return list(itertools.takewhile(lambda token: token >= 0, self.scheduled.get(request, ())))


class Speculation:
    def __init__(self, runner: Any, config: IndexerConfig, is_mtp: bool) -> None:
        depth = config.num_speculative_tokens
        self._runner, self._batch, self._width, self._is_mtp = runner, Batch(runner, config), 1 + depth, is_mtp
        self._drafter = (
            MtpDrafter(runner, self._batch, depth) if is_mtp else NgramDrafter(runner, depth, config.max_num_seqs)
        )
        self._opened_blocks = ceil_div(2 * depth, config.block_size)  # by a request's drafts, and by its next ones
        self._step = Step({})
        self._proposed: Drafts = {}
        support.require(runner.bucketing_manager, "num_speculative_tokens")
        support.require_method(runner, "_prepare_sampling", "batch_changed", "request_ids", "pad_to")
        support.require_method(runner, "_build_logprobs_output", "logprobs_segments", "num_output_rows")
        runner.vllm_config = copy.copy(runner.vllm_config)  # the scheduler may share it
        runner.vllm_config.speculative_config = runner.speculative_config = None
        runner.bucketing_manager.num_speculative_tokens = 0
        support.intercept(runner, "execute_model", self._hide_drafts, "scheduler_output")
        support.intercept(runner, "_prepare_inputs", self._note_requests, "scheduler_output")
        support.intercept(runner, "_execute_model_generic", self._run_model, *MODEL_ARGUMENTS)
        support.intercept(runner, "maybe_wait_for_kv_save", self._advance_before_saving)
        support.intercept(runner, "sample_tokens", self._sample, "grammar_output")

    def take_drafts(self) -> Drafts:
        """A grammar's mask for a row depends on the tokens before it, so structured requests get none."""
        states, (proposed, self._proposed) = self._runner.requests, (self._proposed, {})
        return {
            request: drafts
            for request, drafts in proposed.items()
            if request in states and states[request].sampling_params.structured_outputs is None
        }

    def _hide_drafts(self, host: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        drafts = step.scheduled_spec_decode_tokens
        lengths = {
            request: count - len(drafts.get(request, ())) for request, count in step.num_scheduled_tokens.items()
        }
        self._step, plain = Step(drafts, lengths=lengths), copy.copy(step)
        plain.scheduled_spec_decode_tokens, plain.num_scheduled_tokens = {}, lengths
        plain.total_num_scheduled_tokens = sum(lengths.values())
        return host(plain, *args, **kwargs)

    def _note_requests(self, host: Any, *args: Any, **kwargs: Any) -> Any:
        (prefills, _), (decodes, _) = inputs = host(*args, **kwargs)
        self._step.prefilling = list(prefills.request_ids)
        self._step.decoding = self._runner.input_batch.req_ids[: decodes.num_decodes]
        return inputs

    def _run_model(
        self,
        host: Any,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        metadata: Any,
        rows: Any,
        *rest: Any,
        **more: Any,
    ) -> Any:
        """Every decode is widened alike, with or without drafts, so that its bucket fixes its shapes."""
        step, batch, (count, width) = self._step, self._batch, tokens.shape
        if metadata.is_prompt:
            requests = step.prefilling.pop(0) if step.prefilling else []
            runs = [batch.run(request, step.lengths[request]) for request in requests]
        else:
            requests, width = step.decoding, self._width
            runs = [batch.run(request, 1 + len(step.drafts(request))) for request in requests]
            own = [
                batch.tokens(each, run.first, 1) + step.drafts(each) for each, run in zip(requests, runs, strict=True)
            ]
            listed = metadata.block_list.shape[0] + count * self._opened_blocks
            positions, metadata = batch.decode(runs, width, Bucket(count * width, 0, listed * width), metadata)
            tokens = batch.upload(by_row(own, count, width).reshape(-1, 1))
            rows = batch.upload(np.arange(count) * width)
        results = host(tokens, positions, metadata, rows, *rest, **more)
        if self._is_mtp or not metadata.is_prompt:
            hidden = results[0].flatten(0, -2).clone()  # a graph's next replay overwrites its result
            step.passes.append(Pass(requests, runs, (count, width), positions, metadata, hidden))
        return results

    def _sample(self, host: Any, grammar: Any) -> Any:
        if grammar is not None:  # its mask has a row for each draft too
            sizes = [1 + len(self._step.scheduled.get(each, ())) for each in grammar.structured_output_request_ids]
            grammar = dataclasses.replace(grammar, grammar_bitmask=grammar.grammar_bitmask[np.cumsum(sizes) - sizes])
        with torch.inference_mode():
            output = host(grammar)
            if output is not None:
                self._advance()
                self._add_further_tokens(output)
        return output

    def _advance_before_saving(self, host: Any) -> None:
        """A connector saves the drafter's cache too."""
        self._advance()
        host()

    def _advance(self) -> None:
        if self._step.lengths:
            passes = [each if each.metadata.is_prompt else self._verify(each) for each in self._step.passes]
            self._step.lengths, self._proposed = {}, self._drafter.propose(passes)

    def _verify(self, decode: Pass) -> Pass:
        """Gives the pass with its rejected drafts left out."""
        step, batch, (count, width) = self._step, self._batch, decode.shape
        counts = dict.fromkeys(decode.requests, 1)
        sampled = {each: batch.last_sampled(each) for each in decode.requests}
        for depth in range(1, width):
            accepted = {each for each, token in sampled.items() if step.drafts(each)[depth - 1 : depth] == [token]}
            if not accepted:
                break
            logits = self._runner.model.compute_logits(decode.hidden[batch.upload(np.arange(count) * width + depth)])
            tokens, logprobs = self._sample_rows(logits, decode.requests, accepted)
            sampled = {each: token for each, token in zip(decode.requests, tokens, strict=False) if each in accepted}
            for request, token in sampled.items():
                batch.append(request, token)
                counts[request] += 1
            step.further.append((sampled, logprobs))
        kept = zip(decode.runs, counts.values(), strict=True)
        return decode._replace(runs=[run._replace(length=accepted) for run, accepted in kept])

    def _sample_rows(self, logits: torch.Tensor, requests: list[str], wanted: set[str]) -> tuple[list[int], Any]:
        """Only the `wanted` requests draw from their seeded generators."""
        runner, rows = self._runner, len(self._runner.input_batch.req_ids)
        settings = runner._prepare_sampling(False, requests, logits.shape[0])
        drawing = [runner.requests[request].generator for request in wanted]
        settings.generators = {row: each for row, each in settings.generators.items() if each in drawing}
        gaudi.mark_step()
        output = runner.sampler(logits=logits, sampling_metadata=settings)
        gaudi.mark_step()
        logprobs = runner._build_logprobs_output([(requests, output.logprobs_tensors)], rows)
        return output.sampled_token_ids.flatten().cpu().tolist(), logprobs

    def _add_further_tokens(self, output: Any) -> None:
        for tokens, _ in self._step.further:
            for request, token in tokens.items():
                output.sampled_token_ids[output.req_id_to_index[request]].append(token)
        if output.logprobs is not None and self._step.further:
            depths = [output.logprobs, *(logprobs for _, logprobs in self._step.further)]
            fields = zip(*(logprobs[:3] for logprobs in depths), strict=True)  # tokens, values and ranks
            by_request = (np.stack(field, 1).reshape(-1, *field[0].shape[1:]) for field in fields)
            starts = [row * len(depths) for row in range(len(output.sampled_token_ids) + 1)]
            output.logprobs = type(output.logprobs)(*by_request, starts)
