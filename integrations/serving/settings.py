"""The variables that tune a layer."""

import os

CROSSOVER = "DSA_INDEXER_CROSSOVER"
MIN_SAVED_PAIRS = "DSA_INDEXER_MIN_SAVED_PAIRS"


def whole_number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not (text.isdecimal() and len(text) <= 18):
        raise ValueError(f"{variable} must be a whole number, got {text!r}")
    return int(text) if text else None
