"""Proposes each request's next drafts, once a step's tokens are known."""

from typing import Any

import numpy as np
import torch
from vllm_gaudi.v1.worker.hpu_model_runner import trim_attn_metadata

from dsa_indexer.hpu import gaudi
from dsa_indexer.integrations.serving.operands import Bucket
from dsa_indexer.integrations.vllm.gaudi import support
from dsa_indexer.integrations.vllm.gaudi.drafts.batch import Batch, Pass
from dsa_indexer.integrations.vllm.gaudi.drafts.rows import Run, by_row

Drafts = dict[str, list[int]]


class NgramDrafter:
    def __init__(self, runner: Any, depth: int, most_requests: int | None) -> None:
        parameters = "num_speculative_tokens", "sampled_token_ids", "num_tokens_no_spec", "token_ids_cpu"
        support.require_method(runner.drafter, "propose", *parameters)
        self._runner, self._depth, self._most_requests = runner, depth, most_requests

    def propose(self, passes: list[Pass]) -> Drafts:
        batch, states = self._runner.input_batch, self._runner.requests
        requests = batch.req_ids[: self._most_requests]  # warmup may have more than the proposer has room for
        sampled = [states[request].output_token_ids[-1:] for request in requests]
        drafts = self._runner.drafter.propose(self._depth, sampled, batch.num_tokens_no_spec, batch.token_ids_cpu)
        return dict(zip(requests, drafts, strict=True))


class MtpDrafter:
    """Repeats each of the target's passes, one token ahead. A decode's is followed by one for each further draft.

    So every shape follows from a bucket of the target's: warmup meets them all, and data-parallel ranks agree.
    """

    def __init__(self, runner: Any, batch: Batch, depth: int) -> None:
        support.require_method(runner, "_use_graphs", "attn_metadata", "batch_size")
        support.require(runner.drafter.model, "flatten_input", "compute_logits")
        runner.drafter.model.flatten_input = True  # the layer takes flat tokens, as on other devices
        self._runner, self._batch, self._depth = runner, batch, depth

    def propose(self, passes: list[Pass]) -> Drafts:
        drafted = [torch.stack(self._follow(each), 1) for each in passes]
        return {
            request: drafts
            for each, tokens in zip(passes, drafted, strict=True)
            for request, drafts in zip(each.requests, tokens.tolist(), strict=False)
        }

    def _follow(self, target: Pass) -> list[torch.Tensor]:
        """Each depth's drafts, [requests]. The runs hold only the tokens that were accepted."""
        batch, (requests, width) = self._batch, target.shape
        runs = zip(target.requests, target.runs, strict=True)
        following = by_row([batch.tokens(request, run.first + 1, run.length) for request, run in runs], requests, width)
        last_rows = np.arange(requests) * width + by_row([[run.length - 1] for run in target.runs], requests, 1)[:, 0]
        tokens = batch.upload(following.reshape(-1, 1))
        drafts, hidden = self._draft(tokens, target.positions, target.hidden, target.metadata, last_rows)
        if target.metadata.is_prompt:
            return [drafts]
        bucket, chain = Bucket(requests, 0, target.metadata.block_list.shape[0] // width), [drafts]
        for ahead in range(self._depth - 1):
            next_runs = [Run(first + count + ahead, 1, blocks) for first, count, blocks in target.runs]
            positions, metadata = batch.decode(next_runs, 1, bucket, target.metadata)
            drafts, hidden = self._draft(drafts[:, None].clone(), positions, hidden, metadata, np.arange(requests))
            chain.append(drafts)
        return chain

    def _draft(
        self, tokens: torch.Tensor, positions: torch.Tensor, hidden: torch.Tensor, metadata: Any, rows: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens that follow `rows`, and the states from which to draft further."""
        model = self._runner.drafter.model
        graphs = {"bypass_hpu_graphs": not self._runner._use_graphs(metadata, len(rows))} if gaudi.is_lazy() else {}
        results = model.forward(
            input_ids=tokens,
            positions=positions.flatten().clone(),
            hidden_states=hidden,
            inputs_embeds=None,
            attn_metadata=trim_attn_metadata(metadata),
            **graphs,
        )
        picked = self._batch.upload(rows)
        for_logits, recycled = (result.index_select(0, picked) for result in results)
        return model.compute_logits(for_logits).argmax(1).int(), recycled
