"""Keeps vLLM's sampler to what Triton's interpreter runs correctly. An error in the sampler ends the whole server."""

from typing import Any

import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.v1.sample.ops import topk_topp_sampler


def install() -> None:
    LogitsProcessor.register_oot(Float32Logits)
    topk_topp_sampler.HAS_TRITON = False  # vLLM then sorts in PyTorch; its kernel does not run in the interpreter


class Float32Logits(LogitsProcessor):
    """The interpreter holds BF16 as integers, so it would compare negative logits the wrong way round."""

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor | None:
        logits = super().forward(*args, **kwargs)
        return None if logits is None else logits.float()
