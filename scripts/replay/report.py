"""A replay's report, as JSON or as text."""

import dataclasses
import json
import textwrap
from dataclasses import dataclass

import torch

from dsa_indexer import Indexer
from dsa_indexer.scripts.replay.engine import Totals
from dsa_indexer.scripts.replay.workload import Portion

MIB = 2**20
LABEL_WIDTH = 14


@dataclass(frozen=True)
class Report:
    indexer: Indexer
    model: str
    trace: str | None
    seed: int
    portion: Portion
    totals: Totals

    def as_json(self) -> str:
        indexer, totals = self.indexer, self.totals
        fields = {
            "backend": indexer.backend,
            "reason": indexer.reason,
            "device": self._device(),
            "model": self.model,
            "config": dataclasses.asdict(indexer.config),
            "trace": self.trace,
            "seed": self.seed,
            "requests": dataclasses.asdict(self.portion),
            "tokens": totals.tokens,
            "tokens_per_second": totals.tokens_per_second,
            **dataclasses.asdict(totals),
            "scratch_budget_bytes": indexer.runtime.budget.bytes,
        }
        return json.dumps(fields, indent=2)

    def as_text(self) -> str:
        sections = {
            "Back end": [f"{self.indexer.backend} on {self._device()}", self.indexer.reason],
            "Model": self._model(),
            "Requests": self._requests(),
            "Tokens": self._tokens(),
            "Speed": self._speed(),
            "Scratch": self._scratch(),
            "Padding": self._padding(),
            "Compilations": self._compilations(),
            "Checked": self._checked(),
        }
        return "\n".join(
            label.ljust(LABEL_WIDTH) + textwrap.indent("\n".join(lines), " " * LABEL_WIDTH).lstrip()
            for label, lines in sections.items()
        )

    def _device(self) -> str:
        device = self.indexer.device
        return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)

    def _model(self) -> list[str]:
        config = self.indexer.config
        compression = f", one key for {config.compress_ratio} tokens" if config.compress_ratio > 1 else ""
        return [
            f"{self.model}: {config.num_heads} heads of {config.head_dim}, top {config.topk}{compression}, "
            f"{config.cache_dtype} cache",
            f"steps of up to {config.max_num_batched_tokens:,} tokens and {config.max_num_seqs:,} requests",
        ]

    def _requests(self) -> list[str]:
        portion = self.portion
        source = (
            f"generated from seed {self.seed}" if self.trace is None else f"of {portion.available:,} in {self.trace}"
        )
        lines = [f"{portion.replayed:,} {source}"]
        if portion.not_reached:
            lines.append(f"left out: the last {portion.not_reached:,}; --requests N or --requests all takes more")
        if portion.no_prompt:
            lines.append(f"skipped: {portion.no_prompt:,} with no prompt")
        if portion.too_long:
            lines.append(
                f"skipped: {portion.too_long:,} longer than the model length of {self.indexer.config.max_model_len:,}; "
                f"--max-model-len {portion.longest_skipped} fits them"
            )
        if portion.prompt_tokens_cut:
            lines.append(f"cut: {portion.prompt_tokens_cut:,} tokens from its prompt; --requests 1 keeps them")
        if portion.outputs_cut:
            lines.append(
                f"cut: {portion.output_tokens_cut:,} tokens from the outputs of {portion.outputs_cut:,}, "
                f"to {portion.max_output_tokens:,} each; --max-output-tokens all keeps them"
            )
        return lines

    def _tokens(self) -> list[str]:
        totals = self.totals
        drafts = f" ({totals.rejected_draft_tokens:,} rejected drafts)" if totals.rejected_draft_tokens else ""
        return [
            f"{totals.prefill_tokens:,} prefill and {totals.decode_tokens:,} decode{drafts} in {totals.steps:,} steps; "
            f"longest context {totals.longest_context:,}",
            f"{totals.prefix_hit_tokens:,} more came from prefix hits; "
            f"{totals.evicted_pages:,} evictions in a cache of {totals.cache_pages:,} pages",
        ]

    def _speed(self) -> list[str]:
        totals = self.totals
        return [
            f"{totals.tokens_per_second:,.0f} tokens a second through one layer: "
            f"plan {totals.plan_seconds:.2f} s, store and select {totals.store_select_seconds:.2f} s",
            "indexer time only, device-synchronised; checks and making activations are not counted",
        ]

    def _scratch(self) -> list[str]:
        peak, budget = self.totals.peak_scratch_bytes, self.indexer.runtime.budget.bytes
        verdict = "within" if peak <= budget else "OVER"
        return [
            f"{peak / MIB:,.1f} MiB at the peak of the heaviest steps, {verdict} the budget of {budget / MIB:g} MiB"
        ]

    def _padding(self) -> list[str]:
        totals = self.totals
        lines = [f"tokens: {totals.padded_tokens / totals.tokens:.3f}x, {totals.padded_tokens:,} for {totals.tokens:,}"]
        if totals.causal_pairs:
            lines.append(
                f"query-key pairs: {totals.scored_pairs / totals.causal_pairs:.3f}x, "
                f"{totals.scored_pairs:,} scored for {totals.causal_pairs:,} needed"
            )
        return lines

    def _compilations(self) -> list[str]:
        count, seconds = self.totals.compilations_after_warmup, self.totals.warmup_seconds
        if seconds is None:
            return [f"{count:,}; warmup was skipped, since this back end runs uncompiled on a CPU"]
        return [f"{count:,} after a warmup of {seconds:.1f} s"]

    def _checked(self) -> list[str]:
        totals = self.totals
        return [
            f"{totals.checked_rows:,} sampled rows match the reference; "
            f"{totals.checked_scored_rows:,} of them were scored, seeing more than {self.indexer.config.topk} keys"
        ]
