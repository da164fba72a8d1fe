"""Which operators `hpu_backend` leaves out of its recipes and runs one by one.

The rules are those of gaudi-pytorch-bridge 1.19.0, in dynamo/compile_backend/shared_layer.py. Its tests list
`searchsorted` among the eager fallbacks too.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

ALWAYS = {"addcmul", "bincount", "index", "nonzero", "searchsorted", "_unique2"}


def runs_eagerly(name: str, args: Sequence[Any]) -> bool:
    """`name` is an ATen operator's, without its overload."""
    if name in ALWAYS or any(isinstance(value, float) and math.isnan(value) for value in args):
        return True
    if name in ("full", "mul"):
        return isinstance(args[1], bool)
    return name == "permute" and args[0].dtype == torch.int64
