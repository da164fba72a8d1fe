"""Which releases of vLLM the CUDA and CPU adapters run on. One later than the tested ones must first prove to fit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from dsa_indexer.integrations.vllm import SWITCH

TESTED = ((0, 35), (0, 36))
TESTED_NAMES = " or ".join(f"{major}.{minor}" for major, minor in TESTED)


def installed() -> str:
    return version("vllm")


def is_later() -> bool:
    """Than the tested ones. An earlier release is an error."""
    release = tuple(map(int, re.findall(r"\d+", installed())[:2]))
    if release < TESTED[0]:
        raise RuntimeError(f"{SWITCH} needs vLLM {TESTED_NAMES} on CUDA and on a CPU, got {installed()}")
    return release > TESTED[-1]


@contextmanager
def on_trial() -> Iterator[None]:
    """Blames the release for any error, since nothing is known of how it may differ."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(
            f"dsa-indexer does not fit vLLM {installed()}. Install vLLM {TESTED_NAMES}, or unset {SWITCH}:\n{error}"
        ) from error
