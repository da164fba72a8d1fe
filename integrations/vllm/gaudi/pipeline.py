"""Passes activations from one pipeline stage to the next, which vllm-gaudi's runner does not do."""

from typing import Any

import torch
from vllm.sequence import IntermediateTensors

from dsa_indexer.integrations.vllm.gaudi import support
from dsa_indexer.platforms import Platform

CARRIED = ("hidden_states", "residual")


class Stage:
    """Activations travel as one tensor, [2, tokens, hidden], which the runner takes for input embeddings.

    The runner samples on every stage. An earlier one samples from zeros, and learns the real tokens from the scheduler.
    """

    def __init__(self, runner: Any, group: Any, platform: Platform) -> None:
        self._runner, self._group, self._platform = runner, group, platform
        support.intercept(runner.model.model, "forward", self._forward, "input_ids", "positions")
        support.intercept(runner, "_execute_model_generic", self._run_model, "token_ids")
        if not group.is_last_rank:
            vocabulary = runner.model_config.get_vocab_size()
            runner.model.compute_logits = lambda hidden: hidden.new_zeros((hidden.shape[0], vocabulary))
            support.intercept(runner, "sample_tokens", self._sample_and_forget)

    def _forward(self, host: Any, *args: Any, inputs_embeds: Any = None, **kwargs: Any) -> Any:
        if self._group.is_first_rank:
            kwargs["inputs_embeds"] = inputs_embeds
        else:  # layers update these in place, and a graph's inputs must stay as they are
            copies = (tensor.clone() for tensor in inputs_embeds)
            kwargs["intermediate_tensors"] = IntermediateTensors(dict(zip(CARRIED, copies, strict=True)))
        result = host(*args, **kwargs)
        return result if self._group.is_last_rank else torch.stack([result[name].flatten(0, -2) for name in CARRIED])

    def _run_model(self, host: Any, token_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        config, connected = self._runner.model_config, not kwargs.get("warmup_mode")  # stages warm up side by side
        if not self._group.is_first_rank:
            size = len(CARRIED), token_ids.numel(), config.get_hidden_size()
            kwargs["inputs_embeds"] = received = torch.zeros(size, dtype=config.dtype, device=token_ids.device)
            self._platform.before_collective()
            if connected:
                torch.distributed.recv(received, self._group.prev_rank, self._group.device_group)
        hidden, *others = host(token_ids, *args, **kwargs)
        self._platform.before_collective()
        if connected and not self._group.is_last_rank:
            torch.distributed.send(hidden, self._group.next_rank, self._group.device_group)
        return hidden if self._group.is_last_rank else hidden[0], *others

    def _sample_and_forget(self, host: Any, *args: Any, **kwargs: Any) -> Any:
        known = [(state.output_token_ids, len(state.output_token_ids)) for state in self._runner.requests.values()]
        output = host(*args, **kwargs)
        for tokens, count in known:
            del tokens[count:]
        return output
