"""Watches one worker of vllm-gaudi's engine. `start` and `report` are called in the worker's process."""

import random
import sys

import torch

from dsa_indexer import Indexer
from dsa_indexer.integrations.serving.layer import SparseLayer
from tests.support.gaudi import runner_metadata
from tests.support.gaudi.stand_in import ROOT

seen = {"prefills": [], "routes": [], "selections": [], "drafts": [], "accepted": [], "swaps": 0}
planned = {}


def note_selections():
    """As (keys seen, positions chosen). It is an operator, so that compiled and replayed graphs call it too."""
    select = Indexer.select

    @torch.library.custom_op("dsa_tests::note", mutates_args=())
    def note(indices: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        rows = zip(visible.tolist(), indices.tolist(), strict=False)
        seen["selections"] += [(keys, chosen) for keys, chosen in rows if keys > len(chosen)]
        return indices.clone()

    def noting(indexer, plan, *operands):
        indices = select(indexer, plan, *operands)
        return indices if indices.is_meta else note(indices, plan.visible)

    note.register_fake(lambda indices, visible: indices.new_empty(indices.shape))
    Indexer.select = noting


def note_routes():
    """By bucket, since a replayed step plans nothing."""
    plan = SparseLayer.plan

    def noting(layer, step):
        route = plan(layer, step)
        planned[step.bucket] = f"{route.name} {type(step).__name__.lower()}"
        return route

    SparseLayer.plan = lambda layer, step, *named: plan(layer, step, *named) if named else noting(layer, step)


def start(worker, hints):
    runner = worker.model_runner
    if not hasattr(worker, "_step"):  # the stock one
        return
    seen["selections"].clear()
    seen["warmed"] = graphs()
    seen["latent scales"] = [float(layer.attention.dsa_latent_scale or 1) for layer in worker._layers]
    seen["quantised"] = [
        name for name, weight in runner.model.named_parameters() if weight.dtype == torch.float8_e4m3fn
    ]

    def note_step(tokens, positions, metadata, *_, **__):
        seen["routes"].append(runner_metadata.as_step(metadata).bucket)
        if metadata.is_prompt:
            seen["prefills"].append([metadata.seq_lens_tensor.tolist(), metadata.context_lens_tensor.tolist()])

    before(runner, "_execute_model_generic", note_step)
    before(runner.defragmenter, "_swap", lambda pairs, _: seen.update(swaps=seen["swaps"] + len(pairs)))
    runner.apply_grammar_bitmask = lambda *_: None  # it needs pinned memory, and the tests' grammar allows all
    if hints:
        improve_drafts(worker, hints)


def report(worker):
    card = sys.modules[ROOT].card
    routes = [planned.get(bucket) for bucket in seen["routes"]]
    return seen | {"routes": routes, "in all": graphs(), "replays": card.replays, "pinned bytes": card.pinned_bytes}


def improve_drafts(worker, hints):
    """A random model accepts few drafts, so some are replaced with the right tokens. Some are also cut short."""
    speculation, rng = worker._speculation, random.Random(0)
    take, states = speculation.take_drafts, worker.model_runner.requests

    def improved():
        proposed = take()
        seen["accepted"] += [len(speculation._step.further)]
        for request, drafts in proposed.items():
            known = states[request].prompt_token_ids + states[request].output_token_ids
            if states[request].output_token_ids:
                seen["drafts"].append((known, drafts))
                right = next((tokens[len(known) :] for tokens in hints if tokens[: len(known)] == known), [])
                depth = speculation._width - 1
                right = right[: rng.choice((0, 1, depth, depth, depth))]
                proposed[request] = (right + drafts[len(right) :])[: rng.choice((1, depth, depth, depth))]
        return proposed

    speculation.take_drafts = improved


def before(owner, name, action):
    method = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (action(*args, **kwargs), method(*args, **kwargs))[1])


def graphs():
    """Our compiled programs, each of which has a code object in the runner's file; HPU graphs; and our recipes."""
    from torch._dynamo.convert_frame import output_codes

    card = sys.modules[ROOT].card
    programs = sum(code().co_filename.endswith("hpu_indexer/runner.py") for code in output_codes.seen if code())
    return [programs, card.captures, len(card.recipes)]
