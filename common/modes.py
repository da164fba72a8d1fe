"""The autograd and autocast modes in which the indexer runs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def inference() -> AbstractContextManager[Any]:
    """One mode for every call, since compiled programs are keyed by it. A caller's trace keeps its own."""
    return torch.no_grad() if torch.compiler.is_compiling() else torch.inference_mode()


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A caller's autocast would round the scores, and fails on FP8 tensors."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()
