"""Keeps the rounded copy of each layer's keys from one step to the next, so that a decode rounds one key."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from dsa_indexer import Cache


class Rounded(NamedTuple):
    cache: Cache
    pages: np.ndarray  # of each sequence
    tokens: np.ndarray  # whose keys it holds, for each sequence
    real: np.ndarray | None  # as in `Visibility`


class RoundedKeys:
    """A copy is found by the host's tensor that it was made from, and is freed with it.

    So after beams are reordered, or anything else replaces or writes that tensor, no copy is found.
    """

    def __init__(self) -> None:
        self._copies = WeakIdKeyDictionary()

    def keep(self, keys: torch.Tensor, rounded: Rounded) -> None:
        self._copies[keys] = rounded, _version(keys)

    def take(self, cache_layer: Any) -> Rounded | None:
        """Call it before the layer gets the step's keys."""
        if cache_layer is None or not self._copies:
            return None
        for value in vars(cache_layer).values():
            for keys in value.values() if isinstance(value, dict) else (value,):
                if isinstance(keys, torch.Tensor) and keys in self._copies:
                    rounded, version = self._copies.pop(keys)
                    # Inference mode counts no writes, and a static layer changes by nothing else.
                    unknown = version is None and hasattr(cache_layer, "max_cache_len")
                    return None if unknown or version != _version(keys) else rounded
        return None


def _version(keys: torch.Tensor) -> int | None:
    return None if keys.is_inference() else keys._version
