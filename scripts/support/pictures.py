"""Saves the commands' plots, which carry a mark so that no other picture is written over."""

import importlib.util
import io
from pathlib import Path
from typing import Any

from dsa_indexer.checks import Unavailable
from dsa_indexer.warmup.files import check_replaceable, replace_file

FORMATS = ("png", "svg", "pdf")
MARK = "Plotted by dsa-indexer"
MAX_PICTURE_BYTES = 64 << 20
DOTS_PER_INCH = 120


def check_plot(path: str, force: bool) -> None:
    """Refuses before the work what `save_plot` would refuse after it."""
    if _format(path) not in FORMATS:
        raise ValueError(f"--plot must end in {', '.join(f'.{each}' for each in FORMATS)}, got {path!r}")
    if importlib.util.find_spec("matplotlib") is None:
        raise Unavailable("--plot needs matplotlib: pip install 'dsa-indexer[plot]'")
    check_replaceable(path, "one of dsa-indexer's plots", _is_marked, force)


def save_plot(path: str, figure: Any, force: bool) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=_format(path), dpi=DOTS_PER_INCH, metadata={"Creator": MARK})
    check_plot(path, force)
    replace_file(path, picture.getvalue())


def _format(path: str) -> str:
    return Path(path).suffix.lower().lstrip(".")


def _is_marked(path: Path) -> bool:
    with path.open("rb") as file:
        return MARK.encode() in file.read(MAX_PICTURE_BYTES)
