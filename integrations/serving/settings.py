"""The variables that tune a layer."""

import os
from collections.abc import Mapping

CROSSOVER = "DSA_INDEXER_CROSSOVER"
MIN_SAVED_PAIRS = "DSA_INDEXER_MIN_SAVED_PAIRS"


def whole_number(variable: str, environ: Mapping[str, str] = os.environ) -> int | None:
    text = environ.get(variable, "").strip()
    if text and not (text.isdecimal() and len(text) <= 18):
        raise ValueError(f"{variable} must be a whole number, got {text!r}")
    return int(text) if text else None
