"""Checks one layer's indexer module, stock and enabled, and then gives its time and peak memory.

The indexer has the model's real sizes and random BF16 weights; the layer around it is tiny, and is not timed.
"""

import argparse
import copy
import functools
import statistics
import sys
import time
from importlib import metadata
from typing import Any
from unittest import mock

import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.integrations.transformers import disable, enable
from dsa_indexer.integrations.transformers.selector import Selector
from dsa_indexer.scripts.bench import transformers_models as models
from dsa_indexer.scripts.support import verify
from dsa_indexer.scripts.support.memory import peak_scratch

REAL_SIZES = ("hidden_size", "q_lora_rank", "index_n_heads", "index_head_dim", "index_topk")
ONE_LAYER: dict[str, dict[str, Any]] = {
    "deepseek_v32": {"qk_rope_head_dim": 64},
    "glm_moe_dsa": {"qk_rope_head_dim": 64, "indexer_types": ["full"]},
    "deepseek_v4": {"head_dim": 256, "layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"]},
}
TINY = {"qk_rope_head_dim": 8, "head_dim": 32}
FILL_TOKENS, REPEATS, CHECKED_ROWS = 4096, 5, 3


class Reached(Exception):
    pass


class Layer:
    def __init__(self, args: argparse.Namespace) -> None:
        import transformers

        defaults = transformers.AutoConfig.for_model(args.model)
        fields = {name: TINY.get(name, value) if args.tiny else value for name, value in ONE_LAYER[args.model].items()}
        if not args.tiny:
            fields.update({name: getattr(defaults, name) for name in (*REAL_SIZES, "initializer_range")})
        with torch.device(args.device):
            self.model = models.build(args.model, num_hidden_layers=1, **fields).bfloat16()
        self.model.set_experts_implementation("eager")
        (self.module,) = models.indexers(self.model)
        self.device, self.ratio = self.model.device, getattr(self.module, "compress_rate", 1)
        self.unscored_tokens = (self.module.index_topk + 1) * self.ratio - 1
        if not (args.context > self.unscored_tokens and 1 < args.chunk < args.context):
            raise SystemExit(f"--context must exceed {self.unscored_tokens} and --chunk, and --chunk must exceed 1")
        self.inputs = torch.randn((1, args.context, self.model.config.hidden_size), device=self.device).bfloat16()
        self.cache, self.cached = transformers.DynamicCache(config=self.model.config), 0

    def arguments(self, tokens: int) -> Any:
        """What the model passes its indexer for the last `tokens` tokens. Ask for fewer each time."""
        enable(self.model)
        while self.cached < self.inputs.shape[1] - tokens:
            self._run(min(self.cached + FILL_TOKENS, self.inputs.shape[1] - tokens), self.cache)
            self.cached = self.cache.get_seq_length()

        def stop(module: Any, args: Any, kwargs: Any) -> None:
            raise Reached(args, kwargs)

        try:
            with self.module.register_forward_pre_hook(stop, with_kwargs=True):
                self._run(self.inputs.shape[1], copy.deepcopy(self.cache))
        except Reached as reached:
            return reached.args

    def call(self, args: Any, kwargs: Any) -> Any:
        """One call of the indexer, on a copy of the cache."""

        def own(value: Any) -> Any:
            return copy.deepcopy(value) if isinstance(value, type(self.cache)) else value

        args, kwargs = [own(value) for value in args], {name: own(value) for name, value in kwargs.items()}
        return lambda: self.module(*args, **kwargs)

    def _run(self, stop: int, cache: Any) -> Any:
        name = "cache" if models.RELEASE >= (5, 24) else "past_key_values"
        self.model.model(inputs_embeds=self.inputs[:, self.cached : stop], use_cache=True, **{name: cache})


def checked(layer: Layer, arguments: Any, cache_dtype: str) -> torch.Tensor:
    """Holds a few rows against FP64, on the queries and keys that the module made."""
    config, select, seen = layer.model.config, Selector.select, []

    def recording(*call: Any) -> torch.Tensor:
        seen.append(call[2:5])
        return select(*call)

    with mock.patch.object(Selector, "select", recording):
        indices = layer.call(*arguments)()[0]
    (q,), (keys,), (weights,) = seen[0]
    fields = {"num_heads": config.index_n_heads, "head_dim": config.index_head_dim, "topk": config.index_topk}
    judge = Indexer(IndexerConfig(**fields, cache_dtype=cache_dtype), layer.device, "reference")
    keys = verify.quantized_keys(judge, keys)
    for row in {len(q) - 1 - len(q) * part // (CHECKED_ROWS + 1) for part in range(CHECKED_ROWS)}:
        visible = (layer.inputs.shape[1] - len(q) + row + 1) // layer.ratio
        if visible > config.index_topk:
            verify.check_random_row(judge, q[row], weights[row], keys.first(visible), indices[row])
    return indices


def share_in_common(layer: Layer, ours: torch.Tensor, stock: torch.Tensor) -> Any:
    """Over the rows that have more keys than they select."""
    scored = layer.inputs.shape[1] - layer.unscored_tokens
    ours, stock = (rows[-scored:].long().contiguous() for rows in (ours, stock))
    return float((ours.gather(1, torch.searchsorted(ours, stock).clamp(max=ours.shape[1] - 1)) == stock).float().mean())


def cells(layer: Layer, arguments: Any, switch: Any) -> Any:
    """The peak is that of a first call after `switch`, so it includes the scratch that a back end goes on holding."""
    meter, times = Indexer(IndexerConfig(), layer.device, "reference"), []
    for _ in range(REPEATS):
        call = layer.call(*arguments)
        meter.runtime.platform.synchronize()
        start = time.perf_counter()
        call()
        meter.runtime.platform.synchronize()
        times.append(time.perf_counter() - start)
    switch()
    return f"{1e3 * statistics.median(times):,.2f} | {peak_scratch(meter, layer.call(*arguments)) / 2**20:,.0f}"


def enabled_cells(layer: Layer, arguments: Any, stock: Any, cache_dtype: str) -> Any:
    switch = functools.partial(enable, layer.model, **({"cache_dtype": "fp8"} if cache_dtype == "fp8" else {}))
    switch()
    indices = checked(layer, arguments, cache_dtype)
    if stock is None:
        return f"{cells(layer, arguments, switch)} |"
    common = share_in_common(layer, indices, stock)
    verify.require(cache_dtype == "fp8" or common > 0.999, f"only {common:.3%} of stock's keys are selected")
    return f"{cells(layer, arguments, switch)} | {common:.3%}"


def compare(layer: Layer, tokens: int) -> Any:
    """Prints one step's rows, and returns how many were wrong."""
    arguments, step = layer.arguments(tokens), f"{tokens:,} of {layer.inputs.shape[1]:,}"
    try:
        disable(layer.model)
        stock = layer.call(*arguments)()[0]
        result = cells(layer, arguments, lambda: None)
    except torch.OutOfMemoryError:
        stock, result = None, "out of memory |"
    print(f"| {step} | stock | {result} | |", flush=True)
    wrong = 0
    for cache_dtype in ("bf16", "fp8"):
        try:
            result = enabled_cells(layer, arguments, stock, cache_dtype)
        except verify.Mismatch as error:
            result, wrong = f"wrong: {error} | |", wrong + 1
        print(f"| {step} | enabled, {cache_dtype.upper()} | {result} |", flush=True)
    return wrong


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(ONE_LAYER), nargs="+", default=["deepseek_v32"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument(
        "--chunk", type=int, default=1024, help="tokens of the step between a whole prompt and a decode"
    )
    parser.add_argument("--tiny", action="store_true", help="the sizes of the tests' models")
    args = parser.parse_args(argv)
    wrong = 0
    for family in args.model:
        layer = Layer(argparse.Namespace(**{**vars(args), "model": family}))
        chip = torch.cuda.get_device_name(layer.device) if layer.device.type == "cuda" else "a CPU"
        print(f"{family} on {chip}, transformers {metadata.version('transformers')}, torch {torch.__version__}\n")
        print("| New tokens | Indexer | Time, ms | Peak, MiB | Stock's keys selected |\n|---|---|---|---|---|")
        wrong += sum(compare(layer, tokens) for tokens in (args.context, args.chunk, 1))
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
