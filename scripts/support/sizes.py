"""Sizes on a command line, read as vLLM reads them: `128k` is 128,000 and `128K` is 131,072."""

import argparse
import re
from fractions import Fraction

MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
SIZE = re.compile(r"\+?([0-9]{1,15}(?:\.[0-9]{1,9})?) ?([kmgKMG]?)")
GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:[,_][0-9]{3})+")


def size(text: str) -> int:
    """An argparse type for a whole number above 0."""
    plain = text.strip()
    if GROUPED.fullmatch(plain):
        plain = re.sub("[,_]", "", plain)
    match = SIZE.fullmatch(plain)
    # A point needs a decimal suffix: "1.024" may be a thousands group, and vLLM refuses "1.5K".
    if match and ("." not in match[1] or match[2].islower()):
        value = Fraction(match[1]) * MULTIPLIERS[match[2]]
        if value >= 1:
            return int(value)  # as in vLLM, a fraction of a token is dropped
    raise argparse.ArgumentTypeError(
        f"must be a whole number above 0, such as 8192, 128k (128000) or 128K (131072), got {text!r}"
    )
