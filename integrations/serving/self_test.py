"""Has the device prove a layer: a made-up step through the server's own programs, against a plain computation."""

import torch

from dsa_indexer.hpu import gaudi
from dsa_indexer.hpu.opaque import program_modes
from dsa_indexer.integrations.serving.caches import LayerCaches
from dsa_indexer.integrations.serving.collectives import Collectives
from dsa_indexer.integrations.serving.layer import SparseLayer
from dsa_indexer.integrations.serving.operands import Bucket
from dsa_indexer.integrations.serving.trial import Inputs, Trial
from dsa_indexer.sharding.ranks import on_any_rank

TOLERANCE = 0.05  # of a row's length. BF16 errs by about 0.01, and a tenth of the keys wrong by 0.3
SAMPLED_ROWS = 8
PROBE_WORDS = 4096


def sampled(tokens: list[int], count: int) -> list[int]:
    """Evenly spread, with the last."""
    return tokens[:: -max(len(tokens) // count, 1)][:count]


def find_fault(layer: SparseLayer, bucket: Bucket, layer_caches: LayerCaches, captured: bool) -> str | None:
    """What is wrong on any rank, as every rank learns it. It overwrites the caches.

    Args:
        captured: whether the server replays this bucket as an HPU graph.
    """
    kind = f"prefill of {bucket.requests} x {bucket.width} tokens" if bucket.width else f"decode of {bucket.requests}"
    cause = _find_cause(layer, bucket, layer_caches, captured)
    return cause and f"in a {layer.choose(bucket)} {kind} with {bucket.blocks} blocks, {cause}"


def _find_cause(layer: SparseLayer, bucket: Bucket, layer_caches: LayerCaches, captured: bool) -> str | None:
    """Ranks agree after each stage, so that all make the same collectives."""
    device, ranks = layer.indexer.device, layer.collectives.ranks if layer.collectives else None

    def agreed(fault: str | None) -> str | None:
        return on_any_rank(ranks, device, fault)

    def error(trial: Trial, out: torch.Tensor, uniform: bool = False) -> float:
        count = max(SAMPLED_ROWS, ranks.size if ranks else 1)
        return trial.error(out, sampled(trial.tokens(), count), uniform=uniform)

    def run(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer that selects, and one that shares its indices."""
        with program_modes(device):
            route = layer.plan(inputs.step)
            return route.attend(inputs.attention, inputs.index), route.attend(inputs.attention, None)

    def difference(trial: Trial, outs: tuple[torch.Tensor, ...], what: str) -> str | None:
        worst = max(error(trial, out) for out in outs)
        return agreed(f"{what} is {worst:.0%} away from a plain computation" if worst > TOLERANCE else None)

    if layer.collectives and (fault := agreed(_probe(layer.collectives, device))):
        return fault
    trial = Trial(layer, bucket, layer_caches, seed=1)
    inputs = trial.inputs()
    if fault := difference(trial, run(inputs), "the result"):
        if agreed(None if trial.holds_its_latents() else "unwritten"):
            return f"{fault}, because the cache does not hold the step's latents"
        inputs.attention.q.zero_()  # attention is then the mean of whatever was selected
        if agreed("misselected" if error(trial, run(inputs)[0], uniform=True) > TOLERANCE else None):
            return f"{fault}, because other keys were selected or read"
        return f"{fault}, because of attention's arithmetic: the right keys were selected"
    if not captured:
        return None

    replay = gaudi.as_hpu_graph(lambda *tensors: run(inputs.with_changing(tensors)))
    replay(*inputs.changing())
    trial = Trial(layer, bucket, layer_caches, seed=2)
    return difference(trial, replay(*trial.inputs().changing()), "an HPU graph's replay with new inputs")


def _probe(collectives: Collectives, device: torch.device) -> str | None:
    rank, size = collectives.ranks.rank, collectives.ranks.size
    words = ((1 << 24) - 1 - torch.arange(size * PROBE_WORDS)).float().view(size, -1)  # every bit counts
    total = collectives.sum((words * (torch.arange(size) == rank)[:, None]).to(device))
    received = collectives.exchange((words - rank).to(device))
    if not torch.equal(total.cpu(), words):
        return "an all-reduce of FP32 words is not exact"
    if not torch.equal(received.cpu(), words[rank] - torch.arange(size)[:, None]):
        return "an all-to-all delivered other values than were sent"
    return None
