"""The autograd mode in which the indexer runs."""

from contextlib import AbstractContextManager
from typing import Any

import torch


def inference() -> AbstractContextManager[Any]:
    """One mode for every call, since compiled programs are keyed by it. A caller's trace keeps its own."""
    return torch.no_grad() if torch.compiler.is_compiling() else torch.inference_mode()
