"""Drafts, around a small runner whose model is a digest of whatever its block lists let it read."""

import dataclasses
import importlib
import random
from types import SimpleNamespace as Space
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_indexer import IndexerConfig
from tests.integrations.vllm.gaudi.reduced_host import imported, make_host
from tests.support.gaudi.stand_in import gaudi_stand_in

BLOCK, BLOCKS, LIMIT, VOCABULARY, BATCH = 4, 64, 40, 11, 4


def next_token(tokens):
    return sum(place * token for place, token in enumerate(tokens, 1)) % VOCABULARY


@dataclasses.dataclass
class Metadata:
    is_prompt: bool
    slot_mapping: torch.Tensor
    block_list: torch.Tensor
    block_groups: torch.Tensor = None
    block_usage: torch.Tensor = None


class Logprobs(NamedTuple):
    tokens: np.ndarray
    values: np.ndarray
    ranks: np.ndarray
    starts: list = None


class Model:
    """As a drafter, it caches each token's successor, and is told the first token by its hidden states."""

    flatten_input = True

    def __init__(self, drafts=False):
        self.cache, self.drafts, self.shapes = torch.full(((BLOCKS + 1) * BLOCK,), -1), drafts, set()

    def forward(self, input_ids, positions, attn_metadata, hidden_states=None, **_):
        step, rows = attn_metadata, []
        self.cache[step.slot_mapping.flatten()] = input_ids.flatten().long()
        self.shapes |= set() if step.is_prompt else {(len(input_ids), len(step.block_list))}
        for row, position in enumerate(positions.flatten().tolist()):
            own = torch.ones(len(step.block_list), dtype=torch.bool) if step.is_prompt else step.block_groups == row
            pages = self.cache.view(-1, BLOCK)[step.block_list[own]]
            seen = (
                pages.flatten()[: position + 1]
                if step.is_prompt
                else pages[torch.arange(BLOCK) < step.block_usage[own, None]]
            )
            assert len(seen) in (0, position + 1)
            history = [int(hidden_states[row, 1])] * self.drafts + seen.tolist() if self.drafts else seen.tolist()
            rows.append([next_token(history), *history[:1], 0][:2])
        return (torch.tensor(rows),) * 2 if self.drafts else torch.tensor(rows)

    def compute_logits(self, hidden):
        return torch.eye(VOCABULARY)[hidden[:, 0]]


class Runner:
    """It prefills whole prompts one by one. Its defragmenter has reversed the blocks."""

    _PAD_BLOCK_ID, device = BLOCKS, "cpu"

    def __init__(self, prompts, rng):
        self.model, self.drafter = Model(), Space(model=Model(drafts=True), propose=self.guess)
        self.vllm_config, self.bucketing_manager, self.rng = Space(), Space(num_speculative_tokens=1), rng
        names, known = list(prompts), np.array([len(prompt) for prompt in prompts.values()])
        tokens = np.array([np.pad(prompt, (0, LIMIT - len(prompt))) for prompt in prompts.values()])
        places = {name: row for row, name in enumerate(names)}
        self.input_batch = Space(req_ids=names, req_id_to_index=places, token_ids_cpu=tokens, num_tokens=known.copy())
        self.input_batch.num_tokens_no_spec, fields = known, {"num_computed_tokens": 0, "generator": None}
        self.requests = {
            name: Space(**fields, output_token_ids=[], block_ids=([],), sampling_params=Space(structured_outputs=None))
            for name in names
        }

    def guess(self, num_speculative_tokens, sampled_token_ids, num_tokens_no_spec, token_ids_cpu):
        guesses = []
        for tokens, known in zip(token_ids_cpu.tolist(), num_tokens_no_spec, strict=True):
            del tokens[known:]
            for _ in range(self.rng.randint(0, num_speculative_tokens)):
                tokens.append(self.rng.choice((*[next_token(tokens)] * 4, 0, -1)))
            guesses.append(tokens[known:])
        return guesses

    def execute_model(self, scheduler_output):
        assert not scheduler_output.scheduled_spec_decode_tokens
        self.step = scheduler_output

    def sample_tokens(self, grammar_output):
        batch, ((prefills, _), _) = self.input_batch, self._prepare_inputs(self.step)
        logits = [self.prefill(name) for (name,) in prefills.request_ids] or [self.decode()]
        sampled = self.sampler(torch.cat(logits), None)
        tokens = sampled.sampled_token_ids[: len(batch.req_ids)].tolist()
        for row, (name, (token,)) in enumerate(zip(batch.req_ids, tokens, strict=True)):
            self.requests[name].output_token_ids.append(token)
            batch.token_ids_cpu[row, batch.num_tokens_no_spec[row]] = token
            batch.num_tokens_no_spec[row] += 1
        logprobs = self._build_logprobs_output([(batch.req_ids, sampled.logprobs_tensors)], len(tokens))
        self.maybe_wait_for_kv_save()
        return Space(sampled_token_ids=tokens, req_id_to_index=batch.req_id_to_index, logprobs=logprobs)

    def prefill(self, name):
        places, row = torch.arange(self.step.num_scheduled_tokens[name]), self.input_batch.req_id_to_index[name]
        blocks = torch.tensor(self._resolve_all_blocks(self.requests[name].block_ids)[0])
        metadata = Metadata(True, blocks[places // BLOCK] * BLOCK + places % BLOCK, blocks)
        tokens = torch.tensor(self.input_batch.token_ids_cpu[None, row, : len(places)])
        return self._execute_model_generic(tokens, places[None], metadata, places[-1:])[1]

    def decode(self):
        assert set(self.step.num_scheduled_tokens.values()) == {1}
        rows, listed = torch.zeros((BATCH, 1), dtype=torch.long), torch.zeros(BATCH * LIMIT // BLOCK, dtype=torch.long)
        return self._execute_model_generic(rows, rows, Metadata(False, rows, listed, listed, listed), None)[1]

    def _prepare_inputs(self, scheduler_output):
        prompts = [[name] for name, state in self.requests.items() if not state.num_computed_tokens]
        return (Space(request_ids=prompts), None), (Space(num_decodes=len(self.requests) - len(prompts)), None)

    def _execute_model_generic(self, token_ids, position_ids, attn_metadata, logits_indices):
        hidden = self.model.forward(token_ids, position_ids, attn_metadata)
        return hidden, self.model.compute_logits(hidden[logits_indices])

    def sampler(self, logits, sampling_metadata):
        return Space(sampled_token_ids=logits.argmax(1, True), logprobs_tensors=logits.argmax(1, True).numpy())

    def _build_logprobs_output(self, logprobs_segments, num_output_rows):
        tokens = logprobs_segments[0][1][:num_output_rows]
        return Logprobs(tokens, -tokens, tokens[:, 0])

    def _resolve_all_blocks(self, tables):
        return [[BLOCKS - 1 - block for block in table] for table in tables]

    def _prepare_sampling(self, batch_changed, request_ids, pad_to):
        return Space(generators={})

    def _use_graphs(self, attn_metadata, batch_size):
        return False

    def maybe_wait_for_kv_save(self):
        self.saved = self.drafter.model.cache.clone()


def generate(runner, speculation, depth):
    """Schedules as vLLM does, until one request is full. Gives the most tokens that any got in a step."""
    batch, free, drafts, most = runner.input_batch, list(range(BLOCKS)), {}, 0
    while batch.num_tokens_no_spec.max() < LIMIT:
        lengths = {}
        for (name, state), known in zip(runner.requests.items(), batch.num_tokens_no_spec.tolist(), strict=True):
            drafts[name] = drafts.get(name, [])[: LIMIT - 1 - known]
            state.num_computed_tokens = known - 1 if state.output_token_ids else 0
            lengths[name] = known + len(drafts[name]) - state.num_computed_tokens
            while len(state.block_ids[0]) * BLOCK < min(known + len(drafts[name]) + depth, LIMIT):
                state.block_ids[0].append(free.pop(runner.rng.randrange(len(free))))
        runner.execute_model(Space(num_scheduled_tokens=lengths, scheduled_spec_decode_tokens=drafts))
        output = runner.sample_tokens(None)
        assert torch.equal(runner.saved, runner.drafter.model.cache)
        for row, (tokens, state) in enumerate(zip(output.sampled_token_ids, runner.requests.values(), strict=True)):
            start = output.logprobs.starts[row] if output.logprobs.starts else row
            assert output.logprobs.tokens[start : start + len(tokens), 0].tolist() == tokens
            assert state.output_token_ids[-len(tokens) :] == tokens
        drafts, most = speculation.take_drafts(), max(most, *map(len, output.sampled_token_ids))
    return most


@pytest.mark.parametrize("is_mtp", [False, True])
@settings(max_examples=12)
@given(st.integers(1, 6), st.integers(1, BATCH), st.integers())
def test_drafts_of_any_depth_change_no_token(is_mtp, depth, requests, seed):
    rng = random.Random(seed)
    prompts = {str(name): [rng.randrange(VOCABULARY) for _ in range(rng.randint(1, 14))] for name in range(requests)}
    config = IndexerConfig(block_size=BLOCK, max_model_len=LIMIT, topk=8, num_speculative_tokens=depth)
    with gaudi_stand_in(), imported(make_host(False).modules):
        module, runner = (
            importlib.import_module("dsa_indexer.integrations.vllm.gaudi.drafts.speculation"),
            Runner(prompts, rng),
        )
        most = generate(runner, module.Speculation(runner, config, is_mtp), depth)
    for name, tokens in prompts.items():
        for token in runner.requests[name].output_token_ids:
            assert token == next_token(tokens)
            tokens.append(token)
    assert most == 1 + depth if is_mtp else most > 1
    assert len(runner.model.shapes) == 1
    assert len(runner.drafter.model.shapes) == min(depth, 2) * is_mtp
