"""The file that `VLLM_BUCKETING_FROM_FILE` names."""

import ast
import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from dsa_indexer.checks import INT32_MAX
from dsa_indexer.warmup.files import check_replaceable, open_text, replace_file
from dsa_indexer.warmup.server_buckets.bucket_set import BucketSet

FORMAT_VERSION = 1
HEADER = "# dsa-indexer buckets, format"
MAX_FILE_BYTES = 4 << 20
MAX_LINE_CHARACTERS = 1 << 16
MAX_FILE_BUCKETS = 200_000
MAX_RANGE_VALUES = 10_000  # vllm-gaudi's own limit
FIELDS = (("batch", 1), ("query", 1), ("blocks", 0))  # each with its least value


def write_bucket_file(path: str | os.PathLike[str], buckets: BucketSet, force: bool = False) -> None:
    """One plain tuple a line, below comments that hold the format's version and the notes.

    It replaces no other kind of file without `force`.
    """
    check_bucket_path(path, force)
    checked = BucketSet.from_tuples([*buckets.prompt, *buckets.decode])
    if not checked.prompt or not checked.decode:
        raise ValueError(
            f"vllm-gaudi needs both prompt and decode buckets, got {len(checked.prompt)} and {len(checked.decode)}"
        )
    lines = [f"{HEADER} {FORMAT_VERSION}", *(f"# {line}" for note in buckets.notes for line in note.splitlines())]
    lines += ["", "# prompt: (batch, query tokens, context blocks)", *map(str, checked.prompt)]
    lines += ["", "# decode: (batch, 1, blocks of the whole batch)", *map(str, checked.decode)]
    # ASCII, because the server reads the file in its locale's encoding.
    replace_file(path, "".join(f"{line}\n" for line in lines).encode("ascii", errors="backslashreplace"))


def check_bucket_path(path: str | os.PathLike[str], force: bool) -> None:
    check_replaceable(path, "a bucket file", _is_bucket_file, force)


def read_bucket_file(path: str | os.PathLike[str]) -> BucketSet:
    """Reads vllm-gaudi's syntax, in which an item may be a list or a `range`. A fault names its line."""
    buckets: list[tuple[int, ...]] = []
    for number, line in enumerate(_read_lines(path), 1):
        try:
            _check_version(line)
            # Spreadsheets leave other separators, and empty cells at the end.
            text = re.sub(r"(?<=[\d\])])\s*[;\t]\s*(?=[\w\[])", ",", line.partition("#")[0]).strip().rstrip(",; \t")
            if text:
                items = _parse_line(text)
                if len(buckets) + math.prod(map(len, items)) > MAX_FILE_BUCKETS:
                    raise ValueError(f"a file may expand to at most {MAX_FILE_BUCKETS} buckets")
                buckets += itertools.product(*items)
        except ValueError as error:
            shown = line if len(line) <= 80 else f"{line[:77]}..."
            raise ValueError(f"{path}, line {number}: {error}, got {shown!r}") from None
    if not buckets:
        raise ValueError(f"{path} holds no buckets")
    return BucketSet.from_tuples(buckets)


def _is_bucket_file(path: Path) -> bool:
    try:
        read_bucket_file(path)
    except ValueError:
        return False
    return True


def _read_lines(path: str | os.PathLike[str]) -> list[str]:
    text = open_text(path, MAX_FILE_BYTES, "a bucket file").read()
    return text.replace("\ufeff", "").replace("\xa0", " ").split("\n")  # as joined files and web pages leave them


def _check_version(line: str) -> None:
    match = re.match(rf"\s*{HEADER} (\d+)", line, re.IGNORECASE)
    if match and int(match[1]) != FORMAT_VERSION:
        raise ValueError(f"this release reads format {FORMAT_VERSION}; write the file again or upgrade dsa-indexer")


def _parse_line(text: str) -> list[Sequence[int]]:
    if len(text) > MAX_LINE_CHARACTERS:
        raise ValueError(f"a line may have at most {MAX_LINE_CHARACTERS} characters")
    try:
        node = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        node = None
    if not isinstance(node, ast.Tuple) or len(node.elts) != len(FIELDS):
        raise ValueError("expected (batch, query, blocks) in plain digits, or a comment after #")
    return [_parse_item(item, name, least) for item, (name, least) in zip(node.elts, FIELDS, strict=True)]


def _parse_item(node: ast.expr, name: str, least: int) -> Sequence[int]:
    values: Sequence[int]
    match node:
        case ast.List(elts=items):
            values = [_parse_number(item, name) for item in items]
        case ast.Call(func=ast.Name(id="range"), args=[_, _] | [_, _, _] as items, keywords=[]):
            values = range(*(_parse_number(item, name) for item in items))
            if len(values) > MAX_RANGE_VALUES:
                raise ValueError(f"a range may hold at most {MAX_RANGE_VALUES} values")
        case _:
            values = [_parse_number(node, name)]
    if not values:
        raise ValueError(f"{name} must have at least one value")
    if min(values) < least:
        raise ValueError(f"{name} must be at least {least}")
    return values


def _parse_number(node: ast.expr, name: str) -> int:
    match node:
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant() as operand):
            return -_parse_number(operand, name)
        case ast.Constant(value=int() as value) if not isinstance(value, bool) and value <= INT32_MAX:
            return value
    raise ValueError(f"{name} must be a whole number below 2^31, a list of them or range(start, stop[, step])")
