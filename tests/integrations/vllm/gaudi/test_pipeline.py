"""Three stages of a model that adds to its activations in place."""

import importlib
import queue
from types import SimpleNamespace as Space

import torch

from dsa_indexer.platforms import Platform
from tests.integrations.vllm.gaudi.reduced_host import imported, make_host


class Runner:
    def __init__(self, rank):
        def forward(input_ids, positions, intermediate_tensors=None, inputs_embeds=None):
            embedded = {"hidden_states": input_ids.view(-1, 1) * torch.ones(2), "residual": torch.zeros(1, 3, 2)}
            states = intermediate_tensors if rank else embedded
            states["hidden_states"].mul_(2), states["residual"].add_(rank)
            return states if rank < 2 else states["hidden_states"] + states["residual"]

        self.model = Space(model=Space(forward=forward), compute_logits=lambda hidden: hidden)
        self.model_config = Space(get_vocab_size=lambda: 2, get_hidden_size=lambda: 2, dtype=torch.float32)
        self.requests = {"a": Space(output_token_ids=[7])}

    def _execute_model_generic(self, token_ids, inputs_embeds=None, warmup_mode=False):
        hidden = self.model.model.forward(input_ids=token_ids, positions=None, inputs_embeds=inputs_embeds)
        return hidden, self.model.compute_logits(hidden.view(-1, 2)[2:3])

    def sample_tokens(self, warmup):
        _, logits = self._execute_model_generic(torch.tensor([[3, 4, 5]]), warmup_mode=warmup)
        self.requests["a"].output_token_ids.append(int(logits[0, 0]))


def test_activations_reach_the_last_stage_which_alone_keeps_its_token(monkeypatch):
    inboxes, runners = [queue.SimpleQueue() for _ in range(3)], [Runner(rank) for rank in range(3)]
    monkeypatch.setattr("torch.distributed.send", lambda tensor, rank, group: inboxes[rank].put(tensor))
    monkeypatch.setattr("torch.distributed.recv", lambda out, rank, group: out.copy_(inboxes[rank + 1].get_nowait()))
    with imported(make_host(False).modules):
        stage = importlib.import_module("dsa_indexer.integrations.vllm.gaudi.pipeline").Stage
        for rank, runner in enumerate(runners):
            place = {
                "is_first_rank": rank == 0,
                "is_last_rank": rank == 2,
                "prev_rank": rank - 1,
                "next_rank": rank + 1,
            }
            stage(runner, Space(**place, device_group=None), Platform(torch.device("cpu")))
    runners[1].sample_tokens(warmup=True)
    assert all(inbox.empty() for inbox in inboxes)
    for runner in runners:
        runner.sample_tokens(warmup=False)
    assert [runner.requests["a"].output_token_ids for runner in runners] == [[7], [7], [7, 5 * 8 + 3]]
