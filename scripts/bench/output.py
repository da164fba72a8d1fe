"""What the suites share in printing their tables."""

import argparse
import functools
import sys
from collections.abc import Callable, Iterable


def printer(args: argparse.Namespace) -> Callable[..., None]:
    """With `--json`, stdout is kept for the report."""
    return functools.partial(print, file=sys.stderr if args.json else sys.stdout, flush=True)


def table_row(shape: str, heads: object, cells: Iterable[object]) -> str:
    return f"{shape:<24}{heads!s:>6}" + "".join(f"{cell!s:>16}" for cell in cells)
