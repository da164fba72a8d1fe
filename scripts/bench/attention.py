"""`bench --suite attention`: times `SparseAttention` beside its peers, for one tensor-parallel rank's heads."""

import argparse
import functools
import json
from typing import Any, NamedTuple

import torch

from dsa_indexer import Indexer, IndexerConfig, SparseAttention, reference
from dsa_indexer.checks import FP8
from dsa_indexer.latent_format import SCALE_GROUP, AttentionShape
from dsa_indexer.scripts.bench import attention_peers, contest, serving
from dsa_indexer.scripts.bench.attention_peers import PEERS, Inputs
from dsa_indexer.scripts.bench.contest import OURS, Call, Result
from dsa_indexer.scripts.bench.output import printer, table_row
from dsa_indexer.scripts.bench.shapes import BUDGET_MB, K, size_name
from dsa_indexer.scripts.support import options
from dsa_indexer.scripts.support.environment import describe_environment
from dsa_indexer.scripts.support.verify import require

HEADS, TOPK = (8, 16, 128), 2048
SHAPE = AttentionShape(num_heads=128, latent_dim=512, rope_dim=64, scale=192**-0.5)  # DeepSeek V3.2's
NEIGHBOURS_CORRELATION = 0.993  # of their scores: adjacent tokens then share nine tenths of their slots
DECODE_LAYERS, LEAST_CACHED_REQUESTS = 32, 16  # so that a decode's rows come from memory, not from the L2
CHECKED_ROWS, TOLERANCE = 4, 0.03


class Step(NamedTuple):
    kind: str  # "prefill", of one request over BF16 latents, or "decode", of a token a request over packed rows
    tokens: int
    context: int

    @property
    def name(self) -> str:
        return f"{self.kind} {self.tokens} x {size_name(self.context)}"


STEPS = (Step("prefill", 4 * K, 32 * K), *(Step("decode", requests, 32 * K) for requests in (1, 8, 64)))
CPU_STEPS = (Step("prefill", 8, 4 * K), Step("decode", 2, 4 * K))


def run(args: argparse.Namespace) -> int:
    indexer = options.make_indexer(args, IndexerConfig(topk=TOPK, max_num_seqs=64, max_scratch_mb=BUDGET_MB))
    every = CPU_STEPS if indexer.device.type == "cpu" else STEPS
    if not (steps := [step for step in every if args.only in step.name]):
        raise ValueError(
            f"--only must be part of a shape's name in --suite, such as {every[0].name!r}; got {args.only!r}"
        )
    notes: list[str] = []
    modules = attention_peers.importable(indexer.device, notes)
    environment, method = describe_environment(indexer), serving.method(indexer)
    show = printer(args)
    show(*(f"{key}: {value}" for key, value in environment.items()), f"method: {method}", sep="\n")
    show("", table_row("microseconds", "heads", (OURS, *modules)), sep="\n")
    results = []
    for step in steps:
        torch.manual_seed(0)
        latents, slots = (_prefill_inputs if step.kind == "prefill" else _decode_inputs)(step, indexer.device)
        for heads in args.heads or HEADS:
            q = torch.randn(step.tokens, heads, SHAPE.width, device=indexer.device).bfloat16()
            inputs = Inputs(SHAPE._replace(num_heads=heads), q, latents, slots)
            results.append(result := _measure(indexer, step, inputs, modules, notes))
            show(table_row(step.name, heads, (result["microseconds"].get(name, "-") for name in (OURS, *modules))))
    speedups = contest.speedups(results)
    show("", *contest.summary(notes, speedups), sep="\n")
    if args.json:
        report = {"environment": environment, "method": method, "notes": notes}
        print(json.dumps({**report, "results": results, "speedups": speedups}, indent=2))
    return 0


def _prefill_inputs(step: Step, device: torch.device) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Each token's slots are the best of scores that follow an autoregression from token to token."""
    token, position = torch.arange(step.tokens, device=device), torch.arange(step.context, device=device)
    noise = torch.randn(step.tokens, step.context, device=device)
    noise[1:] *= (1 - NEIGHBOURS_CORRELATION**2) ** 0.5
    scores = (NEIGHBOURS_CORRELATION ** (token[:, None] - token).abs()).tril() @ noise
    scores.masked_fill_(position > step.context - step.tokens + token[:, None], -torch.inf)
    slots = scores.topk(TOPK).indices.sort().values.int()
    return torch.randn(step.context, SHAPE.width, device=device).bfloat16(), [slots]


def _decode_inputs(step: Step, device: torch.device) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Each layer reads other rows of one large cache."""
    on_gpu = device.type == "cuda"
    rows = max(step.tokens, LEAST_CACHED_REQUESTS * on_gpu) * step.context
    slots = torch.randint(rows, (DECODE_LAYERS if on_gpu else 1, step.tokens, TOPK), dtype=torch.int32, device=device)
    latents = torch.randn(rows, SHAPE.width, dtype=torch.bfloat16, device=device)
    if device.type != "hpu":  # Gaudi reads no packed rows
        scales = 0.5 ** torch.randint(2, (rows, SHAPE.latent_dim // SCALE_GROUP), device=device).float()
        parts = latents[:, : SHAPE.latent_dim].to(FP8), scales, latents[:, SHAPE.latent_dim :]
        latents = torch.cat([part.contiguous().view(torch.uint8) for part in parts], 1)
    return latents, list(slots)


def _measure(indexer: Indexer, step: Step, inputs: Inputs, modules: dict[str, Any], notes: list[str]) -> Result:
    heads = inputs.shape.num_heads
    entrants = {OURS: functools.partial(_ours, indexer, inputs)}
    entrants |= {name: functools.partial(PEERS[name].prepare, module, inputs) for name, module in modules.items()}
    times = contest.microseconds(
        indexer,
        entrants,
        lambda name, out: _check(inputs, out),
        lambda name, error: notes.append(f"{name} is left out of {step.name} with {heads} heads: {error}"),
    )
    # Where FlashMLA pads its heads, the contest is another one.
    suite = f"{step.kind}, {'under' if heads < attention_peers.FLASH_MLA_HEADS else 'at least'} 64 heads"
    return {"suite": suite, "shape": step.name, "heads": heads, "microseconds": times}


def _ours(indexer: Indexer, inputs: Inputs) -> list[Call]:
    shape, q, latents, layers = inputs
    attention, out = SparseAttention(indexer, *shape), q.new_empty((*q.shape[:2], shape.latent_dim))
    return [functools.partial(attention, q, latents, slots, out=out) for slots in layers]


def _check(inputs: Inputs, out: torch.Tensor) -> None:
    """Holds some rows of the last layer's result against FP64, head by head."""
    shape, q, latents, layers = inputs
    for row in {index * (len(q) - 1) // (CHECKED_ROWS - 1) for index in range(CHECKED_ROWS)}:
        selected = shape.widen(latents.index_select(0, layers[-1][row]).cpu(), torch.float64)
        expected, _ = reference.attend(shape, q[row].cpu(), selected)
        error = float(((out[row].cpu().double() - expected).norm(dim=1) / expected.norm(dim=1)).max())
        require(error <= TOLERANCE, f"a head of row {row} is {error:.1%} away from attention over its slots")
