"""Times `generate` on a model of a few layers, stock and enabled, and gives its peak memory.

The layers have the model's real sizes and random weights. The enabled model's results are checked before it is timed.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import json
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.integrations.transformers import disable, enable, host
from dsa_indexer.integrations.transformers.selector import Queries, Selector
from dsa_indexer.key_format import CACHE_DTYPES
from dsa_indexer.scripts.bench import transformers_models as models
from dsa_indexer.scripts.support import verify
from dsa_indexer.scripts.support.memory import peak_scratch
from dsa_indexer.scripts.support.sizes import size

CHECKED_STEPS = 2  # the prefill, and the first decode
ATTENTION_TOLERANCE = 2**-4  # of a row's norm. Rounding to BF16 stays well within it, and other keys go far beyond
SEARCH_STEPS = 8  # stock's longest prompt is found to within this part of the last one that it took
HEADER = "| Prompt | Model | Prefill, s | Peak, MiB | Decode, ms a token |\n|--:|---|--:|--:|--:|"


@contextlib.contextmanager
def checking(model: Any, cache_dtype: str) -> Iterator[None]:
    """For one call of `generate`, on one prompt without padding. Raises `verify.Mismatch`."""
    checker = Checker(model, cache_dtype)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Selector, "select", lambda *call: checker.select(*call)))
        for module in models.latent_attentions(model):
            stack.enter_context(module.register_forward_hook(checker.check_attention, with_kwargs=True))
        yield


def checked_rows(tokens: int) -> set[int]:
    return {tokens // 2, tokens - 1}


class Checker:
    def __init__(self, model: Any, cache_dtype: str) -> None:
        config = model.config
        fields = {"num_heads": config.index_n_heads, "head_dim": config.index_head_dim, "topk": config.index_topk}
        self._judge = Indexer(IndexerConfig(**fields, cache_dtype=cache_dtype), model.device, "reference")
        self._ratio = getattr(models.indexers(model)[0], "compress_rate", 1)
        self._select = Selector.select
        self._steps: Counter[Any] = Counter()
        self._tokens: Counter[int] = Counter()
        self._latents: dict[Any, list[torch.Tensor]] = {}
        self._selected: dict[int, torch.Tensor] = {}  # the latest indexer's rows, which later layers may share

    def select(
        self, selector: Selector, layer: int, queries: Queries, keys: torch.Tensor, weights: torch.Tensor, *rest: Any
    ) -> torch.Tensor:
        """Holds the selection against FP64, on the queries and keys that the module made."""
        if not self._is_checked(layer):
            return self._select(selector, layer, queries, keys, weights, *rest)
        tokens, q_rows = weights.shape[1], {}

        def recorded(piece: slice) -> torch.Tensor:
            q = queries(piece)
            q_rows.update(
                {
                    row: q[0, row - piece.start].clone()
                    for row in checked_rows(tokens)
                    if piece.start <= row < piece.stop
                }
            )
            return q

        indices = self._select(selector, layer, recorded, keys, weights, *rest)
        stored = verify.quantized_keys(self._judge, keys[0])
        for row, q in q_rows.items():
            visible = stored.first((self._tokens[layer] + row + 1) // self._ratio)
            verify.check_random_row(self._judge, q, weights[0, row], visible, indices[0, row])
        self._selected = {row: indices[0, row].clone() for row in q_rows}
        self._tokens[layer] += tokens
        return indices

    def check_attention(self, module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        """Holds the output against the selected keys and values, as transformers' own functions make them."""
        if not self._is_checked(module):
            return
        hidden, (cos, sin) = kwargs["hidden_states"], kwargs["position_embeddings"]
        rope, nope = host.modeling(module).apply_rotary_pos_emb_interleave, module.qk_nope_head_dim
        widths = module.kv_lora_rank, module.qk_rope_head_dim
        latent, rotary = module.kv_a_proj_with_mqa(hidden)[:, None].split(widths, 3)
        steps = self._latents.setdefault(module, [])
        steps.append(torch.cat((module.kv_a_layernorm(latent), rope(rotary, rotary, cos, sin)[1]), 3))
        latents = torch.cat(steps, 2)
        for row, selected in self._selected.items():
            keys, values = module.expand_kv(*latents[:, :, selected[selected >= 0].long()].split(widths, 3))
            q = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(hidden[:, row]))).view(
                1, -1, 1, module.qk_head_dim
            )
            q_rotary = rope(q[..., nope:], q[..., nope:], cos[:, row, None], sin[:, row, None])[0]
            logits = torch.cat((q[..., :nope], q_rotary), 3).float() @ keys.float().mT * module.scaling
            expected = module.o_proj((logits.softmax(3) @ values.float()).flatten().to(hidden.dtype)).float()
            error = float((output[0][0, row] - expected).norm() / expected.norm())
            verify.require(error < ATTENTION_TOLERANCE, f"layer {module.layer_idx}'s attention is off by {error:.1%}")

    def _is_checked(self, caller: Any) -> bool:
        self._steps[caller] += 1
        return self._steps[caller] <= CHECKED_STEPS


class Run(NamedTuple):
    tokens: torch.Tensor  # the prompt's too
    cache: Any
    seconds: list[float]  # of each step

    @property
    def decode_cell(self) -> str:
        return f"{1e3 * statistics.median(self.seconds[1:]):,.2f}"


class Bench:
    def __init__(self, family: str, args: argparse.Namespace) -> None:
        fields = {**({} if args.tiny else models.real_sizes(family)), **args.fields}
        with torch.device(args.device):
            self.model = models.build(family, getattr(torch, args.dtype), **fields)
        self.model.set_experts_implementation("eager")
        self._args, self._meter = args, Indexer(IndexerConfig(), self.model.device, "reference")
        self._stock_cells: dict[int, str | None] = {}
        self.wrong = 0

    def lengths(self) -> list[int]:
        """Those asked for, and the longest that stock reaches if that lies between two of them."""
        asked = sorted(set(self._args.context))
        reached = list(itertools.takewhile(self._stock, asked))
        if not 0 < len(reached) < len(asked):
            return asked
        low, high, step = reached[-1], asked[len(reached)], max(reached[-1] // SEARCH_STEPS, 1)
        while high - low > step:
            middle = low + max((high - low) // (2 * step), 1) * step
            low, high = (middle, high) if self._stock(middle) else (low, middle)
        return sorted({*asked, low})

    def compare(self, length: int) -> None:
        """Where stock cannot take the prompt, it decodes from the cache that the enabled model has filled."""
        stock, run = self._stock(length), None
        for cache_dtype in self._args.cache_dtype or [None]:
            run = None  # frees its cache
            try:
                run, cells = self._enabled(length, cache_dtype)
            except torch.OutOfMemoryError:
                cells = "Out of memory | |"
            except verify.Mismatch as error:
                cells, self.wrong = f"Wrong: {error} | |", self.wrong + 1
            name = f"Enabled, {cache_dtype.upper()} keys" if cache_dtype else "Enabled"
            print(f"| {length:,} | {name} | {cells} |", flush=True)
        if stock is None:
            stock = "Out of memory | |"
            with contextlib.suppress(torch.OutOfMemoryError):
                disable(self.model)
                stock += "" if run is None else f" {self._continued(run).decode_cell}"
        print(f"| {length:,} | Stock | {stock} |", flush=True)

    def _continued(self, run: Run) -> Run:
        if models.latent_attentions(self.model):  # V4's cache cannot be cropped
            self._generate(run.tokens, run.cache)  # cuDNN's attention builds a plan for each new length
            run.cache.crop(-self._args.new_tokens)
        return self._generate(run.tokens, run.cache)

    def _stock(self, length: int) -> str | None:
        """None if it runs out of memory, as it then would on any longer prompt."""
        if any(cells is None and failed <= length for failed, cells in self._stock_cells.items()):
            return None
        if length not in self._stock_cells:
            self._stock_cells[length], prompt = None, self._prompt(length)
            disable(self.model)
            with contextlib.suppress(torch.OutOfMemoryError):
                self._generate(prompt)
                self._stock_cells[length] = self._measure(prompt, lambda: None)[1]
        return self._stock_cells[length]

    def _enabled(self, length: int, cache_dtype: str | None) -> tuple[Run, str]:
        overrides: dict[str, Any] = {"cache_dtype": cache_dtype} if cache_dtype else {}
        switch = functools.partial(enable, self.model, **overrides)
        switch()
        prompt = self._prompt(length)
        with checking(self.model, cache_dtype or "bf16"):
            checked = self._generate(prompt).tokens
        run, cells = self._measure(prompt, switch)
        verify.require(torch.equal(run.tokens, checked), "the timed run gave other tokens than the checked one")
        return run, cells

    def _measure(self, prompt: torch.Tensor, switch: Callable[[], object]) -> tuple[Run, str]:
        """The peak is that of a first call after `switch`, so it includes the scratch that a back end holds."""
        runs: list[Run] = []
        switch()
        peak = peak_scratch(self._meter, lambda: runs.append(self._generate(prompt)))
        run = runs[0] if prompt.is_cuda else self._generate(prompt)  # elsewhere, counting bytes takes time
        return run, f"{run.seconds[0]:,.3f} | {peak / 2**20:,.0f} | {run.decode_cell}"

    def _prompt(self, length: int) -> torch.Tensor:
        if self.model.device.type == "cuda":  # blocks of another run's sizes would fragment this one's memory
            gc.collect()
            torch.cuda.empty_cache()
        shape, random = (1, length), torch.Generator().manual_seed(0)
        return torch.randint(1, self.model.config.vocab_size, shape, generator=random).to(self.model.device)

    def _generate(self, tokens: torch.Tensor, cache: Any = None) -> Run:
        import transformers

        cache, times = transformers.DynamicCache(config=self.model.config) if cache is None else cache, []

        def note_time(_: Any = None, scores: Any = None) -> Any:
            self._meter.runtime.platform.synchronize()
            times.append(time.perf_counter())
            return scores

        options = {"max_new_tokens": self._args.new_tokens, "do_sample": False, models.CACHE_ARGUMENT: cache}
        note_time()
        tokens = self.model.generate(
            tokens, attention_mask=torch.ones_like(tokens), logits_processor=[note_time], **options
        )
        return Run(tokens, cache, [stop - start for start, stop in itertools.pairwise(times)])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(models.FAMILIES), nargs="+", default=["deepseek_v32"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--context", type=size, nargs="+", default=[8192, 32768, 131072], help="the prompts' lengths")
    parser.add_argument("--new-tokens", type=size, default=8)
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--cache-dtype", choices=CACHE_DTYPES, nargs="+", help="as for enable; each gets a row")
    parser.add_argument("--tiny", action="store_true", help="the sizes of the tests' models")
    parser.add_argument("--fields", type=json.loads, default={}, metavar="JSON", help="changes to the model's config")
    args = parser.parse_args(argv)
    if args.new_tokens < 2:
        parser.error(f"--new-tokens must be at least 2, got {args.new_tokens}")
    wrong = 0
    for family in args.model:
        bench = Bench(family, args)
        device, layers = bench.model.device, bench.model.config.num_hidden_layers
        chip = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
        versions = f"transformers {host.version()}, torch {torch.__version__}"
        print(f"{layers} layers of {family} on {chip}, {versions}\n\n{HEADER}", flush=True)
        for length in bench.lengths():
            bench.compare(length)
        wrong += bench.wrong
        del bench
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
